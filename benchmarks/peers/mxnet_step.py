"""MXNet's Module API on one random batch, as train_imagenet.py --benchmark 1 runs it.

Usage: mxnet_step.py NETWORK SIDE BATCH CLASSES WARM STEPS STORE. Servers and the scheduler stay in the import.
The store `validate` asks for forward passes only, through oneDNN's fused graph.
"""

import json
import sys
import time

import mxnet as mx
from mxnet.gluon.model_zoo import vision

name, trains = sys.argv[1], sys.argv[7] != "validate"
store = mx.kv.create(sys.argv[7] if trains else "local")
side, size, classes, warm, steps = map(int, sys.argv[2:7])
if name == "resnet20":
    net = vision.ResNetV2(vision.BasicBlockV2, [3, 3, 3], [16, 16, 32, 64], classes=classes, thumbnail=True)
else:
    net = vision.get_model(name, classes=classes)
symbol = mx.sym.SoftmaxOutput(net(mx.sym.var("data")), name="softmax")
module = mx.mod.Module(symbol if trains else symbol.get_backend_symbol("MKLDNN"))
module.bind([("data", (size, 3, side, side))], [("softmax_label", (size,))], for_training=trains)
module.init_params(mx.init.Xavier())
if trains:
    module.init_optimizer(store, "sgd", {"learning_rate": 0.001, "momentum": 0.9, "wd": 1e-4})
batch = mx.io.DataBatch(
    [mx.nd.random.uniform(-1, 1, (size, 3, side, side))],
    [mx.nd.random.randint(0, classes, size).astype("float32")],
)


def run(count):
    start = time.perf_counter()
    for _ in range(count):
        module.forward(batch)
        if trains:
            module.backward()
            module.update()
    mx.nd.waitall()
    return time.perf_counter() - start


run(warm)
print(json.dumps({"speed": steps * size * store.num_workers / run(steps)}), flush=True)
