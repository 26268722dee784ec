"""torchvision's loader in one process. Prints images per second.

Usage: photos|small FOLDER float|uint8. `small` holds decoded arrays, as torchvision's CIFAR10 class does.
"""

import sys
import time

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, transforms

kind, folder, output = sys.argv[1:]
torch.set_num_threads(1)
steps = [transforms.RandomResizedCrop(224) if kind == "photos" else transforms.RandomCrop(32, 4)]
steps.append(transforms.RandomHorizontalFlip())
if output == "float":
    steps += [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
else:
    steps.append(transforms.PILToTensor())

images = datasets.ImageFolder(folder, transforms.Compose(steps))
if kind == "small":
    arrays = {path: np.asarray(images.loader(path)) for path, _ in images.samples}
    images.loader = lambda path: Image.fromarray(arrays[path])

batches = iter(torch.utils.data.DataLoader(images, 128, shuffle=True))
next(batches)
start = time.perf_counter()
count = sum(len(labels) for _, labels in batches)
print(count / (time.perf_counter() - start))
