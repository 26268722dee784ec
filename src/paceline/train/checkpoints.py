"""The files in checkpoints/: writing them in the background, pruning them, and finding the newest good one.

A checkpoint is one file with all that the ranks have in common. With several ranks, each also writes a part
with what is its own (batch-norm statistics, compression residuals), which only an exact resume needs.
"""

import json
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paceline.errors import InputError, PacelineError
from paceline.kv.group import Group
from paceline.models.saved import Damaged, copy_out, read_metadata, read_tensors, write_tensors
from paceline.train.folder import RunFolder

KEEP = 3
NAME = re.compile(r"step-(\d+)(\.rank-\d+)?\.safetensors")
Tensors = dict[str, torch.Tensor]


@dataclass
class Checkpoint:
    progress: dict[str, Any]
    common: Tensors
    # This rank's part, if every rank has its own.
    own: Tensors | None


def _common_path(folder: RunFolder, step: int) -> Path:
    return folder.checkpoints / f"step-{step:09d}.safetensors"


def _own_path(folder: RunFolder, step: int, rank: int) -> Path:
    return folder.checkpoints / f"step-{step:09d}.rank-{rank}.safetensors"


def _listing(folder: RunFolder) -> list[tuple[int, bool, Path]]:
    """Each file's step, whether it is a common one, and its path."""
    matches = [(NAME.fullmatch(path.name), path) for path in folder.checkpoints.glob("step-*")]
    return sorted((int(match[1]), not match[2], path) for match, path in matches if match)


class Writer:
    """Holds at most one copy of the state: a save first waits for the one before."""

    def __init__(self, folder: RunFolder, rank: int, metadata: dict[str, str], weights: set[str]) -> None:
        """`weights` names the tensors that must be finite for a checkpoint to be written."""
        self._weights = weights
        self._folder, self._rank, self._metadata = folder, rank, metadata
        self._thread: threading.Thread | None = None
        self._problem = ""
        self.last_duration_s = 0.0
        if folder.is_keeper:
            for leftover in (*folder.checkpoints.glob(".*"), *folder.path.glob(".*.partial")):
                leftover.unlink(missing_ok=True)

    def save(self, progress: dict[str, Any], common: Tensors, own: Tensors) -> None:
        """Copy the live tensors and return. Only a keeper needs to give `common`."""
        self.wait()
        start, step = time.monotonic(), progress["step"]
        files = (
            [(_own_path(self._folder, step, self._rank), copy_out(own), {"save": progress["save"]})]
            if own
            else []
        )
        if self._folder.is_keeper:
            metadata = self._metadata | {"progress": json.dumps(progress)}
            files.append((_common_path(self._folder, step), copy_out(common), metadata))

        def write() -> None:
            try:
                for _, tensors, _ in files:
                    for name in tensors.keys() & self._weights:
                        if not np.isfinite(tensors[name].float().numpy().sum(dtype=float)):
                            raise PacelineError(f"{name} is not finite")
                self._folder.checkpoints.mkdir(exist_ok=True)
                for path, tensors, metadata in files:
                    write_tensors(path, tensors, metadata)
                if self._folder.is_keeper:
                    self._prune(step, progress["best"] and progress["best"]["step"])
            except (PacelineError, OSError) as error:
                self._problem = f"The checkpoint of step {step} was not saved: {error}"
            files.clear()
            self.last_duration_s = time.monotonic() - start

        self._thread = threading.Thread(target=write, name="checkpoint", daemon=True)
        self._thread.start()

    def _prune(self, newest: int, best: int | None) -> None:
        # Another rank may already be writing its part of a later step, so only common files say what is stale.
        files = _listing(self._folder)
        kept = {*[step for step, is_common, _ in files if is_common and step <= newest][-KEEP:], best}
        for step, is_common, path in files:
            if step not in kept and (step < newest or is_common):
                path.unlink(missing_ok=True)

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def take_problem(self) -> str:
        """Why a save failed, once."""
        problem, self._problem = self._problem, ""
        return problem


def _read_offer(path: Path) -> list[Any]:
    metadata = read_metadata(path)
    try:
        progress = json.loads(metadata["progress"])
        step = int(path.stem.removeprefix("step-"))
        return [step, progress["save"], progress["run"], len(progress["device_batch_sizes"])]
    except (ValueError, KeyError):
        raise Damaged(path, "its record of progress can't be read") from None


def find_newest(folder: RunFolder, group: Group, say: Callable[[str], None]) -> Checkpoint | None:
    """The newest sound checkpoint on any host, delivered to every rank. Collective."""
    passed_over: list[str] = []

    def attempt(read: Callable[[Path], Any], path: Path) -> Any:
        try:
            return read(path)
        except Damaged as error:
            passed_over.append(f"Passed over {path} on {group.me.host}: {error.reason}")
            return None

    def load(path: Path) -> tuple[Tensors, dict[str, str]]:
        return attempt(read_tensors, path) or ({}, {})

    def survey() -> list[list[Any]]:
        paths = [path for _, is_common, path in _listing(folder) if is_common and folder.is_keeper]
        return [offer for path in paths if (offer := attempt(_read_offer, path))]

    def own_part(step: int, save: str, ranks: int) -> Tensors | None:
        if ranks != group.size or ranks == 1 or not step:
            return None
        path = _own_path(folder, step, group.rank)
        part, metadata = load(path) if path.exists() else ({}, {})
        return part if all(group.gather(metadata.get("save") == save)) else None

    def fetch(step: int, holder: int) -> tuple[dict[str, Any], Tensors] | None:
        common, metadata = load(_common_path(folder, step)) if group.rank == holder else ({}, {})
        progress = group.gather(metadata.get("progress"))[holder]
        return (json.loads(progress), group.broadcast_named(common, holder)) if progress else None

    offers: list[list[Any]] = [
        [*offer, rank] for rank, found in enumerate(group.on_each(survey)) for offer in found
    ]
    if len({run for _, _, run, _, _ in offers}) > 1:
        # One damaged header can look like this, so believe only files that pass their checksum.
        offers = [offer for offer in offers if fetch(offer[0], offer[-1])]
    if len({run for _, _, run, _, _ in offers}) > 1:
        hosts = sorted({group.members[offer[-1]].host for offer in offers})
        raise InputError(
            f"{folder.path} holds checkpoints of different runs on {', '.join(hosts)}. Choose another --out."
        )
    offers.sort(key=lambda offer: (-offer[0], offer[-1]))
    checkpoint = None
    while offers and not checkpoint:
        step, save, _, ranks, holder = offers.pop(0)
        own = own_part(step, save, ranks)
        # A kill between a checkpoint's files leaves the one before as the newest that resumes exactly.
        earlier = next((offer for offer in offers if offer[0] < step), None)
        if (
            own is None
            and ranks == group.size > 1
            and earlier
            and own_part(earlier[0], earlier[1], earlier[3])
        ):
            passed_over += [f"Passed over the checkpoint of step {step}: a rank's part is missing"] * (
                group.rank == 0
            )
        elif found := fetch(step, holder):
            checkpoint = Checkpoint(*found, own)
    for line in dict.fromkeys(sum(group.gather(passed_over), [])):  # noqa: RUF017
        say(line)
    return checkpoint
