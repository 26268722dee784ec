"""From a graph to a module."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from paceline.models.initializers import SkipRandomInit, he_normal, initialize
from paceline.models.mxnet.operators import OPERATORS
from paceline.models.mxnet.symbol import (
    VARIABLE,
    BrokenGraph,
    Graph,
    GraphError,
    Misfit,
    Node,
    blaming,
    parse_graph,
    quoted,
)
from paceline.models.probe import describe
from paceline.models.spec import ImageShape

MAX_WEIGHTS = 2**31
MAX_VALUES_PER_IMAGE = 2**28
# Their backward pass doesn't read their output, so a ReLU may overwrite it.
OVERWRITABLE = (nn.Conv2d, nn.Linear, nn.BatchNorm2d)


def activations_of(node: Node) -> tuple[int, ...]:
    return node.inputs[: OPERATORS[node.op].arity]


def array_names(graph: Graph, node: Node) -> dict[str, str]:
    """For each attribute of a node's layer that might hold an array, the array's name in the .params file."""
    given = [graph[place] for place in node.inputs[len(activations_of(node)) :]]
    arrays = OPERATORS[node.op].arrays
    if len(given) > len(arrays) or any(source.op != VARIABLE for source in given):
        raise GraphError(f"has inputs to {node} that Paceline can't use")
    # Releases before 0.9 list no batch-norm statistics.
    return {
        attribute: given[slot].name if slot < len(given) else f"{node.name}_{ending}"
        for slot, (ending, attribute) in enumerate(arrays)
    }


def find_image(graph: Graph) -> int:
    """The place of the input. Also checks that each operator is known and has its inputs."""
    layers = [node for node in graph.values() if node.op != VARIABLE]
    if unknown := [node for node in layers if node.op not in OPERATORS]:
        names = ", ".join(map(quoted, sorted({node.op for node in unknown})[:10]))
        raise GraphError(
            f"uses operators that Paceline doesn't have: {names}, first in the layer {quoted(unknown[0].name)}"
        )
    for node in layers:
        if len(node.inputs) < (OPERATORS[node.op].arity or 1):
            raise BrokenGraph(f"is damaged: {node} lacks an input")
    inputs = sorted({p for node in layers for p in activations_of(node) if graph[p].op == VARIABLE})
    if len(inputs) != 1:
        names = ", ".join(quoted(graph[place].name) for place in inputs[:5]) or "none"
        raise GraphError(f"must have a batch of images as its only input, and has {names}")
    return inputs[0]


def _find_head(graph: Graph) -> int:
    """The layer that sets the number of classes. Pooling and the like may follow it."""
    place = max(graph)
    while graph[place].op != VARIABLE and len(activations_of(graph[place])) == 1:
        if OPERATORS[graph[place].op].width:
            return place
        place = graph[place].inputs[0]
    raise GraphError("is no classifier: it doesn't end in a dense layer or a convolution")


class GraphNetwork(nn.Module):
    """From (N, C, H, W) batches to logits. Its weights hold nothing until they are loaded or initialised."""

    def __init__(self, graph: Graph, image_shape: ImageShape, num_classes: int | None = None) -> None:
        super().__init__()
        self._image, head = find_image(graph), _find_head(graph)
        width = OPERATORS[graph[head].op].width
        self.num_classes = num_classes or graph[head].integer(width)
        attributes = graph[head].attributes | {width: str(self.num_classes)}
        graph = graph | {head: dataclasses.replace(graph[head], attributes=attributes)}

        self.layers = nn.ModuleDict()
        self._keys: dict[int, str] = {}
        # For each array of the .params file, its layer and attribute.
        self._slots: dict[str, tuple[str, str]] = {}
        self._inputs = {p: activations_of(node) for p, node in graph.items() if node.op != VARIABLE}
        self._last_use = {source: place for place, sources in self._inputs.items() for source in sources}
        self._shape_text = ",".join(map(str, image_shape))
        self._add_layers(graph, image_shape)
        self._head = self._keys[head]
        self._spare_memory()
        self.train()

    def _misfit(self, reason: str) -> Misfit:
        return Misfit(f"doesn't fit images of {self._shape_text}: {reason}")

    @torch.no_grad()
    def _add_layers(self, graph: Graph, image_shape: ImageShape) -> None:
        # An empty batch goes through each layer. That gives its output's shape, and computes nothing.
        values, weights = {self._image: torch.empty(0, *image_shape)}, 0
        for place, sources in self._inputs.items():
            node, inputs = graph[place], [values[source] for source in sources]
            try:
                if len({x.dim() for x in inputs}) > 1 and node.op != "SpatialTransformer":
                    raise ValueError("its inputs differ in their number of axes")
                with SkipRandomInit():
                    layer = OPERATORS[node.op].build(node, tuple(inputs[0].shape[1:])).eval()
                weights += sum(tensor.numel() for tensor in layer.state_dict().values())
                if weights > MAX_WEIGHTS:
                    raise GraphError(f"has over {MAX_WEIGHTS:,} weights, which is the limit")
                values[place] = layer(*inputs)
                if not 0 < math.prod(values[place].shape[1:]) <= MAX_VALUES_PER_IMAGE:
                    raise ValueError(f"it doesn't give 1 to {MAX_VALUES_PER_IMAGE:,} values for an image")
            except GraphError:
                raise
            except (ValueError, RuntimeError, IndexError) as error:
                raise self._misfit(f"{node} fails ({describe(error).partition(': ')[2]})") from None
            self._register(place, node, layer, array_names(graph, node))
        if (found := math.prod(values[max(graph)].shape[1:])) != self.num_classes:
            raise self._misfit(f"it gives {found} values for {self.num_classes} classes")

    def _register(self, place: int, node: Node, layer: nn.Module, arrays: Mapping[str, str]) -> None:
        # MXNet's names may repeat, hold dots, or be those of a module's own methods.
        key = re.sub(r"\W", "_", node.name[:200], flags=re.ASCII)
        while not key.isidentifier() or hasattr(self.layers, key):
            key = f"n{place}_{key}"
        self.layers[key], self._keys[place] = layer, key
        for attribute in filter(arrays.__contains__, layer.state_dict()):
            first = self._slots.setdefault(arrays[attribute], (key, attribute))
            # Layers that name the same array share it.
            shared, own = self._tensor(*first), getattr(layer, attribute)
            if shared.shape != own.shape or type(shared) is not type(own):
                raise self._misfit(f"{node} can't share {quoted(arrays[attribute])}")
            setattr(layer, attribute, shared)

    def _tensor(self, key: str, attribute: str) -> Tensor:
        return getattr(self.layers[key], attribute)

    def _spare_memory(self) -> None:
        uses = Counter(source for sources in self._inputs.values() for source in sources)
        for place, (source, *_) in self._inputs.items():
            layer = self.layers[self._keys[place]]
            if isinstance(layer, nn.ReLU | nn.ReLU6) and uses[source] == 1 and source != self._image:
                layer.inplace = isinstance(self.layers[self._keys[source]], OVERWRITABLE)

    def get_classifier(self) -> nn.Module:
        """The layer that `num_classes` changes, as in timm's networks."""
        return self.layers[self._head]

    def array_names(self) -> list[str]:
        return list(self._slots)

    def load_arrays(self, arrays: Mapping[str, Tensor]) -> None:
        """Take over the arrays of a .params file, which must hold each of `array_names`."""
        for name, (key, attribute) in self._slots.items():
            tensor, array = self._tensor(key, attribute), arrays[name]
            if isinstance(self.layers[key], nn.PReLU) and array.shape == (1,):
                array = array.repeat(tensor.shape)
            if array.shape != tensor.shape:
                raise self._misfit(
                    f"{quoted(name)} was saved as {tuple(array.shape)}, and would be {tuple(tensor.shape)}"
                )
            tensor.data = array.float()

    def forward(self, x: Tensor) -> Tensor:
        values = {self._image: x}
        for place, sources in self._inputs.items():
            x = self.layers[self._keys[place]](*[values[source] for source in sources])
            values = {source: value for source, value in values.items() if self._last_use[source] > place}
            values[place] = x
        return x.flatten(1)


def build_from_graph(graph: str, image_shape: ImageShape, num_classes: int | None = None) -> GraphNetwork:
    """The network of a `-symbol.json` text, with fresh weights. `num_classes` sets its classifier's width."""
    with blaming("the model's MXNet graph"):
        net = GraphNetwork(parse_graph(graph), image_shape, num_classes)
    initialize(net, he_normal)
    return net
