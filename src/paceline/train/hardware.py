"""This process's device and cores, and the settings that make them fast without changing the arithmetic."""

import contextlib
import importlib.util
import math
import os
import shutil
import socket
import statistics

import psutil
import torch
from torch import nn

from paceline.config.fast import Facts
from paceline.config.train import ProcessOptions, TrainConfig
from paceline.data.dataset import Dataset, are_small
from paceline.data.room import GIB
from paceline.errors import InputError
from paceline.kv.group import Group
from paceline.kv.placement import Placement

# Compiling takes about a minute. A GPU needs over five for this many steps, or this many input values:
# a million images of 224 px.
LONG_STEPS, LONG_VALUES = 30_000, 1.5e11
DTYPES_BY_AGE = ("float32", "float16", "bfloat16")


def visible_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else int(torch.backends.mps.is_available())


def choose_device(config: ProcessOptions, place: Placement) -> torch.device:
    visible = 0 if config.gpus == () else visible_gpus()
    if config.gpus:
        if max(config.gpus) >= visible:
            have = (
                f"the visible ones are numbered 0 to {visible - 1}" if visible else "PyTorch sees no GPU here"
            )
            raise InputError(
                f"--gpus asks for GPU {max(config.gpus)}, but {have}. Numbers count among those in "
                "CUDA_VISIBLE_DEVICES. Leave --gpus out to use what there is, or pass --gpus '' for the CPU."
            )
        index = config.gpus[place.local_rank]
    elif not visible:
        return torch.device("cpu")
    elif place.devices > visible:
        raise InputError(
            f"-g asks for {place.devices} GPUs, and there are {visible}. Lower it, name a GPU twice as in "
            "--gpus 0,0, or add --gpus '' for the CPU."
        )
    else:
        # Slurm can show each task only its own GPU.
        index = place.local_rank % visible
    if not torch.cuda.is_available():
        return torch.device("mps")
    torch.cuda.set_device(index)
    torch.backends.cudnn.benchmark = True
    return torch.device("cuda", index)


def share_cores(group: Group, place: Placement) -> int:
    """Divide the cores among the processes that may use the same ones, and return this one's. Collective."""
    allowed = (
        sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [*range(os.cpu_count() or 1)]
    )
    own = [socket.gethostname(), allowed]
    cores = len(allowed) // group.gather(own).count(own)
    if os.environ.get("PACELINE_CORES", "").isdecimal():
        cores = int(os.environ["PACELINE_CORES"]) // place.devices
    cores = max(1, cores)
    # torchrun sets OMP_NUM_THREADS to 1 only because it doesn't know better.
    asked = os.environ.get("OMP_NUM_THREADS")
    if not asked or (asked == "1" and "TORCHELASTIC_RUN_ID" in os.environ):
        # A core's second hardware thread helps decoding, but not arithmetic.
        per_core = (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or 1)
        torch.set_num_threads(max(1, cores // max(1, per_core)))
    return cores


def fastest_layout(net: nn.Module, image_shape: tuple[int, int, int]) -> torch.memory_format:
    """Put the network in channels-last, unless it can't run so: `x.view(n, -1)` is the usual reason."""
    net.eval()
    with torch.no_grad(), contextlib.suppress(RuntimeError):
        net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        images = next(net.parameters()).new_zeros(1, *image_shape)
        net(images.contiguous(memory_format=torch.channels_last))
        return torch.channels_last
    net.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    return torch.contiguous_format


def can_compile(device: torch.device) -> bool:
    variable, names = ("CC", ("gcc", "clang")) if device.type == "cuda" else ("CXX", ("g++", "clang++", "cl"))
    return any(map(shutil.which, [os.environ[variable]] if variable in os.environ else names))


def repays_compiling(config: TrainConfig, device: torch.device, batches_per_epoch: int, ranks: int) -> bool:
    """On the CPU, our own kernels are faster than the compiler's."""
    steps = min(config.num_epochs * batches_per_epoch, config.max_steps or math.inf)
    values = steps / batches_per_epoch * config.num_examples * math.prod(config.image_shape) / ranks
    is_long = steps >= LONG_STEPS or values >= LONG_VALUES
    # Triton needs Volta or later.
    is_able = (
        device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 7 and can_compile(device)
    )
    return is_long and is_able and importlib.util.find_spec("triton") is not None and not config.monitor


def fastest_dtype(device: torch.device) -> str:
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        return "bfloat16" if major >= 8 else "float16" if major == 7 else "float32"
    return "bfloat16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "float32"


def job_facts(data: Dataset, device: torch.device, group: Group) -> Facts:
    """Collective."""
    gib = torch.cuda.get_device_properties(device).total_memory / GIB if device.type == "cuda" else 8.0
    kinds, memories, dtypes = zip(*group.gather([device.type, gib, fastest_dtype(device)]), strict=True)
    return Facts(
        small_images=are_small(data.sizes),
        file_side=statistics.median_low(map(min, data.sizes)),
        gpu="cpu" not in kinds,
        gpu_gib=min(memories),
        dtype="float32" if "cpu" in kinds and len(set(dtypes)) > 1 else min(dtypes, key=DTYPES_BY_AGE.index),
        ranks=group.size,
        workers=group.num_workers,
    )


def faster_flags(config: TrainConfig, device: torch.device) -> list[str]:
    is_slow = config.dtype == "float32" or (config.dtype == "float16" and device.type == "cpu")
    return [f"--dtype {best}"] if is_slow and (best := fastest_dtype(device)) != config.dtype else []


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
