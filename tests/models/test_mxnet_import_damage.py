"""Whatever is wrong with an MXNet model's files, the answer is one message."""

import json
import random
import shutil
import struct

import numpy as np
import pytest
import torch
from helpers import FIXTURES

from paceline.errors import InputError
from paceline.models.mxnet import build_from_graph, read_mxnet_model
from paceline.models.mxnet.operators import OPERATORS
from paceline.models.mxnet.params import DTYPES, read_params

GRAPHS = FIXTURES / "mxnet_graphs"
MARKS = [0xF993FACA, 0xF993FAC9, 0xF993FAC8, None]


def copy_model(name, folder):
    symbol = shutil.copyfile(GRAPHS / f"{name}-symbol.json", folder / "net-symbol.json")
    return shutil.copyfile(GRAPHS / f"{name}-0003.params", folder / "net-0003.params"), symbol


def header(shape, code=0, mark=MARKS[0]):
    start = b"" if mark is None else struct.pack("<I", mark) + bytes(4 * (mark in MARKS[:2]))
    return start + struct.pack(f"<i{len(shape)}{'q' if mark else 'I'}iii", len(shape), *shape, 1, 0, code)


def params_file(arrays, names):
    names = [struct.pack("<Q", len(name.encode())) + name.encode() for name in names]
    return b"".join(
        [struct.pack("<QQQ", 0x112, 0, len(arrays)), *arrays, struct.pack("<Q", len(names)), *names]
    )


@pytest.mark.parametrize("mark", MARKS)
def test_each_form_of_array_is_read(tmp_path, mark):
    draw = np.random.default_rng(0)
    arrays = {
        c: draw.uniform(0, 99, draw.integers(1, 4, c % 4 + 1)).astype(kind) for c, kind in DTYPES.items()
    }
    encoded = [header(array.shape, code, mark) + array.tobytes() for code, array in arrays.items()]
    (path := tmp_path / "a.params").write_bytes(params_file(encoded, [f"arg:é{code}" for code in arrays]))
    found = read_params(path)
    for code, array in arrays.items():
        np.testing.assert_array_equal(found[f"é{code}"].numpy(), array, strict=True)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"<html>Not found</html>", "doesn't start as"),
        (struct.pack("<QQQ", 0x112, 0, 2**63), "the limit is 100,000"),
        (params_file([header((2**40, 2**40))], ["a"]), "ends too soon"),
        (params_file([header((-1, -4)) + bytes(16)], ["a"]), r"the shape \(-1, -4\)"),
        (params_file([struct.pack("<I", 2**31)], ["a"]), "2147483648 axes"),
        (params_file([header((1,), 12) + bytes(4)], ["a"]), "unknown type 12"),
        (params_file([struct.pack("<Ii", MARKS[0], 1)], ["a"]), "sparse"),
        (params_file([header((1,)) + bytes(4)], []), "don't each have a name"),
        (params_file([header((1,)) + bytes(4)] * 2, ["a", "a"]), "same name"),
        (params_file([], []) + b"x", "goes on after"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_params_file_is_named(tmp_path, content, words):
    (path := tmp_path / "a.params").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.params is damaged: .*{words}"):
        read_params(path)


def test_every_truncation_is_refused(tmp_path):
    params, symbol = copy_model("gluon", tmp_path)
    for path in (params, symbol):
        whole = path.read_bytes().rstrip()
        for length in [*range(64), *random.Random(0).sample(range(len(whole)), 100), len(whole) - 1]:
            path.write_bytes(whole[:length])
            with pytest.raises(InputError, match=f"{path.name} is damaged"):
                read_mxnet_model(params)
        path.write_bytes(whole)


def is_refused(params, shape=None):
    """Or else it is a network that works."""
    try:
        net, card = read_mxnet_model(params, shape)
    except InputError as error:
        assert "\n" not in str(error) and len(str(error)) < 900
        return True
    card.preprocessing.check()
    with torch.no_grad():
        assert net(torch.zeros(1, *card.preprocessing.image_shape)).shape == (1, len(card.class_names))
    return False


def test_corrupted_params_are_refused_or_run(tmp_path):
    params, _ = copy_model("gluon", tmp_path)
    whole, draw, outcomes = params.read_bytes(), random.Random(0), set()
    for _ in range(150):
        content = bytearray(whole)
        for _ in range(draw.randint(1, 3)):
            content[draw.randrange(len(content))] = draw.choice([0, 1, 127, 255])
        params.write_bytes(content)
        outcomes.add(is_refused(params, (3, 224, 224)))
    assert outcomes == {True, False}


ODD_TEXTS = [
    "",
    "0",
    "-1",
    "1",
    "2",
    "nan",
    "1e999",
    "9" * 5000,
    "16777216",
    "(0, 0)",
    "(1, 2, 3)",
    "True",
    "\n",
]
ODD_TEXTS += ["(16777216, 16777216)", "(-1, -1)", "(0, -1)", "(7, 7)", "__import__('os')", "\ud800"]
ODD_VALUES = [None, True, -1, 10**30, 1.5, "x", [], {}, [[]], [[0]], [[0, 0]], [[0, 1]], [["0", 0]], {"a": 1}]


def mutate(document, draw):
    nodes = document["nodes"]
    node = draw.choice([node for node in nodes if node["op"] != "null"])
    match draw.randrange(7):
        case 0 | 1 if node.get("attrs"):
            node["attrs"][draw.choice(list(node["attrs"]))] = draw.choice(ODD_TEXTS)
        case 2:
            draw.choice(node["inputs"])[0] = draw.randrange(nodes.index(node) + 1)
        case 3:
            node["op"] = draw.choice(["null", *OPERATORS])
        case 4:
            draw.choice(nodes)["name"] = draw.choice(ODD_TEXTS)
        case 5:
            document["heads"] = draw.choice([[[draw.randrange(len(nodes)), 0]], *ODD_VALUES])
        case _:
            node[draw.choice(["op", "name", "attrs", "inputs"])] = draw.choice(ODD_VALUES)


@pytest.mark.parametrize("name", ["windows", "elementwise", "half"])
def test_corrupted_graphs_are_refused_or_run(tmp_path, name):
    params, symbol = copy_model(name, tmp_path)
    text, draw, outcomes = symbol.read_text(), random.Random(0), set()
    shape = read_mxnet_model(params)[1].preprocessing.image_shape
    for trial in range(120):
        mutate(document := json.loads(text), draw)
        symbol.write_text(json.dumps(document))
        # Trying every size takes longer.
        outcomes.add(is_refused(params, shape if trial % 8 else None))
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            '"LRN"',
            '"ROIPooling"',
            "operators that Paceline doesn't have: 'ROIPooling', first in the layer 'lrn0'",
        ),
        ('"avg"', '"lp"', r"net-symbol\.json has pool_type 'lp' in the Pooling layer"),
        ('"nsize": "3"', '"nsize": "1+2"', r"has nsize '1\+2'"),
        ('"num_hidden": "4"', '"num_hidden": "5"', r"was saved as \(4, \d+\), and would be \(5, \d+\)"),
        ('"num_hidden": "4"', '"num_hidden": "4000000"', "over 2,147,483,648 weights|fails"),
        ('"shared_weight"', '"other_weight"', r"0003\.params lacks 1 of .* 'other_weight'"),
        ('"nodes": [', '"nodes": [' + "0," * 20_000, "the limit is 20,000"),
        ('"nodes": [', '"nodes": ' + "[" * 100_000, "not a whole JSON object"),
        ('"nodes": [', '"nodes": [' + " " * 2**24, "over 16 MiB"),
    ],
    ids=range(9),
)
def test_what_is_wrong_with_a_graph_is_named(tmp_path, old, new, words):
    params, symbol = copy_model("windows", tmp_path)
    symbol.write_text(symbol.read_text().replace(old, new))
    with pytest.raises(InputError, match=words):
        read_mxnet_model(params)


def test_weights_of_a_run_that_diverged_are_refused(tmp_path):
    params, _ = copy_model("half", tmp_path)
    name, array = next(iter(read_params(params).items()))
    params.write_bytes(params.read_bytes().replace(array.numpy().tobytes(), b"\xff" * array.nbytes))
    with pytest.raises(InputError, match=f"'{name}' holds values that are not finite"):
        read_mxnet_model(params)


def test_a_missing_file_is_named(tmp_path):
    params, symbol = copy_model("half", tmp_path)
    symbol.unlink()
    with pytest.raises(InputError, match=r"net-symbol\.json is not beside it"):
        read_mxnet_model(params)
    with pytest.raises(InputError, match=r"can't read .*net-0004\.params"):
        read_mxnet_model(tmp_path / "net-0004.params")


def test_an_image_too_small_for_the_graph_is_refused():
    with pytest.raises(InputError, match="doesn't fit images of 3,64,64: the Pooling layer 'pool1_fwd'"):
        build_from_graph((GRAPHS / "gluon-symbol.json").read_text(), (3, 64, 64))
