"""The store that a command's flags ask for."""

import contextlib
from collections.abc import Iterator
from typing import Any

from paceline import kv
from paceline.config.train import ProcessOptions, TrainConfig
from paceline.errors import InputError
from paceline.kv.store import KVStore


def open_store(config: ProcessOptions, may_be_alone: bool = False) -> KVStore:
    """Collective. A run that has lost all its other processes `may_be_alone` and keep its flags."""
    store = kv.create(config.kv_store, config.num_servers)
    if config.gc_type != "none" and store.num_workers == 1 and not store.servers and not may_be_alone:
        raise InputError("--gc-type would have no effect: a single process exchanges nothing. Leave it out.")
    if getattr(config, "profile_server_suffix", "") and not store.servers:
        raise InputError(
            "--profile-server-suffix has no server process to profile: this job folds its servers into the "
            "workers. Use --profile-worker-suffix."
        )
    extra: dict[str, dict[str, Any]] = {
        "2bit": {"threshold": config.gc_threshold},
        "powersgd": {"rank": config.gc_rank},
        "auto": {"rank": config.gc_rank},
    }
    store.set_gradient_compression({"type": config.gc_type, **extra.get(config.gc_type, {})})
    return store


@contextlib.contextmanager
def profiling_servers(config: TrainConfig, store: KVStore) -> Iterator[None]:
    def tell_servers(path: str) -> None:
        if config.profile_server_suffix and store.servers and store.rank == 0:
            indexes = range(len(store.servers.endpoints))
            store.servers.ask([(i, ({"op": "profile", "path": path, "index": i}, [])) for i in indexes])

    tell_servers(config.profile_server_suffix)
    yield
    tell_servers("")
