"""DALI on the CPU with one thread, decoding only the crop, without antialiasing. Prints images per second.

Usage: FILE.rec
"""

import sys
import time

from nvidia.dali import fn, pipeline_def, types

BATCH, WARM_UP, TIMED = 128, 3, 10


@pipeline_def(batch_size=BATCH, num_threads=1, device_id=None, seed=0)
def pipeline(path):
    index = path.removesuffix(".rec") + ".idx"
    data, labels = fn.readers.mxnet(path=[path], index_path=[index], random_shuffle=True)
    images = fn.decoders.image_random_crop(data, random_area=[0.08, 1], random_aspect_ratio=[3 / 4, 4 / 3])
    images = fn.resize(images, size=[224, 224], interp_type=types.INTERP_LINEAR, antialias=False)
    return fn.flip(images, horizontal=fn.random.coin_flip()), labels


batches = pipeline(sys.argv[1])
batches.build()
for _ in range(WARM_UP):
    batches.run()
start = time.perf_counter()
for _ in range(TIMED):
    batches.run()
print(TIMED * BATCH / (time.perf_counter() - start))
