"""torchrun's variables for a process that srun or mpirun started directly."""

import zlib
from collections.abc import Mapping

from paceline.launch.nodelist import expand_counts, expand_hosts

# Rank, size, local rank and local size.
MPI_VARIABLES = (
    (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def rank_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables to add when this process is one of several tasks of srun or mpirun, else {}."""
    if "RANK" in environ and "WORLD_SIZE" in environ:
        return {}
    master, job = "127.0.0.1", environ.get("PMIX_NAMESPACE", "")
    for names in MPI_VARIABLES:
        if all(name in environ for name in names):
            found = {ours: environ[theirs] for ours, theirs in zip(RANK_VARIABLES, names, strict=True)}
            break
    else:
        if "SLURM_STEP_NUM_TASKS" not in environ or "SLURM_PTY_PORT" in environ:
            return {}
        node = environ["SLURM_NODEID"]
        found = {
            "RANK": environ["SLURM_PROCID"],
            "WORLD_SIZE": environ["SLURM_STEP_NUM_TASKS"],
            "LOCAL_RANK": environ["SLURM_LOCALID"],
            "LOCAL_WORLD_SIZE": str(expand_counts(environ["SLURM_STEP_TASKS_PER_NODE"])[int(node)]),
            "GROUP_RANK": node,
        }
        hosts = expand_hosts(environ["SLURM_STEP_NODELIST"])
        master = hosts[0] if len(hosts) > 1 else master
        job = f"{environ['SLURM_JOB_ID']}.{environ['SLURM_STEP_ID']}"
    if found["WORLD_SIZE"] == "1":
        return {}
    found["MASTER_ADDR"] = environ.get("MASTER_ADDR", master)
    found["MASTER_PORT"] = environ.get("MASTER_PORT", str(20000 + zlib.crc32(job.encode()) % 12000))
    return found
