"""torchrun's variables for a process that srun or mpirun started directly."""

import contextlib
import os
import re
import socket
from collections.abc import Mapping

from paceline.addresses import LOOPBACK, address_towards, is_loopback, is_public
from paceline.errors import InputError, PacelineError
from paceline.launch import network
from paceline.launch.mpi_board import Board, HydraBoard, OpenMpiBoard
from paceline.launch.nodelist import expand_counts, expand_hosts
from paceline.launch.tether import ask

RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
MPICH = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
# Below the ports that Linux hands out by itself.
SLURM_PORTS = range(20000, 32000)
PORTS_PER_SLURM_JOB = 7
MAX_ADDRESSES = 32


def rank_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables to add when this process is one of several tasks of srun or mpirun, else {}.

    Under mpirun all ranks must call it, once, as they meet here to agree on an address.
    """
    if "RANK" in environ and "WORLD_SIZE" in environ:
        return {}
    # Inside Slurm, mpirun's ranks also inherit the variables of the step that runs its daemons.
    names = next((names for names in (OPEN_MPI, MPICH) if all(name in environ for name in names)), None)
    found = (
        dict(zip(RANK_VARIABLES, map(environ.__getitem__, names), strict=True))
        if names
        else slurm_ranks(environ)
    )
    if int(found.get("WORLD_SIZE", 1)) == 1:
        return {}
    address, port = environ.get("MASTER_ADDR"), environ.get("MASTER_PORT")
    if not names:
        # Consecutive jobs and steps, which are the ones that may share a node, get different ports.
        number = int(environ["SLURM_JOB_ID"]) * PORTS_PER_SLURM_JOB + int(environ["SLURM_STEP_ID"])
        address, port = address or slurm_master(environ), port or str(SLURM_PORTS[number % len(SLURM_PORTS)])
    elif not (address and port):
        with contextlib.closing(OpenMpiBoard() if names is OPEN_MPI else HydraBoard(environ)) as board:
            met_address, met_port = meet(board, found, environ)
        address, port = address or met_address, port or met_port
        if not address:
            raise PacelineError("rank 0 has no private address that all ranks can reach: set MASTER_ADDR")
    return found | {"MASTER_ADDR": address, "MASTER_PORT": port}


def has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def slurm_ranks(environ: Mapping[str, str]) -> dict[str, str]:
    # The tasks of an srun that was typed into `srun --pty bash` inherit its variable, but not its terminal.
    if "SLURM_STEP_NUM_TASKS" not in environ or ("SLURM_PTY_PORT" in environ and has_terminal()):
        return {}
    node = environ["SLURM_NODEID"]
    return {
        "RANK": environ["SLURM_PROCID"],
        "WORLD_SIZE": environ["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": environ["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": str(expand_counts(environ["SLURM_STEP_TASKS_PER_NODE"])[int(node)]),
        "GROUP_RANK": node,
    }


def node_address(node: str) -> str | None:
    """By the node's name, or else by the address that Slurm itself uses for it. Never loopback."""

    def resolve(name: str) -> str | None:
        with contextlib.suppress(OSError):
            return None if is_loopback(address := socket.gethostbyname(name)) else address
        return None

    if address := resolve(node):
        return address
    configured = re.search(r"NodeAddr=(\S+)", ask(["scontrol", "show", "node", node]).stdout)
    return resolve(configured[1]) if configured else None


def slurm_master(environ: Mapping[str, str]) -> str:
    first, *others = expand_hosts(environ["SLURM_STEP_NODELIST"])
    if not others:
        return LOOPBACK
    if address := node_address(first):
        return address
    # Debian gives a host's own name as 127.0.1.1, but only to the host itself.
    if environ["SLURM_NODEID"] == "0" and (peer := node_address(others[0])):
        return address_towards(peer)
    raise InputError(
        f"can't find the address of {first}: set MASTER_ADDR, or start the job with paceline launch"
    )


def meet(board: Board, ranks: Mapping[str, str], environ: Mapping[str, str]) -> tuple[str, str]:
    """An address of rank 0 that every rank has reached (empty if there is none), and a free port."""
    rank, size, offer = int(ranks["RANK"]), int(ranks["WORLD_SIZE"]), None
    with contextlib.ExitStack() as stack:
        if rank == 0:
            addresses = [LOOPBACK] if ranks["LOCAL_WORLD_SIZE"] == ranks["WORLD_SIZE"] else offered(environ)
            beacon = network.Beacon(addresses, None)
            stack.callback(beacon.listening.close)
            offer = ",".join([str(beacon.listening.port), beacon.token, *addresses])
        board.round("offer", offer)
        port, token, *addresses = board.read("offer").split(",")
        sources = network.probe([(address, int(port), token) for address in addresses], patient=True)
        board.round(f"reach{rank}", "".join("y" if source else "n" for source in sources) + ".")
        choice = None
        if rank == 0:
            reach = [board.read(f"reach{peer}") for peer in range(size)]
            common = (address for i, address in enumerate(addresses) if all(row[i] == "y" for row in reach))
            choice = next(common, "") + ","
    board.round("choice", choice)
    return board.read("choice").rstrip(","), port


def offered(environ: Mapping[str, str]) -> list[str]:
    chosen = environ.get("PACELINE_ADDRESS") or environ.get("GLOO_SOCKET_IFNAME")
    found = network.outward_addresses("rank 0's host", network.ranked_addresses(), chosen)
    allowed = environ.get("PACELINE_ALLOW_PUBLIC_ADDRESS") == "1"
    return [address for address in found if allowed or not is_public(address)][:MAX_ADDRESSES]
