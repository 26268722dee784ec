"""Any of timm's architectures, with fresh weights."""

from typing import Any

from torch import nn

from paceline.errors import InputError, suggest
from paceline.models.adapted import create_timm_model
from paceline.models.depths import no_depth
from paceline.models.hub import PREFIX
from paceline.models.initializers import Initializer, initialize
from paceline.models.mxnet_names import MXNET_NETWORKS
from paceline.models.probe import describe, probe
from paceline.models.spec import ImageShape, Spec


class TimmNetwork:
    def __init__(self, name: str) -> None:
        import timm

        name = name.removeprefix(PREFIX)
        if not timm.is_model(name):
            raise InputError(
                f"Unknown --network {name!r}.{suggest(name, [*MXNET_NETWORKS, *timm.list_models()])} "
                f"Use one of {', '.join(MXNET_NETWORKS)}, a timm name, or module:function."
            )
        try:
            self.config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        except RuntimeError as error:
            raise InputError(
                f"--network {name} has a tag that timm doesn't know. Use --network {name.partition('.')[0]}."
            ) from error
        self.name = name

    def depth(self, num_layers: int | None, image_shape: ImageShape) -> int | None:
        return no_depth(self.name, num_layers, image_shape[1])

    def build(self, spec: Spec, initializer: Initializer | None) -> nn.Module:
        net = self.create(spec)
        probe(self.name, net, spec, training=False, advice=self._advice)
        if initializer is not None:
            initialize(net, initializer)
        return net

    def create(self, spec: Spec, **options: Any) -> nn.Module:
        _, height, width = spec.image_shape
        if self.config.fixed_input_size:
            # Some models take only a single number as their size.
            options["img_size"] = height if height == width else (height, width)
        try:
            return create_timm_model(self.name, spec, **options)
        except Exception as error:
            raise InputError(
                f"--network {self.name} can't be built for {spec.shape_flag} ({describe(error)}). {self._advice}"
            ) from error

    @property
    def _advice(self) -> str:
        usual = Spec(0, self.config.input_size, None)
        return f"The images may be too small or the wrong size for it: it was made for {usual.shape_flag}."
