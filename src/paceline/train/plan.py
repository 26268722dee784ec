"""How many images each device takes, also when a run goes on with another number of devices."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from paceline.config.train import TrainConfig
from paceline.data.order import BatchPlan, share
from paceline.errors import InputError
from paceline.kv.group import Group
from paceline.train.identity import refuse_differences


def even_parts(count: int, weights: list[int]) -> list[slice]:
    return [share(count, weights, part) for part in range(len(weights))]


@dataclass(frozen=True)
class Plan:
    # What the flags allow each device to take in one pass.
    room: BatchPlan
    # Each device's part of the run's global batch. It differs from `room` only after a change of size.
    shares: BatchPlan
    # The batch flags of the run's workers, past and present.
    flags: list[str]

    def passes(self, span: slice) -> Iterator[slice]:
        """This rank's span of a batch, in as many passes as it needs. There is always at least one."""
        count = span.stop - span.start
        for part in even_parts(
            count, [1] * max(1, -(-count // self.room.device_batch_sizes[self.room.rank]))
        ):
            yield slice(span.start + part.start, span.start + part.stop)

    def to_json(self) -> dict[str, Any]:
        return {"device_batch_sizes": self.shares.device_batch_sizes, "batch_flags": self.flags}


def make_plan(config: TrainConfig, group: Group, folder: str, saved: dict[str, Any] | None) -> Plan:
    """Collective. `saved` is the progress of the checkpoint that is resumed."""
    siblings = group.ranks_of(group.me.worker)

    def own_size() -> int:
        if config.device_batch_size:
            return config.device_batch_size
        if config.batch_size < len(siblings):
            raise InputError(
                f"--batch-size {config.batch_size} is divided among {len(siblings)} devices, so some would get "
                "no images. Raise it, or use fewer devices."
            )
        part = share(config.batch_size, [1] * len(siblings), siblings.index(group.rank))
        return part.stop - part.start

    room = BatchPlan(tuple(group.on_each(own_size)), group.rank)
    own = f"--device-batch-size {config.device_batch_size}" if config.device_batch_size else None
    is_chosen = config.recipe == "fast" and not config.given & {"batch_size", "device_batch_size"}
    flags = sorted(
        set(group.gather("the recipe's batch" if is_chosen else own or f"--batch-size {config.batch_size}"))
    )
    if not saved:
        return Plan(room, room, flags)
    total, before = sum(saved["device_batch_sizes"]), saved["batch_flags"]
    if room.global_batch_size != total and not set(flags) <= set(before):
        refuse_differences(
            folder,
            [
                f"it had {' and '.join(before)} for a global batch of {total}, and this is {' and '.join(flags)}"
            ],
        )
    parts = even_parts(total, list(room.device_batch_sizes))
    return Plan(
        room, BatchPlan(tuple(p.stop - p.start for p in parts), group.rank), sorted({*flags, *before})
    )
