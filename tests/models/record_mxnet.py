"""Writes `mxnet_networks.json`: what MXNet 1.9.1 makes of each network name.

Run it with a Python that has MXNet, given the `example/image-classification` folder of MXNet's
sources. The tests import only `draw`.
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np

RECORD = Path(__file__).with_name("mxnet_networks.json")

RESNETS = ("resnet", "resnet-v1", "resnext")
# Network, depth, image side.
COUNTED = [
    *((name, depth, 224) for name in RESNETS for depth in (18, 34, 50, 101, 152, 200, 269)),
    *((name, depth, side) for name in RESNETS for depth, side in ((110, 28), (164, 28), (50, 28), (50, 32))),
    *(("vgg", depth, 224) for depth in (11, 13, 16, 19)),
    ("resnetv1", 50, 224),
    ("alexnet", None, 224),
    ("inception-v3", None, 299),
    ("inception-v4", None, 299),
    ("inception-resnet-v2", None, 299),
]
EVALUATED = [
    *((name, depth, side) for name in RESNETS for depth, side in ((20, 28), (50, 64))),
    ("resnet", 18, 32),
    ("vgg", 11, 32),
    ("alexnet", None, 99),
    ("mlp", None, 28),
    ("lenet", None, 28),
    ("googlenet", None, 96),
    ("inception-bn", None, 28),
    ("inception-bn", None, 224),
    ("mobilenet", None, 224),
    ("mobilenetv2", None, 64),
]


def draw(shapes, side):
    """An image, and values for parameters of these shapes that keep activations at a useful size."""
    random = np.random.RandomState(0)
    # Large enough that AlexNet's response normalisation does something.
    image = random.uniform(-50, 50, (1, 3, side, side)).astype("float32")
    # A prime length, so that no two filters are alike; drawing every value would take seconds.
    noise = random.standard_normal(100_003).astype("float32")
    values = []
    for index, shape in enumerate(shapes):
        value = np.resize(np.roll(noise, 997 * index), shape)
        values.append(value * float(np.prod(shape[1:])) ** -0.5 if len(shape) > 1 else 0.7 + 0.3 * value)
    return image, values


def record(name, depth, side, evaluate):
    import mxnet as mx

    classes = 10 if evaluate else 1000
    options = {} if name == "mobilenetv2" else {"num_layers": depth, "image_shape": f"3,{side},{side}"}
    logits = importlib.import_module(f"symbols.{name}").get_symbol(classes, **options).get_children()[0]

    # Left out: scales that are fixed at 1, and biases that the batch norm after them cancels.
    untrained = {"data"}
    nodes = json.loads(logits.tojson())["nodes"]
    for node in (node for node in nodes if node["op"] == "BatchNorm"):
        untrained.add(nodes[node["inputs"][0][0]]["name"] + "_bias")
        if node.get("attrs", {}).get("fix_gamma", "True") == "True":
            untrained.add(node["name"] + "_gamma")
    all_shapes = logits.infer_shape(data=(1, 3, side, side))[0]
    shapes = {key: all_shapes[i] for i, key in enumerate(logits.list_arguments()) if key not in untrained}

    count = sum(int(np.prod(shape)) for shape in shapes.values())
    entry = {"network": name, "depth": depth, "side": side, "classes": classes, "parameters": count}
    if evaluate:
        image, values = draw(shapes.values(), side)
        executor = logits.simple_bind(mx.cpu(), data=image.shape, grad_req="null")
        for key, array in {**executor.arg_dict, **executor.aux_dict}.items():
            array[:] = values[list(shapes).index(key)] if key in shapes else int(key.endswith("_var"))
        entry["logits"] = executor.forward(data=mx.nd.array(image))[0].asnumpy()[0].tolist()
    return entry


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    lines = [json.dumps(record(*case, case in EVALUATED)) for case in COUNTED + EVALUATED]
    RECORD.write_text("[\n" + ",\n".join(lines) + "\n]\n")
