"""Bringing a finished run's files to the launching machine, where that shares no disk with the workers."""

import base64
import contextlib
import json
import re
from pathlib import Path

from paceline.errors import PacelineError
from paceline.files import atomic
from paceline.launch.fleet import Agent, Fleet
from paceline.launch.link import Message
from paceline.launch.output import notice

# A host can make the launcher write only these, and only below the run folder.
RESULT = re.compile(
    r"config\.toml|confusions\.json|metrics\.jsonl|model\.safetensors|report\.html|summary\.json"
    r"|(tensorboard|logs)/[\w.-]+"
)


def _read(fleet: Fleet, agent: Agent, path: str, offset: int = 0) -> Message:
    reply = fleet.ask({agent: {"type": "fetch", "path": path, "offset": offset}})[agent]
    if "error" in reply:
        raise PacelineError(f"{agent.label}: {reply['error']}")
    return reply


def _is_free_for(folder: Path, summary: bytes) -> bool:
    with contextlib.suppress(OSError, ValueError, KeyError):
        return json.loads((folder / "summary.json").read_bytes())["run"] == json.loads(summary)["run"]
    return not any(folder.glob("*"))


def bring_home(fleet: Fleet, agent: Agent, progress: Message) -> None:
    """`progress` is the last such note of a process that keeps a run folder."""
    job, remote, out = fleet.job, progress["folder"], progress["out"]
    summary = base64.b64decode(_read(fleet, agent, f"{remote}/summary.json")["data"])
    for here in (Path(remote), Path(out)):
        with contextlib.suppress(OSError):
            if (here / "summary.json").read_bytes() == summary and (
                here == Path(out) or not job.options.sync_dst_dir
            ):
                return
    is_users_choice = any(out in word for word in job.commands["worker"]) or re.fullmatch(r"runs/[\w-]+", out)
    home = Path(out) if is_users_choice and _is_free_for(Path(out), summary) else job.log_path() / "results"
    names = [name for name in _read(fleet, agent, remote)["names"] if RESULT.fullmatch(name)]
    # The summary says that the run is whole, so it comes last.
    for name in sorted(names, key=lambda name: name == "summary.json"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        with atomic(home / name) as partial, open(partial, "wb") as file:
            while chunk := base64.b64decode(_read(fleet, agent, f"{remote}/{name}", file.tell())["data"]):
                file.write(chunk)
    for stale in {*home.glob("tensorboard/*")} - {home / name for name in names}:
        stale.unlink()
    notice(f"copied the results from {agent.label} to {home}")
