"""`paceline bandwidth`."""

from paceline.cli import worker
from paceline.config.bandwidth import from_command_line
from paceline.kv.placement import Placement
from paceline.train.stopping import Stopping


def run(argv: list[str]) -> int:
    config = from_command_line(argv)

    def work(place: Placement, _: Stopping) -> None:
        from paceline.train.bandwidth import measure

        measure(config, place)

    # A process on its own has nothing to exchange with.
    return worker.run_worker(["bandwidth", *argv], config, work, when_alone=2)
