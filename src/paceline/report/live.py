"""The progress display on a terminal."""

from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


class LiveDisplay:
    def __init__(self) -> None:
        # Class and file names must never be read as markup.
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._progress = Progress(
            TextColumn("{task.description}", style="bold", markup=False),
            BarColumn(bar_width=None),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[figures]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=300,
        )
        self._task = self._progress.add_task("Starting", total=None, figures="")
        self._progress.start()

    def print(self, line: str) -> None:
        self._console.print(line.encode(errors="backslashreplace").decode())

    def update(self, **fields: Any) -> None:
        self._progress.update(self._task, **fields)

    def close(self) -> None:
        self._progress.stop()
