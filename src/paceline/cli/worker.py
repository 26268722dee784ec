"""A worker of `train` or `bandwidth`: it is its own device process, or starts several and owns them."""

import contextlib
import errno
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from paceline.config.train import ProcessOptions
from paceline.errors import InputError, LostContact, PacelineError, Paused
from paceline.kv.placement import Placement, read_placement
from paceline.train.stopping import Stopping

FULL = (errno.ENOSPC, errno.EDQUOT)


def started_at() -> float:
    return float(os.environ.setdefault("PACELINE_STARTED", str(time.time())))


def is_device_process() -> bool:
    return "PACELINE_DEVICE" in os.environ


def run_worker(
    argv: list[str], config: ProcessOptions, work: Callable[[Placement, Stopping], None], when_alone: int = 1
) -> int:
    """`argv` is the command line after `paceline`. Returns only if device processes were started."""
    if not is_device_process():
        _enter_job(config)
        place = read_placement()
        count = _device_count(config, place)
        if not count and place.tasks == 1:
            count = when_alone
        if count > 1:
            return _start_devices(argv, count)
    _be_device(work)


def _enter_job(config: ProcessOptions) -> None:
    """Express this worker's place in torchrun's variables, however it was started."""
    from paceline.kv import meeting
    from paceline.launch.foreign import rank_environment

    if config.address:
        os.environ["PACELINE_ADDRESS"] = config.address
    if config.allow_public_address:
        os.environ["PACELINE_ALLOW_PUBLIC_ADDRESS"] = "1"
    meeting.chosen_address()
    if config.nodes == 1:
        os.environ.update(rank_environment(os.environ))
        return

    if "TORCHELASTIC_RUN_ID" in os.environ or "PACELINE_WORKER" in os.environ:
        raise InputError(
            "-n and -nr are for nodes started by hand. The launcher has numbered them; drop both."
        )
    rank = str(config.node_rank)
    os.environ.update(
        RANK=rank, GROUP_RANK=rank, WORLD_SIZE=str(config.nodes), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1"
    )
    if config.node_rank == 0:
        place = read_placement()
        os.environ["MASTER_ADDR"] = meeting.address_seen_by_peers(place.master, place.port)


def _device_count(config: ProcessOptions, place: Placement) -> int:
    """How many device processes this process has to be or to start; 0 for as many as suit the CPU."""
    asked = len(config.gpus) if config.gpus else config.devices
    if place.local_tasks > 1:
        if asked not in (None, place.local_tasks):
            raise InputError(
                f"{place.local_tasks} processes were started on this host, but -g or --gpus asks for {asked}. "
                "Make them agree, or drop the flag."
            )
        return 1
    if asked or config.gpus == ():
        return asked or 0
    from paceline.train.hardware import visible_gpus

    return visible_gpus()


def _start_devices(argv: list[str], count: int) -> int:
    from paceline.addresses import LOOPBACK, free_port
    from paceline.launch.supervise import run_together

    failure = Path(tempfile.gettempdir(), f"paceline-{os.urandom(8).hex()}.failure")
    shared = os.environ | {"PACELINE_DEVICES": str(count), "PACELINE_FAILURE_FILE": str(failure)}
    if "RANK" not in os.environ:
        shared |= {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port())}
    try:
        # -P: a file in the user's folder must not stand in for a library of the same name.
        command = [sys.executable, "-P", "-m", "paceline", *argv]
        status = run_together(
            command, [shared | {"PACELINE_DEVICE": str(n)} for n in range(count)], saves=True
        )
        return int(failure.read_text() or status) if failure.exists() and status < 128 else status
    finally:
        failure.unlink(missing_ok=True)


def _is_first_failure(status: int) -> bool:
    """Among a worker's processes only the first to fail speaks: the others fail because of it, or alike."""
    try:
        if path := os.environ.get("PACELINE_FAILURE_FILE"):
            with open(path, "x") as file:
                file.write(str(status))
    except OSError:
        return False
    return True


def _be_device(work: Callable[[Placement, Stopping], None]) -> NoReturn:
    stopping = Stopping()
    stopping.listen()
    # c10d warns whenever it can't find a name for an address, which does no harm.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    place, status, message = read_placement(), 0, ""
    try:
        work(place, stopping)
    except Paused:
        status = Paused.exit_status
    except KeyboardInterrupt:
        cause = stopping.signal or signal.SIGINT
        status, message = 128 + cause, f"paceline: stopped by {cause.name}\n"
    except PacelineError as error:
        status, message = error.exit_status, f"paceline: error: {error}\n"
    except Exception as error:
        # A failing disk or GPU may be gone after a restart. Any other error would only repeat.
        is_hardware = isinstance(error, OSError) or type(error).__name__ == "AcceleratorError"
        status = LostContact.exit_status if is_hardware else 1
        cause_text = f" {error}\n" if getattr(error, "errno", None) in FULL else f"\n{traceback.format_exc()}"
        message = f"paceline: device {place.local_rank} on {place.host} failed:{cause_text}"
    stopping.saves = True
    if message and _is_first_failure(status):
        sys.stderr.write(message)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    # All files are closed. A normal exit takes half a second, and hangs if a thread still waits for a peer.
    os._exit(status)


def sibling_has_failed() -> bool:
    return os.path.exists(os.environ.get("PACELINE_FAILURE_FILE", ""))
