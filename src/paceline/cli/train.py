"""`paceline train`: a worker, which is its own device process or starts several."""

import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NoReturn

from paceline.config.load import from_command_line
from paceline.config.train import ONE_HOST_STORES, TrainConfig
from paceline.data.paths import require_data
from paceline.errors import InputError, PacelineError
from paceline.kv.placement import Placement, read_placement


def run(argv: list[str]) -> int:
    started = float(os.environ.get("PACELINE_STARTED", time.time()))
    config = from_command_line(argv)
    if "PACELINE_DEVICE" not in os.environ:
        _enter_job(config)
        if (count := _device_count(config, read_placement())) > 1:
            return _start_devices(argv, count, started)
    _be_device(config, started)


def _enter_job(config: TrainConfig) -> None:
    """Express this worker's place in torchrun's variables, however it was started."""
    from paceline.kv import meeting
    from paceline.launch.foreign import rank_environment

    require_data(config)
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
    if "kv_store" in config.given and config.kv_store in ONE_HOST_STORES:
        raise InputError(
            f"the store '{config.kv_store}' works within one worker, not -n {config.nodes}. Use dist_sync."
        )
    rank = str(config.node_rank)
    os.environ.update(
        RANK=rank, GROUP_RANK=rank, WORLD_SIZE=str(config.nodes), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1"
    )
    if config.node_rank == 0:
        place = read_placement()
        os.environ["MASTER_ADDR"] = meeting.address_seen_by_peers(place.master, place.port)


def _device_count(config: TrainConfig, place: Placement) -> int:
    """How many device processes this process has to be or to start."""
    asked = len(config.gpus) if config.gpus else config.devices
    if place.local_tasks > 1:
        if asked not in (None, place.local_tasks):
            raise InputError(
                f"{place.local_tasks} processes were started on this host, but -g or --gpus asks for {asked}. "
                "Make them agree, or drop the flag."
            )
        return 1
    if asked or config.gpus == ():
        return asked or 1
    from paceline.train.hardware import visible_gpus

    return visible_gpus()


def _start_devices(argv: list[str], count: int, started: float) -> int:
    from paceline.addresses import LOOPBACK, free_port
    from paceline.launch.supervise import run_together

    with tempfile.TemporaryDirectory(prefix="paceline-") as scratch:
        failure = Path(scratch, "failure")
        shared = os.environ | {
            "PACELINE_DEVICES": str(count),
            "PACELINE_STARTED": str(started),
            "PACELINE_FAILURE_FILE": str(failure),
        }
        if read_placement().tasks == 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
            shared |= {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port())}
        # -P: a file in the user's folder must not stand in for a library of the same name.
        status = run_together(
            [sys.executable, "-P", "-m", "paceline", "train", *argv],
            [shared | {"PACELINE_DEVICE": str(index)} for index in range(count)],
        )
        return int(failure.read_text() or status) if failure.exists() else status


def _is_first_failure(status: int) -> bool:
    """Among a worker's processes only the first to fail speaks: the others fail because of it, or alike."""
    try:
        if path := os.environ.get("PACELINE_FAILURE_FILE"):
            with open(path, "x") as file:
                file.write(str(status))
    except OSError:
        return False
    return True


def _be_device(config: TrainConfig, started: float) -> NoReturn:
    stop_signal = signal.SIGINT

    def interrupt(number: int, _: object) -> None:
        nonlocal stop_signal
        stop_signal = signal.Signals(number)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    place, status, message = read_placement(), 0, ""
    try:
        from paceline.train.run import Run

        Run(config, place, started).execute(
            lambda: os.path.exists(os.environ.get("PACELINE_FAILURE_FILE", ""))
        )
    except KeyboardInterrupt:
        status, message = 128 + stop_signal, f"paceline: stopped by {stop_signal.name}\n"
    except PacelineError as error:
        status, message = error.exit_status, f"paceline: error: {error}\n"
    except Exception:
        status = 1
        message = f"paceline: device {place.local_rank} on {place.host} failed:\n{traceback.format_exc()}"
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if status and _is_first_failure(status):
        sys.stderr.write(message)
    sys.stdout.flush()
    sys.stderr.flush()
    # All files are closed. A normal exit takes half a second, and hangs if a thread still waits for a peer.
    os._exit(status)
