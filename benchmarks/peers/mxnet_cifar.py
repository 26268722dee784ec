"""The job of MXNet's tutorial on distributed training: ResNet-18, Adam 0.001, batch 64, `dist_sync`.

Usage: mxnet_cifar.py ARRAYS EPOCHS. It prints its curve after each epoch.
Servers and the scheduler stay in the import.
"""

import json
import sys
import time

import mxnet as mx
import numpy as np

store, arrays = mx.kv.create("dist_sync"), dict(np.load(sys.argv[1]))
net = mx.gluon.model_zoo.vision.resnet18_v1(classes=10)
net.initialize(mx.init.Xavier())
net.hybridize(static_alloc=True)
trainer = mx.gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.001}, kvstore=store)
cross_entropy = mx.gluon.loss.SoftmaxCrossEntropyLoss()


def batches(part, own):
    for start in range(0, len(own), 64):
        images, labels = (arrays[f"{part}_{what}"][own[start : start + 64]] for what in ("images", "labels"))
        yield mx.nd.array(images.transpose(0, 3, 1, 2) / 255), mx.nd.array(labels)


curve = []
for epoch in range(int(sys.argv[2])):
    order = np.random.RandomState(epoch).permutation(len(arrays["train_labels"]))
    for images, labels in batches("train", order[store.rank :: store.num_workers]):
        with mx.autograd.record():
            loss = cross_entropy(net(images), labels)
        loss.backward()
        # The servers hold this factor, so it can't follow the short last batch.
        trainer.step(64)
        loss.wait_to_read()
    # As in the tutorial, each worker scores every image.
    tests = np.arange(len(arrays["test_labels"]))
    right = sum(
        (net(images).argmax(1) == labels).sum().asscalar() for images, labels in batches("test", tests)
    )
    curve.append([time.time(), right / len(tests)])
    print(json.dumps({"curve": curve}), flush=True)
