"""metrics.jsonl, TensorBoard's events, summary.json and report.html."""

import contextlib
import json
import math
import shutil
import time
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from paceline.files import atomic
from paceline.report import confusions, page
from paceline.report.runfolder import FORMAT_VERSION, read_folder

SCALARS = ("loss", "top", "lr", "samples_per_second")


def _strict(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class RunFiles:
    """Starts the files again from `history`, a checkpoint's copy of the metrics, so no step shows twice."""

    def __init__(self, folder: Path, history: bytes) -> None:
        self._folder = folder.absolute()
        self.history = bytearray(history)
        (self._folder / "summary.json").unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            (self._folder / page.FILE_NAME).unlink()
        with atomic(self._folder / "metrics.jsonl") as partial:
            partial.write_bytes(history)
        events = self._folder / "tensorboard"
        shutil.rmtree(events, ignore_errors=True)
        events.mkdir(exist_ok=True)
        self._events = EventsWriter(str(events / "events"))
        for line in history.splitlines():
            self._add_event(json.loads(line))
        self._events.flush()

    def add(self, record: dict[str, Any]) -> None:
        record = _strict(record | {"date": time.time()})
        line = json.dumps(record).encode() + b"\n"
        self.history += line
        with open(self._folder / "metrics.jsonl", "ab") as file:
            file.write(line)
        self._add_event(record)
        self._events.flush()

    def _add_event(self, record: dict[str, Any]) -> None:
        if record["kind"] in ("train", "val"):
            values = [
                Summary.Value(tag=f"{record['kind']}/{name}", simple_value=value)
                for name, value in record.items()
                if name.startswith(SCALARS) and value is not None
            ]
            self._events.write_event(
                Event(wall_time=record["date"], step=record["step"], summary=Summary(value=values))
            )

    def write_confusions(self, figures: dict[str, Any]) -> None:
        with atomic(self._folder / confusions.FILE_NAME) as partial:
            partial.write_text(json.dumps({"format_version": FORMAT_VERSION} | figures) + "\n")

    def close(self, summary: dict[str, Any]) -> None:
        with atomic(self._folder / "summary.json") as partial:
            partial.write_text(
                json.dumps(_strict({"format_version": FORMAT_VERSION} | summary), indent=2) + "\n"
            )
        self._events.close()

    def write_page(self) -> None:
        """After `close`, since the page is made from the other files."""
        page.write_page(self._folder / page.FILE_NAME, [read_folder(self._folder)])
