"""The run folder: claiming one, and the files that describe the run."""

import itertools
import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline.errors import InputError
from paceline.files import atomic

FORMAT_VERSION = 1
MODEL_NAME = "model.safetensors"
RESULTS = ("config.toml", "metrics.jsonl", "summary.json", MODEL_NAME, "tensorboard", "checkpoints")


def claim(out: str, settings: str) -> str:
    """Take the folder `out`, or a new one under runs/, by writing the settings there. Returns its path."""
    try:
        folder = Path(out) if out else _new_folder()
        folder.mkdir(parents=True, exist_ok=True)
        if taken := [name for name in RESULTS if (folder / name).exists()]:
            raise InputError(
                f"{folder} already holds a run's {taken[0]}. Choose another --out, or remove that folder."
            )
        with open(folder / "config.toml", "x", encoding="utf-8") as file:
            file.write(settings)
    except OSError as error:
        raise InputError(f"can't write {error.filename}: {error.strerror}. Choose another --out.") from None
    return str(folder)


def _new_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    Path("runs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        folder = Path("runs", stamp if attempt == 1 else f"{stamp}-{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def _strict(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class RunFiles:
    """metrics.jsonl, TensorBoard's events and summary.json. Only rank 0 has one."""

    def __init__(self, folder: Path) -> None:
        # Slow to import, and not needed before a run starts.
        from tensorboardX import FileWriter

        self._folder = folder
        self._events = FileWriter(str(folder / "tensorboard"), flush_secs=5)

    def add(self, record: dict[str, Any], scalars: Mapping[str, float]) -> None:
        from tensorboardX.summary import scalar

        with open(self._folder / "metrics.jsonl", "a", encoding="utf-8") as file:
            file.write(json.dumps(_strict(record)) + "\n")
        for name, value in scalars.items():
            if math.isfinite(value):
                self._events.add_summary(scalar(name, value), record["step"])

    def close(self, summary: dict[str, Any]) -> None:
        with atomic(self._folder / "summary.json") as partial:
            partial.write_text(
                json.dumps(_strict({"format_version": FORMAT_VERSION} | summary), indent=2) + "\n"
            )
        self._events.close()
