"""The allocator settings that make large tensors cheap."""

import contextlib
import ctypes
import functools
import mmap
import platform
from pathlib import Path

import psutil

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
MOST_RESERVED = 16 * 2**30


@functools.cache
def keep_freed_memory() -> None:
    """By default glibc unmaps each large tensor, and every step pays to fault its activations in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
        with contextlib.suppress(OSError):
            _ask_for_huge_pages(libc)


def _ask_for_huge_pages(libc: ctypes.CDLL) -> None:
    """Debian's and Ubuntu's kernels give them only on request. So stretch the heap, untouched, and ask for that."""
    import resource

    on_request = "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    # Addresses cost nothing, unless a batch system or the kernel counts them.
    limits = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    are_counted = (
        limits != {resource.RLIM_INFINITY} or Path("/proc/sys/vm/overcommit_memory").read_text() == "2\n"
    )
    if on_request and not are_counted:
        size = min(MOST_RESERVED, psutil.virtual_memory().total // 2)
        if start := ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", libc))(size):
            libc.madvise(
                ctypes.c_void_p(start - start % mmap.PAGESIZE), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE
            )
            libc.free(ctypes.c_void_p(start))
