"""Any of timm's architectures, with fresh weights."""

from torch import nn

from paceline.errors import InputError, suggest
from paceline.models.adapted import create_timm_model
from paceline.models.depths import no_depth
from paceline.models.initializers import Initializer, initialize
from paceline.models.mxnet_names import MXNET_NETWORKS
from paceline.models.probe import describe, probe
from paceline.models.spec import ImageShape, Spec


class TimmNetwork:
    def __init__(self, name: str) -> None:
        import timm

        if not timm.is_model(name):
            raise InputError(
                f"Unknown --network {name!r}.{suggest(name, [*MXNET_NETWORKS, *timm.list_models()])} "
                f"Use one of {', '.join(MXNET_NETWORKS)}, a timm name, or module:function."
            )
        try:
            self._config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        except RuntimeError as error:
            raise InputError(
                f"--network {name} has a tag that timm doesn't know. Use --network {name.partition('.')[0]}."
            ) from error
        self.name = name

    def depth(self, num_layers: int | None, image_shape: ImageShape) -> int | None:
        return no_depth(self.name, num_layers, image_shape[1])

    def build(self, spec: Spec, initializer: Initializer | None) -> nn.Module:
        _, height, width = spec.image_shape
        # Some models take only a single number as their size.
        size = height if height == width else (height, width)
        options = {"img_size": size} if self._config.fixed_input_size else {}
        usual = Spec(spec.num_classes, self._config.input_size, None)
        advice = f"The images may be too small or the wrong size for it: it was made for {usual.shape_flag}."
        try:
            net = create_timm_model(self.name, spec, **options)
        except Exception as error:
            raise InputError(
                f"--network {self.name} can't be built for {spec.shape_flag} ({describe(error)}). {advice}"
            ) from error
        probe(self.name, net, spec, training=False, advice=advice)
        if initializer is not None:
            initialize(net, initializer)
        return net
