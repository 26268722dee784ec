"""MXNet's record iterator with one decoding thread. Prints images per second.

Usage: FILE.rec float|uint8 plain|colour
"""

import os
import sys
import time

import mxnet as mx

path, output, colour = sys.argv[1:]
options = (
    {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "pca_noise": 0.1} if colour == "colour" else {}
)
if output == "float":
    options |= {
        "mean_r": 123.68,
        "mean_g": 116.779,
        "mean_b": 103.939,
        "std_r": 58.4,
        "std_g": 57.1,
        "std_b": 57.4,
    }
batches = (mx.io.ImageRecordIter if output == "float" else mx.io.ImageRecordUInt8Iter)(
    path_imgrec=path,
    path_imgidx=path.removesuffix(".rec") + ".idx",
    data_shape=(3, 224, 224),
    batch_size=128,
    shuffle=True,
    preprocess_threads=1,
    random_resized_crop=True,
    min_random_area=0.08,
    max_random_area=1,
    min_aspect_ratio=3 / 4,
    max_aspect_ratio=4 / 3,
    rand_mirror=True,
    inter_method=1,
    **options,
)
# The consumer does nothing, so no batch is ready ahead of it when the clock starts.
next(batches)
start = time.perf_counter()
count = sum(len(batch.label[0]) for batch in batches)
print(count / (time.perf_counter() - start), flush=True)
os._exit(0)
