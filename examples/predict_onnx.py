"""Label photos with a model from `paceline export`, without torch or Paceline.

pip install onnxruntime opencv-python-headless pillow
python predict_onnx.py model.onnx photo.jpg ...
"""

import argparse
import json
import math

import cv2
import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def read_photo(path, rules, shrink=1):
    """Upright, and on white where it is transparent. A JPEG can be decoded at a half, quarter or eighth."""
    with Image.open(path) as file:
        file.draft(None, (file.width // shrink, file.height // shrink))
        photo = ImageOps.exif_transpose(file).convert("RGBA")
    photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo)
    return photo.convert("RGB" if rules["image_shape"][0] == 3 else "L")


def halvings(rows, columns, height, width):
    """The largest power of two by which rows x columns can shrink and still cover height x width."""
    return 2 ** max(0, min(rows // height, columns // width).bit_length() - 1)


def halve_then_bilinear(path, rules):
    """The view of a model that Paceline trained, or that came from MXNet."""
    photo, (_, height, width) = read_photo(path, rules), rules["image_shape"]
    scale = max(height / photo.height, width / photo.width) * rules["resize"] / min(height, width)
    rows = min(photo.height, max(1, round(height / scale)))
    columns = min(photo.width, max(1, round(width / scale)))
    small = read_photo(path, rules, min(8, halvings(rows, columns, height, width)))
    shrink = round(photo.width / small.width)
    top, left = (photo.height - rows) // 2 // shrink, (photo.width - columns) // 2 // shrink
    pixels = np.asarray(small)[
        top : top + math.ceil(rows / shrink), left : left + math.ceil(columns / shrink)
    ]
    share = 1 / halvings(*pixels.shape[:2], height, width)
    pixels = cv2.resize(pixels, None, fx=share, fy=share, interpolation=cv2.INTER_AREA)
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)


def as_timm(path, rules):
    """The view of timm's weights. The rule is pillow-FILTER, perhaps with -squash or -border after it."""
    _, method, *mode = rules["resize_rule"].split("-")
    photo, (_, height, width) = read_photo(path, rules), rules["image_shape"]
    rows, columns = (side * rules["resize"] // min(height, width) for side in (height, width))
    if not mode and height == width:
        rows, columns = (side * rows // min(photo.size) for side in (photo.height, photo.width))
    elif mode != ["squash"]:
        ratio = (max if mode else min)(photo.height / rows, photo.width / columns)
        rows, columns = round(photo.height / ratio), round(photo.width / ratio)
    left, top = (
        (wanted - size) // 2 if size < wanted else round((wanted - size) / 2)
        for size, wanted in ((columns, width), (rows, height))
    )
    view = Image.new(photo.mode, (width, height), tuple(round(value) for value in rules["mean"]))
    view.paste(photo.resize((columns, rows), Image.Resampling[method.upper()]), (left, top))
    return np.asarray(view)


def preprocess(path, rules):
    """(channels, height, width), as the network takes it."""
    view = as_timm if rules["resize_rule"].startswith("pillow-") else halve_then_bilinear
    pixels = np.atleast_3d(view(path, rules))
    return ((pixels - rules["mean"]) / rules["std"]).transpose(2, 0, 1).astype(np.float32)


def main():
    parser = argparse.ArgumentParser(description="Label photos with an exported model.")
    parser.add_argument("model")
    parser.add_argument("photos", nargs="+")
    arguments = parser.parse_args()

    session = onnxruntime.InferenceSession(arguments.model)
    metadata = session.get_modelmeta().custom_metadata_map
    rules, names = json.loads(metadata["preprocessing"]), json.loads(metadata["class_names"])
    for path in arguments.photos:
        [[logits]] = session.run(["logits"], {"images": preprocess(path, rules)[None]})
        probability = 1 / np.exp(logits - logits.max()).sum()
        print(f"{path}\t{names[logits.argmax()]}\t{probability:.4f}")


if __name__ == "__main__":
    main()
