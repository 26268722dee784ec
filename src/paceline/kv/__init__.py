"""The store, through which gradients and weights move between processes."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paceline.kv.store import KVStore


def create(name: str = "local", num_servers: int | None = None) -> "KVStore":
    """Join the job's store. Every process of the job must call this.

    `local`, `device` and `nccl` stay on one host; `dist`, `dist_sync` and `dist_device_sync` span hosts.
    `dist_async` also starts `num_servers` servers: by default the launcher's `-s`, or one per worker.
    """
    # Imported here so that a parent of device processes can use `kv.placement` without loading torch.
    from paceline.kv.store import create_store

    return create_store(name, num_servers)
