"""Writes `fixtures/mxnet_graphs`: small networks that MXNet 1.9.1 saved, with its logits for a batch.

Run it with a Python that has MXNet. Between them, the networks use each operator that we import.
"""

from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import sym
from mxnet.gluon import nn

FOLDER = Path(__file__).parents[1] / "fixtures" / "mxnet_graphs"


def windows():
    """Convolutions and pools. The image isn't square, so that swapped axes show."""
    x = sym.BatchNorm(sym.identity(sym.var("data", shape=(0, 3, 24, 20))))
    x = sym.Convolution(x, num_filter=6, kernel=(3, 2), pad=(1, 0), stride=(1, 2), name="forward")
    x = sym.LRN(sym.Activation(x, act_type="relu"), nsize=3, alpha=0.5)
    grouped = sym.Convolution(
        x, num_filter=4, kernel=(3, 3), pad=(2, 2), dilate=(2, 2), num_group=2, name="a.b"
    )
    shared = sym.var("shared_weight")
    for _ in range(2):
        grouped = sym.Convolution(grouped, shared, num_filter=4, kernel=(1, 1), no_bias=True)
    x = sym.Concat(x, sym.BatchNorm(grouped, fix_gamma=False, use_global_stats=True, eps=0.1))
    pools = [
        sym.Pooling(x, kernel=(3, 3), stride=(2, 2), pad=pad, pooling_convention=convention, **kind)
        for pad in ((0, 0), (1, 1))
        for convention in ("valid", "full")
        for kind in ({}, {"pool_type": "avg"}, {"pool_type": "avg", "count_include_pad": False})
    ]
    pools = [sym.Convolution(pool, num_filter=1, kernel=(1, 1)) for pool in pools]
    pools += [sym.Pooling(x, global_pool=True, kernel=(1, 1), pool_type=kind) for kind in ("max", "avg")]
    return sym.SoftmaxOutput(sym.FullyConnected(sym.Concat(*map(sym.Flatten, pools)), num_hidden=4))


def elementwise():
    """Everything else, under two outputs."""
    data = sym.var("data")
    theta = sym.FullyConnected(sym.Pooling(data, kernel=(7, 7), stride=(7, 7), pool_type="avg"), num_hidden=6)
    x = sym.SpatialTransformer(
        data, theta, target_shape=(6, 5), transform_type="affine", sampler_type="bilinear"
    )
    x = sym.Convolution(x, num_filter=4, kernel=(3, 3))
    gate = sym.Reshape(sym.sigmoid(sym.FullyConnected(x, num_hidden=4)), shape=(0, -1, 1, 1))
    x = sym.broadcast_mul(x, gate) * 3
    parts = [sym.Activation(x, act_type=kind) for kind in ("sigmoid", "tanh", "softrelu", "softsign")]
    parts += [sym.LeakyReLU(x, act_type=kind) for kind in ("leaky", "elu", "prelu")]
    parts += [sym.clip(x * 9, 0, 6), sym.clip(x, -0.2, 0.3), sym.relu(x) - sym.tanh(x), x * x]
    x = (sym.add_n(*parts) + 1) / 4 - 2 + sym.BlockGrad(x)
    x = sym.BatchNorm(sym.FullyConnected(sym.Reshape(x, shape=(-1, 48)), num_hidden=8), fix_gamma=False)
    x = sym.FullyConnected(sym.Dropout(x, p=0.3), num_hidden=4, no_bias=True)
    return sym.Group([sym.softmax(x), sym.sum(theta)])


def half(dtype="float32"):
    """MXNet has no float16 on the CPU. So this is saved in float16, and run in float32 on the same values."""
    x = sym.Convolution(
        sym.Cast(sym.var("data"), dtype=dtype), num_filter=4, kernel=(3, 3), stride=(4, 4), name="conv"
    )
    x = sym.FullyConnected(sym.Activation(x, act_type="tanh"), num_hidden=4, name="fc")
    return sym.SoftmaxOutput(sym.Cast(x, dtype="float32"))


def gluon():
    """As in SqueezeNet, the classifier is a convolution, and pooling follows it."""
    net = nn.HybridSequential()
    net.add(
        nn.Conv2D(4, 7, 4, 3), nn.BatchNorm(), nn.PReLU(), nn.MaxPool2D(3, 4, 1), nn.BatchNorm(scale=False)
    )
    net.add(nn.Dropout(0.5), nn.Conv2D(4, 1), nn.Activation("relu"), nn.AvgPool2D(14), nn.Flatten())
    net.initialize()
    net(mx.nd.zeros((1, 3, 224, 224)))
    return net(sym.var("data"))


# Each network with the shape of its input.
CASES = {windows: (3, 24, 20), elementwise: (1, 28, 28), half: (3, 28, 28), gluon: (3, 224, 224)}


def record(build, shape):
    random, graph = np.random.RandomState(0), build()
    logits = graph[0].get_children()[0] if "softmax" in graph[0].name else graph
    images = np.random.RandomState(1).standard_normal((2, *shape)).astype("float32")
    executor = logits.simple_bind(mx.cpu(), "null", data=images.shape)
    weights = {name: array for name, array in executor.arg_dict.items() if name != "data"}
    for array in (*weights.values(), *executor.aux_dict.values()):
        spread = np.prod(array.shape[1:]) ** -0.5
        array[:] = (
            random.normal(0, spread, array.shape) if array.ndim > 1 else random.uniform(0.3, 1, array.shape)
        )
    if build is half:
        graph, weights = half("float16"), {name: array.astype("float16") for name, array in weights.items()}
        executor.copy_params_from(weights)
    mx.model.save_checkpoint(str(FOLDER / build.__name__), 3, graph, weights, executor.aux_dict)
    np.save(FOLDER / f"{build.__name__}.npy", executor.forward(data=mx.nd.array(images))[0].asnumpy())


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for case in CASES.items():
        record(*case)
