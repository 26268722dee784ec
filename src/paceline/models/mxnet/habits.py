"""What an MXNet model's input probably was. Its files don't say, so this follows MXNet's own scripts."""

import math
from collections.abc import Mapping

from torch import Tensor

from paceline.config.data import MAX_SIDE, DataOptions
from paceline.data.preprocess import Preprocessing
from paceline.models.mxnet.network import array_names, find_image
from paceline.models.mxnet.operators import OPERATORS
from paceline.models.mxnet.symbol import COPIES, VARIABLE, Graph, Node
from paceline.models.spec import SMALL_IMAGE_HEIGHT, ImageShape

# Tried in this order, where the weights don't fit the likeliest side.
SIDES = (224, 299, 28, 32, 64, 96, 112, 128, 160, 192, 256, 320, 384, 448, 512, 48)

Scaling = tuple[tuple[float, ...], tuple[float, ...]]
RAW: Scaling = ((0.0,) * 3, (1.0,) * 3)
UNIT: Scaling = ((0.0,) * 3, (255.0,) * 3)
CENTRED: Scaling = (DataOptions.rgb_mean, (1.0,) * 3)
STANDARD: Scaling = ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
# The mean and the spread of the pixels of photos.
PHOTO_MEAN, PHOTO_STD = 115.0, 65.0


def _layers(graph: Graph) -> list[Node]:
    return [node for node in graph.values() if node.op not in (VARIABLE, *COPIES)]


def _is_gluon(graph: Graph) -> bool:
    return any(node.name.endswith("_fwd") for node in graph.values())


def _total_stride(graph: Graph) -> int:
    strides: dict[int, int] = {}
    for place, node in graph.items():
        has_stride = node.op.startswith(("Convolution", "Pooling")) and not node.switch("global_pool")
        own = node.pair("stride", 1)[0] if has_stride else 1
        strides[place] = min(own * max((strides[source] for source in node.inputs), default=1), max(SIDES))
    return strides[max(graph)]


def likely_shapes(graph: Graph, arrays: Mapping[str, Tensor]) -> list[ImageShape]:
    """The shapes of image to try, likeliest first."""
    image = graph[find_image(graph)]
    first = next((node for node in _layers(graph) if OPERATORS[node.op].width), None)
    weight = arrays.get(array_names(graph, first)["weight"]) if first else None
    channels, side, stride = 3, 224, _total_stride(graph)
    if first and weight is not None and weight.dim() == 2:
        channels = 3 if 3 * math.isqrt(weight.shape[1] // 3) ** 2 == weight.shape[1] else 1
        side = math.isqrt(weight.shape[1] // channels)
    elif first and weight is not None and weight.dim() == 4:
        channels = 1 if weight.shape[1] * first.integer("num_group", 1) == 1 else 3
        if stride <= 8 or channels == 1:
            # train_mnist.py and train_cifar10.py use 28. Gluon's examples, and ResNets of four stages, use 32.
            side = 32 if channels == 3 and (stride == 8 or _is_gluon(graph)) else 28
        elif weight.shape == (32, 3, 3, 3) and first.pair("pad", 0, low=0) == (0, 0):
            side = 299  # The stem of Inception from version 3 on.
    shapes = [(channels, size, size) for size in dict.fromkeys([side, *SIDES])]
    stated = image.integers("__shape__", 0, low=-1)[1:]
    if len(stated) == 3 and stated[0] == channels and 0 < min(stated) <= max(stated) <= MAX_SIDE:
        shapes.insert(0, (channels, stated[1], stated[2]))
    return shapes


def _scaling(graph: Graph, arrays: Mapping[str, Tensor], channels: int) -> Scaling:
    first = _layers(graph)[0]
    if "BatchNorm" in first.op:
        # A batch norm on the image itself has recorded what it was given.
        names = array_names(graph, first)
        mean, variance = (float(arrays[names[key]].float().mean()) for key in ("running_mean", "running_var"))
        std = math.sqrt(max(variance, 1e-12))

        def distance(scaling: Scaling) -> float:
            shift, divisor = (sum(values) / 3 for values in scaling)
            return abs(math.log(std * divisor / PHOTO_STD)) + abs(
                mean / std - (PHOTO_MEAN - shift) / PHOTO_STD
            )

        return min((RAW, UNIT, CENTRED, STANDARD), key=distance)
    return UNIT if channels == 1 else STANDARD if _is_gluon(graph) else CENTRED


def likely_preprocessing(graph: Graph, arrays: Mapping[str, Tensor], shape: ImageShape) -> Preprocessing:
    channels, side = shape[0], min(shape[1:])
    mean, std = (
        values if channels == 3 else (sum(values) / 3,) for values in _scaling(graph, arrays, channels)
    )
    # Photos were packed at 256 and cropped to 224, and CIFAR's 32 were cropped to 28. Other small images were whole.
    is_cropped = channels == 3 and (side > SMALL_IMAGE_HEIGHT or side == 28)
    return Preprocessing(shape, round(side * 8 / 7) if is_cropped else side, mean, std)
