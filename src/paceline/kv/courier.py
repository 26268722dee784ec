"""The one thread that exchanges buckets, in order, while the backward pass goes on."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable

import torch


class Courier:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._error: Exception | None = None
        self._waited_s = 0.0
        # Processor time spent on exchanges, in all.
        self.cpu_s = 0.0
        self._stalls: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        # A daemon, so that a peer which never answers can't keep a failed process alive.
        threading.Thread(target=self._serve, name="exchange", daemon=True).start()

    def _serve(self) -> None:
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext(), torch.no_grad():
            while True:
                self._jobs.get()()
                self.cpu_s = time.thread_time()

    def send(self, exchange: Callable[[], None]) -> None:
        """Run this after the earlier jobs, and after the work queued on the device so far."""
        filled = torch.cuda.current_stream(self._device).record_event() if self._stream else None

        def job() -> None:
            try:
                if self._stream and filled:
                    self._stream.wait_event(filled)
                if not self._error:
                    exchange()
            except Exception as error:
                self._error = error

        self._jobs.put(job)

    def wait(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        """Wait for the jobs, or raise their error. On a GPU it is the stream that waits, not the host."""
        start, done = time.perf_counter(), threading.Event()
        self._jobs.put(done.set)
        compute = torch.cuda.current_stream(self._device) if self._stream else None
        before = compute.record_event(torch.cuda.Event(enable_timing=True)) if compute else None
        meanwhile()
        done.wait()
        if self._error:
            raise self._error
        if compute and before and self._stream:
            compute.wait_stream(self._stream)
            self._stalls.append((before, compute.record_event(torch.cuda.Event(enable_timing=True))))
            self._add_finished_stalls()
        else:
            self._waited_s += time.perf_counter() - start

    def _add_finished_stalls(self) -> None:
        while self._stalls and self._stalls[0][1].query():
            before, after = self._stalls.pop(0)
            self._waited_s += before.elapsed_time(after) / 1000

    @property
    def waited_s(self) -> float:
        """How long the device has stood still for exchanges, in all."""
        self._add_finished_stalls()
        return self._waited_s
