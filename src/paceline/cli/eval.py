"""`paceline eval`."""

from paceline.cli import worker
from paceline.config.eval import from_command_line
from paceline.data.paths import expand
from paceline.kv.placement import Placement
from paceline.models import hub
from paceline.train.stopping import Stopping


def run(argv: list[str]) -> int:
    config = from_command_line(argv)
    if not worker.is_device_process():
        if config.data_val:
            expand(config.data_val)
        hub.fetch(config.model)

    def work(place: Placement, _: Stopping) -> None:
        from paceline.use.evaluate import evaluate

        evaluate(config, place)

    return worker.run_worker(["eval", *argv], config.processes, work)
