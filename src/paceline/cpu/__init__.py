"""Faster paths for the layers that take most of a step on the CPU. Networks and their weights stay as they are."""

import contextlib
import os

import torch

from paceline.cpu.machine import lanes


def has_kernels(device: torch.device) -> bool:
    return device.type == "cpu" and bool(lanes()) and os.environ.get("PACELINE_CPU_KERNELS") != "0"


def fast_paths(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """A context in which to call one network. Keep it from call to call: it learns where the ReLUs are."""
    if not has_kernels(device):
        return contextlib.nullcontext()
    from paceline.cpu.paths import FastPaths

    return FastPaths()
