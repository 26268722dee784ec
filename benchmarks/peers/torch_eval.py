"""A stock PyTorch evaluation loop: timm's network and transform, and a DataLoader over class folders."""

import argparse
import json
import os

import timm
import torch
from torchvision.datasets import ImageFolder

parser = argparse.ArgumentParser()
parser.add_argument("network")
parser.add_argument("folder", help="with a subfolder per ImageNet synset")
args = parser.parse_args()

net = timm.create_model(args.network, pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
data = ImageFolder(args.folder, transform)
synsets = timm.data.ImageNetInfo().label_names()
outputs = torch.tensor([synsets.index(name) for name in data.classes])
loader = torch.utils.data.DataLoader(data, 32, num_workers=len(os.sched_getaffinity(0)))

top1 = top5 = 0
with torch.inference_mode():
    for images, labels in loader:
        hits = net(images).topk(5).indices == outputs[labels, None]
        top1, top5 = top1 + int(hits[:, 0].sum()), top5 + int(hits.sum())
print(json.dumps({"top1": top1 / len(data), "top5": top5 / len(data), "count": len(data)}), flush=True)
os._exit(0)
