"""MXNet's operators as torch layers, with MXNet's defaults."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.models.layers import fix_gamma
from paceline.models.mxnet.symbol import COPIES, MAX_SIZE, Node

Shape = tuple[int, ...]
"""Of one image's values: without the batch axis."""


@dataclass(frozen=True)
class Operator:
    # From a node and the shape of its first input. Raises ValueError if that shape doesn't suit.
    build: Callable[[Node, Shape], nn.Module]
    # How many inputs are activations; None for all. The rest are arrays of the .params file.
    arity: int | None = 1
    # For each of those, the ending of its usual name and the layer's attribute that holds it.
    arrays: tuple[tuple[str, str], ...] = ()
    # The attribute that gives the number of output channels, in a layer that can be the classifier.
    width: str = ""


class Call(nn.Module):
    """A function of the inputs and of some constants."""

    def __init__(self, function: Callable[..., Tensor], *constants: Any) -> None:
        super().__init__()
        self._function, self._constants = function, constants

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._function(*inputs, *self._constants)

    def extra_repr(self) -> str:
        return ", ".join([self._function.__name__.strip("_"), *map(str, self._constants)])


class FlatLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(1))


class FixedStatistics(nn.BatchNorm2d):
    """Uses its stored mean and variance in training too."""

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


def _sum(*inputs: Tensor) -> Tensor:
    return functools.reduce(operator.add, inputs)


def _join(*inputs: Tensor) -> Tensor:
    return torch.cat(inputs, 1)


def _reshape_each(x: Tensor, shape: Shape) -> Tensor:
    return x.reshape(x.shape[0], *shape)


def _warp(x: Tensor, theta: Tensor, height: int, width: int) -> Tensor:
    # F.affine_grid refuses the empty batch with which shapes are found.
    rows, columns = (torch.linspace(-1, 1, size, device=x.device) for size in (height, width))
    across, down = theta.float().unflatten(1, (1, 1, 2, 3))[..., :2].unbind(4)
    grid = across * columns[:, None] + down * rows[:, None, None] + theta[:, None, None, 2::3]
    return F.grid_sample(x, grid.to(x.dtype), align_corners=True)


def _planes(node: Node, shape: Shape) -> int:
    """The channels of an input that must be an image."""
    node.choice("layout", ["NCHW"], "NCHW")
    if len(shape) != 3:
        raise ValueError("its input has no height and width")
    return shape[0]


def _convolution(node: Node, shape: Shape) -> nn.Module:
    return nn.Conv2d(
        _planes(node, shape),
        node.integer("num_filter"),
        node.pair("kernel"),
        node.pair("stride", 1),
        node.pair("pad", 0, low=0),
        node.pair("dilate", 1),
        node.integer("num_group", 1),
        bias=not node.switch("no_bias"),
    )


def _fully_connected(node: Node, shape: Shape) -> nn.Module:
    flattens = len(shape) > 1 and node.switch("flatten", True)
    kind, width = (FlatLinear, math.prod(shape)) if flattens else (nn.Linear, shape[-1])
    return kind(width, node.integer("num_hidden"), bias=not node.switch("no_bias"))


def _batch_norm(node: Node, shape: Shape) -> nn.Module:
    node.choice("axis", ["1"], "1")
    if shape[0] > MAX_SIZE:
        raise ValueError(f"it has over {MAX_SIZE:,} channels")
    kind: Any = nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d
    if node.switch("use_global_stats"):
        kind = FixedStatistics if len(shape) == 3 else node.refuse("use_global_stats")
    norm = kind(shape[0], node.number("eps", 1e-3, low=1e-30), 1 - node.number("momentum", 0.9, 0, 1))
    return fix_gamma(norm) if node.switch("fix_gamma", True) else norm


def _pooling(node: Node, shape: Shape) -> nn.Module:
    _planes(node, shape)
    is_max = node.choice("pool_type", ("max", "avg"), "max") == "max"
    if node.switch("global_pool"):
        return Call(torch.amax, (2, 3), True) if is_max else nn.AdaptiveAvgPool2d(1)
    window = node.pair("kernel"), node.pair("stride", 1), node.pair("pad", 0, low=0)
    rounds_up = node.choice("pooling_convention", ("valid", "full"), "valid") == "full"
    for size, kernel, stride, pad in zip(shape[1:], *window, strict=True):
        if kernel > size + 2 * pad:
            raise ValueError(f"its window of {kernel} is wider than its input of {size}")
        # torch would leave this window out, and MXNet fills it with values that mean nothing.
        if rounds_up and math.ceil((size + 2 * pad - kernel) / stride) * stride >= size + pad:
            raise ValueError("its last window lies outside its input")
    if is_max:
        return nn.MaxPool2d(*window, ceil_mode=rounds_up)
    return nn.AvgPool2d(*window, rounds_up, node.switch("count_include_pad", True))


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "softrelu": nn.Softplus,
    "softsign": nn.Softsign,
}


def _leaky(node: Node, shape: Shape) -> nn.Module:
    kind = node.choice("act_type", ("leaky", "elu", "prelu"), "leaky")
    if kind == "prelu":
        # Gluon's layer has one slope for all channels, unless told otherwise. Loading spreads it.
        return nn.PReLU(shape[0])
    return (nn.ELU if kind == "elu" else nn.LeakyReLU)(node.number("slope", 0.25))


def _clip(node: Node, shape: Shape) -> nn.Module:
    low, high = node.number("a_min"), node.number("a_max")
    return nn.ReLU6() if (low, high) == (0, 6) else Call(torch.clamp, low, high)


def _response_norm(node: Node, shape: Shape) -> nn.Module:
    _planes(node, shape)
    size = node.integer("nsize")
    if size % 2 == 0 or size > 2 * shape[0] + 1:
        node.refuse("nsize")
    return nn.LocalResponseNorm(
        size, node.number("alpha", 1e-4), node.number("beta", 0.75), node.number("knorm", 2)
    )


def _dropout(node: Node, shape: Shape) -> nn.Module:
    node.choice("mode", ["training"], "training")
    node.choice("axes", ["each"], "each")
    return nn.Dropout(node.number("p", 0.5, 0, 1))


def _copy(node: Node, shape: Shape) -> nn.Module:
    # The precision is the run's choice, not the graph's.
    node.choice("dtype", ("float16", "float32", "float64"), "float32")
    return nn.Identity()


def _concat(node: Node, shape: Shape) -> nn.Module:
    node.choice("dim", ["1"], "1")
    return Call(_join)


def _reshape(node: Node, shape: Shape) -> nn.Module:
    """In MXNet's notation 0 keeps an axis, and -1 takes what is left."""
    batch, *sizes = node.integers("shape", low=-1)
    if batch > 0 or not sizes or 0 in sizes[len(shape) :] or [batch, *sizes].count(-1) > 1:
        node.refuse("shape")
    if node.switch("reverse"):
        node.refuse("reverse")
    sizes = [size or shape[axis] for axis, size in enumerate(sizes)]
    sizes = [size if size > 0 else math.prod(shape) // -math.prod(sizes) for size in sizes]
    if math.prod(sizes) != math.prod(shape):
        raise ValueError(f"it can't give {shape} the shape {tuple(sizes)}")
    return nn.Flatten() if len(sizes) == 1 else Call(_reshape_each, tuple(sizes))


def _transformer(node: Node, shape: Shape) -> nn.Module:
    _planes(node, shape)
    node.choice("transform_type", ["affine"])
    node.choice("sampler_type", ["bilinear"])
    return Call(_warp, *node.pair("target_shape"))


def _plain(layer: Callable[..., nn.Module], *arguments: Any, arity: int | None = 1) -> Operator:
    return Operator(lambda node, shape: layer(*arguments), arity)


def _with_scalar(function: Callable[..., Tensor]) -> Operator:
    return Operator(lambda node, shape: Call(function, node.number("scalar")))


_WEIGHTS = (("weight", "weight"), ("bias", "bias"))
_NORM = (
    ("gamma", "weight"),
    ("beta", "bias"),
    ("moving_mean", "running_mean"),
    ("moving_var", "running_var"),
)
# Each operator under all the names that releases have written for it.
_SPELLINGS = {
    "Convolution Convolution_v1": Operator(_convolution, arrays=_WEIGHTS, width="num_filter"),
    "FullyConnected": Operator(_fully_connected, arrays=_WEIGHTS, width="num_hidden"),
    "BatchNorm BatchNorm_v1 CuDNNBatchNorm _contrib_SyncBatchNorm": Operator(_batch_norm, arrays=_NORM),
    "Pooling Pooling_v1": Operator(_pooling),
    "Activation": Operator(lambda node, shape: ACTIVATIONS[node.choice("act_type", ACTIVATIONS)]()),
    **{name: _plain(ACTIVATIONS[name]) for name in ("relu", "sigmoid", "tanh")},
    "LeakyReLU": Operator(_leaky, arrays=(("gamma", "weight"),)),
    "clip": Operator(_clip),
    "LRN": Operator(_response_norm),
    "Dropout": Operator(_dropout),
    " ".join(COPIES): Operator(_copy),
    "BlockGrad": _plain(Call, torch.detach),
    "Flatten flatten": _plain(nn.Flatten),
    "Reshape reshape": Operator(_reshape),
    "Concat concat": Operator(_concat, arity=None),
    "SpatialTransformer": Operator(_transformer, arity=2),
    "add_n ElementWiseSum": _plain(Call, _sum, arity=None),
    "elemwise_add broadcast_add _Plus _plus _add": _plain(Call, torch.add, arity=2),
    "elemwise_sub broadcast_sub _Minus _minus _sub": _plain(Call, torch.sub, arity=2),
    "elemwise_mul broadcast_mul _Mul _mul": _plain(Call, torch.mul, arity=2),
    "_plus_scalar _PlusScalar": _with_scalar(torch.add),
    "_minus_scalar _MinusScalar": _with_scalar(torch.sub),
    "_mul_scalar _MulScalar": _with_scalar(torch.mul),
    "_div_scalar _DivScalar": _with_scalar(torch.div),
}
OPERATORS = {name: found for names, found in _SPELLINGS.items() for name in names.split()}
