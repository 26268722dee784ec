"""`paceline train`."""

import os
from pathlib import Path

from paceline.cli import worker
from paceline.config.load import from_command_line
from paceline.data.paths import require_data
from paceline.kv.placement import Placement
from paceline.models import hub
from paceline.train.stopping import Stopping


def run(argv: list[str]) -> int:
    started = worker.started_at()
    config = from_command_line(argv)
    if not worker.is_device_process():
        require_data(config)
        is_first = not config.node_rank and os.environ.get("RANK", "0") == "0"
        # A run that goes on has its weights in its checkpoint.
        if config.pretrained and is_first and not (config.out and Path(config.out, "checkpoints").exists()):
            hub.fetch(config.pretrained)

    def work(place: Placement, stopping: Stopping) -> None:
        from paceline.train.run import Run

        Run(config, place, started, stopping).execute(argv, worker.sibling_has_failed)

    return worker.run_worker(["train", *argv], config, work)
