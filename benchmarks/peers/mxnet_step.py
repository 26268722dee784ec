"""MXNet's Module API on one random batch, as train_imagenet.py --benchmark 1 runs it.

Usage: mxnet_step.py NETWORK SIDE BATCH CLASSES WARM STEPS STORE. Servers and the scheduler stay in the import.
"""

import json
import sys
import time

import mxnet as mx

name, store = sys.argv[1], mx.kv.create(sys.argv[7])
side, size, classes, warm, steps = map(int, sys.argv[2:7])
net = mx.gluon.model_zoo.vision.get_model(name, classes=classes)
module = mx.mod.Module(mx.sym.SoftmaxOutput(net(mx.sym.var("data")), name="softmax"))
module.bind([("data", (size, 3, side, side))], [("softmax_label", (size,))])
module.init_params(mx.init.Xavier())
module.init_optimizer(store, "sgd", {"learning_rate": 0.001, "momentum": 0.9, "wd": 1e-4})
batch = mx.io.DataBatch(
    [mx.nd.random.uniform(-1, 1, (size, 3, side, side))],
    [mx.nd.random.randint(0, classes, size).astype("float32")],
)


def run(count):
    start = time.perf_counter()
    for _ in range(count):
        module.forward_backward(batch)
        module.update()
    mx.nd.waitall()
    return time.perf_counter() - start


run(warm)
print(json.dumps({"speed": steps * size * store.num_workers / run(steps)}), flush=True)
