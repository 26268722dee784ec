"""A job's store: who takes part, and where their tensors are summed."""

from paceline.config.train import ONE_HOST_STORES, STORES
from paceline.errors import InputError, suggest
from paceline.kv.group import Group
from paceline.kv.rendezvous import join


class KVStore:
    def __init__(self, name: str, group: Group) -> None:
        if name in ONE_HOST_STORES and group.num_workers > 1:
            raise InputError(
                f"the store '{name}' works within one worker, and this job has {group.num_workers}. "
                "Use dist_sync."
            )
        self.type = name
        self.group = group
        self.rank = group.rank
        # Processes, so that no two get the same samples.
        self.num_workers = group.size


def create_store(name: str) -> KVStore:
    if name.lower() not in STORES:
        raise InputError(
            f"there is no store '{name}'; choose from {', '.join(STORES)}.{suggest(name, STORES)}"
        )
    return KVStore(name.lower(), join())
