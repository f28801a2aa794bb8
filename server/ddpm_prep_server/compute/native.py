"""Compiles kernels with Numba, and spreads a large one over the cores.

A kernel takes a flat element range [start, stop) as its first two arguments and releases the GIL.
There is no fastmath and no fused multiply-add, so it gives the bits that NumPy gives. The threads
are our own because Numba's `parallel=True` can abort when two threads use it at once.
"""

import inspect
import os
import sys
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import loky
import numba

F = TypeVar("F", bound=Callable[..., Any])
Kernel = Callable[..., Any]

CORES: int = loky.cpu_count()  # within the affinity mask and a container's CPU quota

# Less than this is not worth a hand-over. Small pieces fill the cores by arriving together.
_MIN_ELEMENTS_PER_THREAD = 1 << 19

_pool = ThreadPoolExecutor(CORES, "kernel")


def limit_library_threads() -> None:
    """Hold torch, which knows nothing of quotas, to our cores. Call this before it is imported."""
    # With the whole machine its own choice is better, since it leaves out hyperthreads.
    if os.cpu_count() != CORES:
        os.environ.setdefault("OMP_NUM_THREADS", str(CORES))


def inlined(function: F) -> F:
    """Make a plain function callable from kernels. It stays callable from Python."""
    numba.extending.register_jitable(error_model="numpy", forceinline=True)(function)
    return function


def compiled(function: Kernel, *signatures: tuple[Any, ...]) -> Kernel:
    """Compile now, for exactly these argument types, so that no request waits for the compiler."""
    options = {"nogil": True, "error_model": "numpy"}
    function.__qualname__ += f"_{_source_checksum(compiled)}"  # This file holds the options.
    kernel: Kernel
    try:
        kernel = numba.njit(list(signatures), cache=True, **options)(function)
    except (RuntimeError, OSError):  # a read-only or full file system leaves no room for a cache
        kernel = numba.njit(list(signatures), **options)(function)
    return kernel


def named_after(kernel: Kernel, *inner: Callable[..., Any]) -> Kernel:
    """Numba's cache watches only the kernel's file. This adds the files that define `inner`."""
    kernel.__qualname__ = f"{inner[0].__name__}_{_source_checksum(*inner)}"
    return kernel


def _source_checksum(*functions: Callable[..., Any]) -> str:
    """Covers whole modules, because Numba freezes the constants that a function reads."""
    sources = (inspect.getsource(sys.modules[function.__module__]) for function in functions)
    return f"{zlib.crc32(''.join(sources).encode()):x}"


def reads(element: Any) -> Any:
    """The type of a flat input, which may be a view at any offset of a received message."""
    return numba.types.Array(element, 1, "C", readonly=True, aligned=False)


def writes(element: Any) -> Any:
    """The type of a flat output, which may be at any offset of a reply."""
    return numba.types.Array(element, 1, "C", aligned=False)


def run(kernel: Kernel, size: int, *arguments: Any) -> list[Any]:
    """Run `kernel` over `size` elements. Returns the result of each part, in order."""
    if size < 2 * _MIN_ELEMENTS_PER_THREAD:
        return [kernel(0, size, *arguments)]
    parts = min(CORES, size // _MIN_ELEMENTS_PER_THREAD)
    edges = [size * part // parts for part in range(parts + 1)]
    others = [_pool.submit(kernel, edges[n], edges[n + 1], *arguments) for n in range(1, parts)]
    return [kernel(0, edges[1], *arguments), *(other.result() for other in others)]
