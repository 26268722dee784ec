"""Looking inside a run: `--monitor` and the profiler."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paceline.errors import InputError
from paceline.files import atomic

# A trace grows by megabytes a batch.
PROFILED_BATCHES = 10


@contextlib.contextmanager
def monitoring(net: nn.Module, show: Callable[[str, float], None]) -> Iterator[None]:
    """Show the RMS of each layer's output within the block, and then of each parameter and statistic."""

    def measure(name: str, tensor: Any) -> None:
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            show(name, tensor.detach().float().square().mean().sqrt().item())

    with contextlib.ExitStack() as hooks:
        for name, layer in net.named_modules():
            if not any(layer.children()):
                hooks.enter_context(
                    layer.register_forward_hook(lambda _, __, output, n=name: measure(f"{n}_output", output))
                )
        yield
    for name, tensor in net.state_dict().items():
        measure(name, tensor)


class Profiler:
    def __init__(self, suffix: str, rank: int, size: int) -> None:
        path = Path(suffix)
        self.path = path.with_name(f"rank{rank}_{path.name}") if size > 1 else path
        if self.path.exists():
            raise InputError(f"{self.path} exists, and a profile would overwrite it. Choose another name.")
        self._profile = torch.profiler.profile(record_shapes=True)
        self._left = 0

    def start(self) -> None:
        self._profile.start()
        self._left = PROFILED_BATCHES

    def note_batch(self) -> None:
        if self._left == 1:
            self.stop()
        self._left = max(0, self._left - 1)

    def stop(self) -> None:
        if self._left:
            self._left = 0
            self._profile.stop()
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with atomic(self.path) as partial:
                self._profile.export_chrome_trace(str(partial))
