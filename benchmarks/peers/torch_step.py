"""A stock PyTorch training loop on one random batch, alone or under DistributedDataParallel."""

import argparse
import json
import os
import resource
import time

import torch
import torch.distributed as dist
import torchvision
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

parser = argparse.ArgumentParser()
parser.add_argument("network")
for name in ("side", "batch", "classes", "warm", "steps"):
    parser.add_argument(f"--{name}", type=int, required=True)
parser.add_argument("--device", default="cpu")
parser.add_argument("--amp", action="store_true")
parser.add_argument("--tuned", action="store_true", help="channels-last and a fused optimizer")
parser.add_argument("--ddp", choices=["plain", "fp16", "powersgd"])
args = parser.parse_args()

torch.backends.cudnn.benchmark = True
layout = torch.channels_last if args.tuned else torch.contiguous_format
net = torchvision.models.get_model(args.network, num_classes=args.classes).to(
    args.device, memory_format=layout
)
images = torch.rand(args.batch, 3, args.side, args.side).to(args.device, memory_format=layout) * 2 - 1
labels = torch.randint(args.classes, (args.batch,), device=args.device)
optimizer = torch.optim.SGD(net.parameters(), 0.001, 0.9, weight_decay=1e-4, fused=args.tuned or None)
if args.ddp:
    dist.init_process_group("gloo")
    # The PowerSGD hook hangs on Gloo with several buckets.
    cap = 1000 if args.ddp == "powersgd" else None
    net = torch.nn.parallel.DistributedDataParallel(net, bucket_cap_mb=cap, gradient_as_bucket_view=True)
    if args.ddp == "fp16":
        net.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if args.ddp == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
        net.register_comm_hook(state, powerSGD_hook.powerSGD_hook)


def run(steps):
    start = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(args.device, torch.bfloat16, enabled=args.amp):
            loss = torch.nn.functional.cross_entropy(net(images), labels)
        loss.backward()
        optimizer.step()
    loss.item()
    return time.perf_counter() - start


run(args.warm)
speed = args.steps * args.batch * int(os.environ.get("WORLD_SIZE", 1)) / run(args.steps)
print(
    json.dumps({"speed": speed, "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}),
    flush=True,
)
os._exit(0)
