"""Rebuild the demo's images from the four Fashion-MNIST files: `python tools/make_demo_data.py FOLDER`."""

import gzip
import sys
from pathlib import Path

import cv2
import numpy as np

from paceline.cli.demo import DATA
from paceline.data.recordio import encode_record


def unzip(path):
    return gzip.decompress(path.read_bytes())


def pack(folder, part, per_class, path):
    images = np.frombuffer(unzip(folder / f"{part}-images-idx3-ubyte.gz"), np.uint8, offset=16)
    labels = np.frombuffer(unzip(folder / f"{part}-labels-idx1-ubyte.gz"), np.uint8, offset=8)
    chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:per_class] for label in range(10)]))
    with open(path, "wb") as file:
        for key, index in enumerate(chosen):
            png = cv2.imencode(".png", images.reshape(-1, 28, 28)[index], [cv2.IMWRITE_PNG_COMPRESSION, 9])[1]
            file.write(encode_record(key, labels[index], png.tobytes()))


if __name__ == "__main__":
    pack(Path(sys.argv[1]), "train", 400, DATA / "train.rec")
    pack(Path(sys.argv[1]), "t10k", 100, DATA / "val.rec")
