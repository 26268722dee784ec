"""A stock PyTorch script for CIFAR-10: one-cycle Nesterov SGD, and validation after each epoch.

Its images are decoded arrays, as torchvision's CIFAR10 class holds them.
"""

import argparse
import json
import os
import time

import numpy as np
import stock
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision import transforms

parser = argparse.ArgumentParser()
stock.add_flags(parser)
parser.add_argument("--arrays", required=True)
parser.add_argument("--lr", type=float, required=True)
for name in ("epochs", "pad", "seed"):
    parser.add_argument(f"--{name}", type=int, required=True)
parser.add_argument("--workers", type=int, default=0)
args = parser.parse_args()
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Cifar(Dataset):
    def __init__(self, part, *augmentation, own=slice(None)):
        with np.load(args.arrays) as arrays:
            self.images, self.labels = arrays[f"{part}_images"][own], arrays[f"{part}_labels"][own]
        self.transform = transforms.Compose(
            [*augmentation, transforms.ToTensor(), transforms.Normalize(0.47, 0.25)]
        )

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def on_device(loader):
    for images, labels in loader:
        images = images.to(args.device, memory_format=stock.layout(args), non_blocking=True)
        yield images, labels.to(args.device, non_blocking=True)


torch.manual_seed(args.seed)
crop = [transforms.RandomCrop(32, args.pad)] if args.pad else []
train = Cifar("train", *crop, transforms.RandomHorizontalFlip())
sampler = DistributedSampler(train, ranks, rank, seed=args.seed)
options = {
    "num_workers": args.workers,
    "persistent_workers": args.workers > 0,
    "pin_memory": args.device == "cuda",
}
training = DataLoader(train, args.batch, sampler=sampler, **options)
validation = DataLoader(Cifar("test", own=slice(rank, None, ranks)), args.batch, **options)
net = stock.network(args, 10)
model = stock.wrapped(net, args)
optimizer = torch.optim.SGD(
    net.parameters(), args.lr, 0.9, weight_decay=5e-4, nesterov=True, fused=args.tuned or None
)
schedule = torch.optim.lr_scheduler.OneCycleLR(
    optimizer, args.lr, args.epochs * len(training), cycle_momentum=False
)

curve = []
for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    net.train()
    start = time.perf_counter()
    for images, labels in on_device(training):
        optimizer.zero_grad()
        with stock.autocast(args):
            loss = torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        schedule.step()
    loss.item()
    speed = len(train) / (time.perf_counter() - start)
    net.eval()
    with torch.no_grad(), stock.autocast(args):
        right = sum((net(images).argmax(1) == labels).sum() for images, labels in on_device(validation))
    counts = torch.tensor([int(right), len(validation.dataset)])
    if args.ddp:
        torch.distributed.all_reduce(counts)
    curve.append([time.time(), (counts[0] / counts[1]).item()])
print(json.dumps({"curve": curve, "speed": speed}), flush=True)
os._exit(0)
