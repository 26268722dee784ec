"""ResNet-18 and Adam on CIFAR-10, on every device of every host.

python cifar10_dist.py
paceline launch -n 2 -H hosts --sync-dst-dir ~/job python cifar10_dist.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

import paceline

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--devices", help="such as cuda:0,cuda:1; by default every GPU, or else the CPU")
parser.add_argument("--folder", help="use this folder's train/ and test/ images instead of downloading")
parser.add_argument("--store", default="dist")
args = parser.parse_args()

gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
devices = args.devices.split(",") if args.devices else gpus or ["cpu"]
store = paceline.kv.create(args.store)


def load(part):
    if args.folder:
        return datasets.ImageFolder(f"{args.folder}/{part}", transforms.ToTensor())
    return datasets.CIFAR10("data", part == "train", transforms.ToTensor(), download=True)


# Hosts may share a disk, so one downloads before the others look.
if store.rank == 0:
    load("train")
store.barrier()
train, test = load("train"), load("test")

sampler = paceline.SplitSampler(len(train), store.num_workers, store.rank)
batches = DataLoader(train, 64 * len(devices), sampler=sampler, drop_last=True)
net = models.resnet18(num_classes=len(train.classes)).to(devices[0], memory_format=torch.channels_last)
trainer = paceline.Trainer(net, torch.optim.Adam(net.parameters(), 1e-3, fused=True), kvstore=store)

for epoch in range(args.epochs):
    net.train()
    for images, labels in batches:
        for x, y in zip(*(paceline.split_and_load(t, devices) for t in (images, labels)), strict=True):
            F.cross_entropy(trainer.model(x), y).backward()
        trainer.step()

    trainer.synchronize()
    net.eval()
    with torch.no_grad():
        hits = sum((net(x.to(devices[0])).argmax(1).cpu() == y).sum() for x, y in DataLoader(test, 256))
    print(f"Epoch {epoch}: Test_acc {hits / len(test):f}", flush=True)
