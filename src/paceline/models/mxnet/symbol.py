"""MXNet's `-symbol.json`: the graph of operators, whose attributes are all text."""

import contextlib
import json
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from paceline.errors import InputError

MAX_GRAPH_BYTES = 2**24
MAX_NODES = 20_000
MAX_SIZE = 2**24
VARIABLE = "null"
SOFTMAXES = ("SoftmaxOutput", "Softmax", "SoftmaxActivation", "softmax", "log_softmax")
COPIES = ("_copy", "identity", "Cast", "cast", "amp_cast")
# Releases have kept a node's attributes under each of these keys in turn.
ATTRIBUTE_KEYS = ("param", "attr", "attrs")


class GraphError(InputError):
    """The message goes on from the name of the graph's file."""

    remedy = "Use MXNet itself for this model, or its ONNX exporter."


class BrokenGraph(GraphError):
    remedy = "Use another copy."


class Misfit(GraphError):
    """The layers' shapes don't agree. With another size of image they might."""

    remedy = "Give the --image-shape that it was trained with."


@contextlib.contextmanager
def blaming(source: object) -> Iterator[None]:
    """Turn a GraphError into a whole message about the graph in `source`."""
    try:
        yield
    except GraphError as error:
        raise InputError(f"{source} {error}. {error.remedy}") from None


def quoted(text: str) -> str:
    """Text from a file, made fit for one line of a message."""
    return repr(text[:80])


@dataclass(frozen=True)
class Node:
    """A missing attribute, or one that is `None` or `()`, has the default that the caller gives."""

    op: str
    name: str
    attributes: dict[str, str]
    inputs: tuple[int, ...]

    def __str__(self) -> str:
        return f"the {self.op[:80]} layer {quoted(self.name)}"

    def refuse(self, key: str) -> NoReturn:
        found = f"{key} {quoted(self.attributes[key])}" if key in self.attributes else f"no {key}"
        raise GraphError(f"has {found} in {self}, which Paceline can't run")

    def _text(self, key: str, default: object) -> str:
        text = self.attributes.get(key, "").strip()
        return str(default) if text in ("", "None", "()", "[]") else text

    def choice(self, key: str, known: Collection[str], default: str | None = None) -> str:
        return text if (text := self._text(key, default)) in known else self.refuse(key)

    def switch(self, key: str, default: bool = False) -> bool:
        return self.choice(key, ("True", "true", "1", "False", "false", "0"), str(default))[0] in "Tt1"

    def number(self, key: str, default: float | None = None, low: float = -1e30, high: float = 1e30) -> float:
        try:
            value = float(self._text(key, default))
        except ValueError:
            value = math.nan
        return value if low <= value <= high else self.refuse(key)

    def integers(self, key: str, default: object = None, low: int = 1, count: int | None = None) -> list[int]:
        # Python 2 wrote an L after some.
        words = [word.strip() for word in self._text(key, default).strip("()[], ").split(",")]
        if count not in (None, len(words)) or not all(re.fullmatch(r"-?[0-9]{1,9}L?", w) for w in words):
            self.refuse(key)
        values = [int(word.removesuffix("L")) for word in words]
        return values if low <= min(values) and max(values) <= MAX_SIZE else self.refuse(key)

    def integer(self, key: str, default: int | None = None, low: int = 1) -> int:
        return self.integers(key, default, low, count=1)[0]

    def pair(self, key: str, default: int | None = None, low: int = 1) -> tuple[int, int]:
        first, second = self.integers(key, (default, default), low, count=2)
        return first, second


Graph = dict[int, Node]
"""The nodes that the logits depend on, by their place in the file. Inputs come first, and the logits last."""


def _expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise BrokenGraph(f"is damaged: {otherwise}")


def _references(entries: Any, limit: int, owner: str) -> tuple[int, ...]:
    """Each entry is a node's place, then which of its outputs is meant."""
    _expect(isinstance(entries, list), f"{owner} has no list of inputs")
    for entry in entries:
        is_entry = isinstance(entry, list) and len(entry) >= 2 and all(type(n) is int for n in entry)
        _expect(is_entry and 0 <= entry[0] < limit, f"{owner} refers to no earlier node")
    return tuple(entry[0] for entry in entries)


def _node(place: int, entry: Any) -> Node:
    owner = f"node {place}"
    is_named = isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("op", "name"))
    _expect(is_named, f"{owner} lacks an operator or a name")
    attributes: dict[str, str] = {}
    for key in ATTRIBUTE_KEYS:
        part = entry.get(key, {})
        is_text = isinstance(part, dict) and all(isinstance(value, str) for value in part.values())
        _expect(is_text, f"the attributes of {owner} are not text")
        attributes |= part
    inputs = _references(entry.get("inputs"), place, owner)
    op = entry["op"]
    # No operator that we run has a second output. Under this name it is reported as unknown, if it is needed.
    if op != VARIABLE and any(output for _, output, *_ in entry["inputs"]):
        op = f"{op} on a layer's second output"
    return Node(op, entry["name"], attributes, () if op == VARIABLE else inputs)


def parse_graph(text: str) -> Graph:
    """Of several outputs, the first is taken. A final softmax is left out."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        document = None
    _expect(isinstance(document, dict), "it is not a whole JSON object")
    entries = document.get("nodes")
    _expect(isinstance(entries, list) and document.get("heads"), "it lists no nodes or no outputs")
    if len(entries) > MAX_NODES:
        raise GraphError(f"has {len(entries):,} nodes, and the limit is {MAX_NODES:,}")
    nodes = [_node(place, entry) for place, entry in enumerate(entries)]

    output = _references(document["heads"], len(nodes), "the output")[0]
    while nodes[output].op in (*SOFTMAXES, *COPIES) and nodes[output].inputs:
        output = nodes[output].inputs[0]
    needed = {output}
    for place in range(output, -1, -1):
        if place in needed:
            needed.update(nodes[place].inputs)
    return {place: nodes[place] for place in sorted(needed)}
