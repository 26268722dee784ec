"""`auto` compression: time the link and real steps, and keep the mildest codec that hides the network."""

import itertools
import math
import statistics
import time
from collections.abc import Callable

import torch

from paceline.kv.codecs import Compression
from paceline.kv.courier import Courier
from paceline.kv.engines import AsyncEngine, SyncEngine
from paceline.kv.store import KVStore

# Each codec's share of the exact traffic, mildest first. PowerSGD's depends on the shapes, and is less still.
SHARES = {"none": 1.0, "fp16": 0.5, "2bit": 0.065, "powersgd": 0.0}
WARM_STEPS, TIMED_STEPS = 2, 5
# A codec hides the network if it makes a step no more than this much longer than its arithmetic.
TOLERANCE = 1.06
# Of the codecs tried, a milder one wins if its step is no more than this much longer than the fastest.
CLOSE = 1.02
# Until a step has been timed, a codec is tried only if its traffic takes less than this.
FIRST_GUESS_S = 0.25


def time_link(store: KVStore, device: torch.device) -> float:
    """Seconds per byte of an exact sum, on the slowest rank. Collective."""
    link, length = store.link(device), 2**17
    while True:
        probe = torch.zeros(length, device=device)
        store.group.barrier()
        start = time.perf_counter()
        link.sum_(probe)
        probe[0].item()
        seconds = max(store.group.gather(time.perf_counter() - start))
        # Short bursts pass a slow link at more than its rate, and the first sum also sets up connections.
        if (seconds > 0.05 and length > 2**17) or length >= 2**23:
            return seconds / probe.nbytes
        length *= 4


class Tuner:
    """Every rank decides from the same figures. In an asynchronous job each decides for itself."""

    def __init__(
        self,
        store: KVStore,
        engine: SyncEngine | AsyncEngine,
        courier: Courier,
        device: torch.device,
        gradient_bytes: int,
        say: Callable[[str], None],
    ) -> None:
        self._engine, self._courier, self._device, self._say = engine, courier, device, say
        self._gather = store.group.gather if isinstance(engine, SyncEngine) else lambda own: [own]
        self._rank = store.compression.rank
        self._rate = time_link(store, device) if store.num_workers > 1 else 1e-12
        self._exact_s = self._rate * gradient_bytes
        self._untried = [name for name in SHARES if name != "powersgd" or not store.servers]
        self._tried: dict[str, float] = {}
        self._arithmetic_s: float | None = None
        self.done = False
        self._try_next()

    def _try_next(self) -> None:
        budget = self._arithmetic_s or FIRST_GUESS_S
        worth_trying = [name for name in self._untried if SHARES[name] * self._exact_s < budget]
        if self._tried and not worth_trying:
            return self._settle()
        name = (worth_trying or self._untried[-1:])[0]
        self._untried.remove(name)
        self._engine.compress(Compression(name, rank=self._rank))
        self._clocks: list[tuple[float, float, float]] = []

    def note_step(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._clocks.append((time.perf_counter(), self._courier.waited_s, self._courier.cpu_s))
        if len(self._clocks) < WARM_STEPS + TIMED_STEPS:
            return
        timed = self._clocks[WARM_STEPS - 1 :]
        steps = [[b - a for a, b in zip(*pair, strict=True)] for pair in itertools.pairwise(timed)]
        whole = statistics.median(step[0] for step in steps)
        # With no core to spare, the time spent coding is taken from the arithmetic without any waiting.
        arithmetic = statistics.median(seconds - max(waited, coding) for seconds, waited, coding in steps)
        whole, arithmetic = map(max, zip(*self._gather([whole, arithmetic]), strict=True))
        name = self._engine.compression.type
        self._tried[name] = whole
        self._arithmetic_s = min(self._arithmetic_s or arithmetic, max(arithmetic, 1e-9))
        if whole <= TOLERANCE * self._arithmetic_s:
            # A milder one that was passed over on the first guess may do as well.
            self._untried = [other for other in self._untried if SHARES[other] > SHARES[name]]
        self._try_next()

    def _settle(self) -> None:
        good = [
            name for name in SHARES if self._tried.get(name, math.inf) <= CLOSE * min(self._tried.values())
        ]
        if good[0] != self._engine.compression.type:
            self._engine.compress(Compression(good[0], rank=self._rank))
        self.done = True
        steps = ", ".join(f"{seconds * 1000:.0f} ms with {name}" for name, seconds in self._tried.items())
        self._say(
            f"Compression: chose {good[0]}. The link sums {8e-6 / self._rate:,.0f} Mbit/s; a step takes {steps}"
        )
