"""A stock PyTorch loop, on one random batch or on a folder of photos, alone or under DistributedDataParallel."""

import argparse
import itertools
import json
import os
import resource
import time

import stock
import torch

parser = argparse.ArgumentParser()
stock.add_flags(parser)
for name in ("side", "classes", "warm", "steps"):
    parser.add_argument(f"--{name}", type=int, required=True)
parser.add_argument("--photos", help="a folder with a subfolder per class")
parser.add_argument("--validate", action="store_true", help="forward passes only")
parser.add_argument("--trainer", action="store_true", help="the same script, through paceline.Trainer")
args = parser.parse_args()


def photos():
    from torchvision import datasets, transforms

    steps = [transforms.RandomResizedCrop(args.side), transforms.RandomHorizontalFlip()]
    # timm's loader sends uint8, and normalises on the device.
    steps += (
        [transforms.PILToTensor()]
        if args.tuned
        else [transforms.ToTensor(), transforms.Normalize(0.45, 0.23)]
    )
    data = datasets.ImageFolder(args.photos, transforms.Compose(steps))
    order = torch.utils.data.RandomSampler(data, num_samples=(args.warm + args.steps) * args.batch)
    workers, pinned = len(os.sched_getaffinity(0)), args.device == "cuda"
    for images, labels in torch.utils.data.DataLoader(
        data, args.batch, sampler=order, num_workers=workers, pin_memory=pinned
    ):
        images = images.to(args.device, memory_format=stock.layout(args), non_blocking=True)
        yield (
            (images.float().sub_(115).div_(58) if args.tuned else images),
            labels.to(args.device, non_blocking=True),
        )


def one_batch():
    images = torch.rand(args.batch, 3, args.side, args.side).to(args.device, memory_format=stock.layout(args))
    return itertools.repeat((images * 2 - 1, torch.randint(args.classes, (args.batch,), device=args.device)))


net = stock.network(args, args.classes).train(not args.validate)
optimizer = torch.optim.SGD(net.parameters(), 0.001, 0.9, weight_decay=1e-4, fused=args.tuned or None)
model, stepper = stock.wrapped(net, args), optimizer
if args.trainer:
    import paceline

    stepper = paceline.Trainer(net, optimizer)
    model = stepper.model
batches = photos() if args.photos else one_batch()


def run(steps):
    start = time.perf_counter()
    for images, labels in itertools.islice(batches, steps):
        optimizer.zero_grad()
        with stock.autocast(args), torch.set_grad_enabled(not args.validate):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        if not args.validate:
            loss.backward()
            stepper.step()
    loss.item()
    return time.perf_counter() - start


run(args.warm)
speed = args.steps * args.batch * int(os.environ.get("WORLD_SIZE", 1)) / run(args.steps)
if args.photos:
    # This ends the loader's processes.
    batches.close()
peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(json.dumps({"speed": speed, "peak_mb": peak_mb}), flush=True)
os._exit(0)
