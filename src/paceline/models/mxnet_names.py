"""The networks of MXNet's `train_imagenet.py`, and our own two, by name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from paceline.errors import InputError
from paceline.models import adapted, inception, plain, resnet
from paceline.models.compact import compact
from paceline.models.depths import no_depth, resnet_depth, vgg_depth
from paceline.models.initializers import INITIALIZERS, Initializer, SkipRandomInit, he_normal, initialize
from paceline.models.spec import ImageShape, Spec


@dataclass(frozen=True)
class MXNetNetwork:
    name: str
    create: Callable[[Spec], nn.Module]
    choose_depth: Callable[[str, int | None, int], int | None] = no_depth
    min_side: int = 1
    default_initializer: Initializer = he_normal

    def depth(self, num_layers: int | None, image_shape: ImageShape) -> int | None:
        return self.choose_depth(self.name, num_layers, image_shape[1])

    def build(self, spec: Spec, initializer: Initializer | None) -> nn.Module:
        if min(spec.image_shape[1:]) < self.min_side:
            raise InputError(
                f"{spec.shape_flag} is too small for --network {self.name}, which needs at least "
                f"{self.min_side}x{self.min_side}. Use a larger --image-shape, or --network resnet."
            )
        with SkipRandomInit():
            net = self.create(spec)
        initialize(net, initializer or self.default_initializer)
        return net


MXNET_NETWORKS = {
    network.name: network
    for network in (
        MXNetNetwork("resnet", resnet.resnet_v2, resnet_depth),
        MXNetNetwork("resnet-v1", resnet.resnet_v1, resnet_depth),
        MXNetNetwork("resnetv1", resnet.resnet_v1, resnet_depth),
        MXNetNetwork("resnext", resnet.resnext, resnet_depth),
        MXNetNetwork("mlp", plain.mlp),
        MXNetNetwork("lenet", plain.lenet, min_side=16),
        MXNetNetwork("alexnet", plain.alexnet, min_side=67, default_initializer=INITIALIZERS["normal"]),
        MXNetNetwork("vgg", plain.vgg, vgg_depth, min_side=32, default_initializer=INITIALIZERS["xavier"]),
        MXNetNetwork("googlenet", inception.googlenet, min_side=61),
        MXNetNetwork("inception-bn", inception.inception_bn, min_side=13),
        MXNetNetwork("inception-v3", adapted.inception_v3, min_side=75),
        MXNetNetwork("inception-v4", adapted.inception_v4, min_side=75),
        MXNetNetwork("inception-resnet-v2", adapted.inception_resnet_v2, min_side=75),
        MXNetNetwork("mobilenet", adapted.mobilenet),
        MXNetNetwork("mobilenetv2", adapted.mobilenet_v2),
        MXNetNetwork("compact", partial(compact, widths=(32, 64, 128)), min_side=8),
        MXNetNetwork("compact-wide", partial(compact, widths=(64, 256, 256)), min_side=8),
    )
}
