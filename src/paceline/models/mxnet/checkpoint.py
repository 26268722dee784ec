"""A `.params` file with the `-symbol.json` and the class names beside it."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from paceline.data.classlist import read_class_list
from paceline.errors import InputError
from paceline.files import read_text
from paceline.models.mxnet.habits import likely_preprocessing, likely_shapes
from paceline.models.mxnet.network import GraphNetwork
from paceline.models.mxnet.params import read_params
from paceline.models.mxnet.symbol import MAX_GRAPH_BYTES, Graph, Misfit, blaming, parse_graph, quoted
from paceline.models.saved import Damaged, ModelCard
from paceline.models.spec import ImageShape

NETWORK = "mxnet-graph"


def _read_symbol(path: Path, params: Path) -> str:
    if not path.is_file():
        raise InputError(
            f"{params} holds only weights, and the network's {path.name} is not beside it. Put it there. "
            "Gluon writes it with `net.export`."
        )
    if path.stat().st_size > MAX_GRAPH_BYTES:
        raise InputError(f"{path} is over 16 MiB, too large for a network's graph. Is it the right file?")
    return read_text(str(path), "MXNet graph")


def _class_names(params: Path, count: int) -> list[str]:
    path = params.with_name("synset.txt")
    if not path.exists():
        return [str(label) for label in range(count)]
    names = read_class_list(str(path))
    if len(names) != count:
        raise InputError(
            f"{path} names {len(names)} classes, and {params.name} has {count}. Correct it, or move it away."
        )
    return names


def _first_that_fits(
    graph: Graph, arrays: Mapping[str, Tensor], shapes: Sequence[ImageShape], params: Path
) -> tuple[GraphNetwork, ImageShape]:
    misfits = []
    for shape in shapes:
        try:
            net = GraphNetwork(graph, shape)
            if missing := [name for name in net.array_names() if name not in arrays]:
                raise InputError(
                    f"{params} lacks {len(missing)} of its graph's arrays, such as {quoted(missing[0])}. "
                    "Use the two files that were saved together."
                )
            net.load_arrays(arrays)
            return net, shape
        except Misfit as misfit:
            misfits.append(misfit)
    raise misfits[0]


def read_mxnet_model(params: Path, image_shape: ImageShape | None = None) -> tuple[GraphNetwork, ModelCard]:
    """The network of PREFIX-0003.params, in evaluation mode. The card's preprocessing is a guess: see `habits`."""
    arrays = read_params(params)
    symbol = params.with_name(re.sub(r"-[0-9]{4,}$", "", params.stem) + "-symbol.json")
    text = _read_symbol(symbol, params)
    with blaming(symbol):
        graph = parse_graph(text)
        shapes = [image_shape] if image_shape else likely_shapes(graph, arrays)
        net, shape = _first_that_fits(graph, arrays, shapes, params)
    for name in net.array_names():
        if not arrays[name].float().sum().isfinite():
            raise Damaged(params, f"{quoted(name)} holds values that are not finite")
    preprocessing = likely_preprocessing(graph, arrays, shape)
    card = ModelCard(NETWORK, None, _class_names(params, net.num_classes), preprocessing, graph=text)
    return net.eval(), card
