"""A notice board for the ranks of one mpirun, kept by mpirun itself, so that it needs no known address."""

import ctypes
import os
import time
from collections.abc import Mapping
from typing import Protocol

from paceline.errors import InputError, PacelineError

FIX = "Set MASTER_ADDR and MASTER_PORT for all ranks, or start the job with paceline launch --launcher mpi."
LOOKUP_TIMEOUT_S = 300
MAX_NOTE_BYTES = 1024


class Board(Protocol):
    def round(self, name: str, note: str | None) -> None:
        """All ranks call this together. Those with a note, of up to 1000 bytes and no spaces, post it."""

    def read(self, name: str) -> str: ...

    def close(self) -> None: ...


class HydraBoard:
    """MPICH and its relatives: version 1 of PMI, which is lines of key=value on an inherited socket."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        try:
            self._descriptor = int(environ["PMI_FD"])
            self._ask("cmd=init pmi_version=1 pmi_subversion=1")
            self._space = self._ask("cmd=get_my_kvsname")["kvsname"]
        except (KeyError, OSError):
            raise InputError(f"this process has no connection to mpirun. {FIX}") from None

    def _ask(self, request: str) -> dict[str, str]:
        os.write(self._descriptor, f"{request}\n".encode())
        reply = b""
        while not reply.endswith(b"\n"):
            if not (more := os.read(self._descriptor, 4096)):
                raise PacelineError("mpirun went away while the ranks were meeting")
            reply += more
        return dict(word.partition("=")[::2] for word in reply.decode().split())

    def round(self, name: str, note: str | None) -> None:
        if note is not None:
            self._ask(f"cmd=put kvsname={self._space} key=paceline-{name} value={note}")
        self._ask("cmd=barrier_in")

    def read(self, name: str) -> str:
        return self._ask(f"cmd=get kvsname={self._space} key=paceline-{name}")["value"]

    def close(self) -> None:
        self._ask("cmd=finalize")


class OpenMpiBoard:
    """Open MPI's name service. It goes through mpirun, unlike messages, which hang on spare bridges."""

    def __init__(self) -> None:
        try:
            self._mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise InputError(f"can't load Open MPI's library ({error}). {FIX}") from None
        self._no_info = ctypes.byref(ctypes.c_char.in_dll(self._mpi, "ompi_mpi_info_null"))
        started = ctypes.c_int()
        self._mpi.MPI_Initialized(ctypes.byref(started))
        self._ours = not started.value
        if self._ours:
            self._mpi.MPI_Init(None, None)
            # Looking up a name that isn't there yet must return, not abort. Which communicator's
            # handler decides that depends on the release.
            errors_return = ctypes.byref(ctypes.c_char.in_dll(self._mpi, "ompi_mpi_errors_return"))
            for name in ("ompi_mpi_comm_world", "ompi_mpi_comm_self"):
                self._mpi.MPI_Comm_set_errhandler(
                    ctypes.byref(ctypes.c_char.in_dll(self._mpi, name)), errors_return
                )

    def round(self, name: str, note: str | None) -> None:
        if note is not None and self._mpi.MPI_Publish_name(
            f"paceline-{name}".encode(), self._no_info, note.encode()
        ):
            raise PacelineError(f"Open MPI's name service doesn't work here. {FIX}")
        if not self._ours:
            # With the script's own error handler, a failed look-up would abort; its messages do work.
            self._mpi.MPI_Barrier(ctypes.byref(ctypes.c_char.in_dll(self._mpi, "ompi_mpi_comm_world")))

    def read(self, name: str) -> str:
        note, deadline = ctypes.create_string_buffer(MAX_NOTE_BYTES + 1), time.monotonic() + LOOKUP_TIMEOUT_S
        while self._mpi.MPI_Lookup_name(f"paceline-{name}".encode(), self._no_info, note):
            if time.monotonic() > deadline:
                raise PacelineError(f"the other ranks didn't answer within {LOOKUP_TIMEOUT_S} s. {FIX}")
            time.sleep(0.01)
        return note.value.decode()

    def close(self) -> None:
        if self._ours:
            self._mpi.MPI_Finalize()
