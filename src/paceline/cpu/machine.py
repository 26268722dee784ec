"""What this processor and this build of torch offer to our kernels."""

import ctypes
import functools
import sys

import torch


@functools.cache
def openmp() -> ctypes.CDLL:
    """torch's own OpenMP library. A second pool of threads would spin against its pool."""
    return ctypes.CDLL(torch._C.__file__)


@functools.cache
def lanes() -> int:
    """The floats in a vector register; 0 where the kernels have not been measured, and so aren't used."""
    if sys.platform != "linux" or not hasattr(openmp(), "GOMP_parallel"):
        return 0
    return {"AVX2": 8, "AVX512": 16}.get(torch.backends.cpu.get_cpu_capability(), 0)


@functools.cache
def has_slow_blas() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors, where oneDNN uses it."""
    if lanes() != 16:
        return False
    import llvmlite.binding as llvm

    return llvm.get_host_cpu_name().startswith("znver")


def is_plain(tensor: object, *dtypes: torch.dtype) -> bool:
    """Whether this is an ordinary tensor of one of these types, with its values in the host's memory."""
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype in dtypes
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )
