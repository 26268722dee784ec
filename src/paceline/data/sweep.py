"""One pass over many images, on all cores."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import track

from paceline.data.decode import DamagedImage, reason_for

T = TypeVar("T")
TASK = 16


def sweep(
    work: Callable[[int], T], indexes: Sequence[int], title: str, threads: int = 0
) -> Iterator[tuple[int, T | DamagedImage]]:
    """Each index with its result, in order, under a progress bar if standard error is a terminal."""
    threads = threads or (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )

    def attempt(index: int) -> tuple[int, T | DamagedImage]:
        try:
            return index, work(index)
        except (DamagedImage, OSError) as error:
            return index, DamagedImage(reason_for(error))

    def results() -> Iterator[tuple[int, T | DamagedImage]]:
        # `pool.map` would take on all the work at once, and hold every result that the caller hasn't got to.
        pending: deque[Future[list[tuple[int, T | DamagedImage]]]] = deque()
        pool = ThreadPoolExecutor(threads)
        try:
            for at in range(0, len(indexes), TASK):
                pending.append(pool.submit(list, map(attempt, indexes[at : at + TASK])))
                if len(pending) > 2 * threads:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    console = Console(stderr=True)
    if console.is_terminal:
        yield from track(results(), escape(title), len(indexes), console=console, transient=True)
    else:
        yield from results()
