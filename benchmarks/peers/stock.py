"""What the stock PyTorch scripts share: their flags, the network, and DistributedDataParallel."""

import torch
import torch.distributed as dist


def add_flags(parser):
    parser.add_argument(
        "network", help="torchvision's name, timm:NAME, or small:DEPTH for a ResNet for 32 px"
    )
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--amp", action="store_true", help="bfloat16")
    parser.add_argument("--tuned", action="store_true", help="channels-last and a fused optimizer")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--ddp", choices=["plain", "fp16", "powersgd"])


def layout(args):
    return torch.channels_last if args.tuned else torch.contiguous_format


def network(args, classes):
    torch.backends.cudnn.benchmark = True
    if args.network.startswith("small:"):
        # torchvision has none. This is a plain module, which runs on torch's own kernels here.
        from paceline.models.build import build_network

        depth = int(args.network.removeprefix("small:"))
        net = build_network("resnet", num_layers=depth, num_classes=classes, image_shape=(3, 32, 32))
    elif args.network.startswith("timm:"):
        import timm

        net = timm.create_model(args.network.removeprefix("timm:"), num_classes=classes)
    else:
        import torchvision

        net = torchvision.models.get_model(args.network, num_classes=classes)
    return net.to(args.device, memory_format=layout(args))


def wrapped(net, args):
    if args.ddp:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

        dist.init_process_group("gloo")
        # The PowerSGD hook hangs on Gloo with several buckets.
        cap = 1000 if args.ddp == "powersgd" else None
        net = torch.nn.parallel.DistributedDataParallel(net, bucket_cap_mb=cap, gradient_as_bucket_view=True)
        if args.ddp == "fp16":
            net.register_comm_hook(None, default_hooks.fp16_compress_hook)
        if args.ddp == "powersgd":
            state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
            net.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return torch.compile(net) if args.compile else net


def autocast(args):
    return torch.autocast(args.device, torch.bfloat16, enabled=args.amp)
