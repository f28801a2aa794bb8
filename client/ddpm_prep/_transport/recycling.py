"""Reuses the memory of batches that the trainer has dropped.

Fresh memory takes a page fault for every 4 KiB, which costs more than the noising. In shared
memory a call is about ten times slower without reuse.
"""

import math
import os
import threading
import time
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ddpm_prep._core.dtypes import DType
from ddpm_prep._core.formulas import HostArray
from ddpm_prep._wire.channel import REGION_IDLE_S

_MAX_BUFFERS = 32
# The allocator reuses smaller buffers by itself, and larger ones are too much to keep.
_WORTHWHILE_BYTES = range(1 << 17, 1 << 28)
_KEPT_S = REGION_IDLE_S - 1  # safely less than a server keeps a region

_forks = 0  # how often this process has forked


@dataclass(eq=False)
class Buffer:
    """Private memory, or the region `name` that this process shares with the server `server_id`."""

    memory: Any
    server_id: str = ""
    name: str = ""
    to_server: Any = None  # a second mapping of a region, through which inputs are written


@dataclass(eq=False)
class _Loan:
    buffer: Buffer
    array: "weakref.ref[HostArray]"  # dead once the last view of it, in any library, is gone
    forks: int
    expires_at: float


class Recycler:
    """It looks for dead arrays when it needs one, and uses no finalizer.

    A finalizer would run in the user's thread, and swallow a Ctrl-C that arrived meanwhile.
    """

    def __init__(self) -> None:
        self._loans: deque[_Loan] = deque(maxlen=_MAX_BUFFERS)
        self._sweeping = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: DType) -> HostArray:
        """Like np.empty."""
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes not in _WORTHWHILE_BYTES:
            return np.empty(shape, dtype)
        buffer = self.take(nbytes) or Buffer(np.empty(nbytes, np.uint8).data)
        return self.lend(buffer)[:nbytes].view(dtype).reshape(shape)

    def take(self, nbytes: int, server_id: str = "") -> Buffer | None:
        """A buffer that nobody uses, and that is large enough but not wastefully so."""
        now = time.monotonic()
        for loan in reversed(self._loans.copy()):
            buffer = loan.buffer
            # A child that was forked during the loan may still be reading a shared region.
            is_free = loan.array() is None and loan.forks == _forks and now < loan.expires_at
            fits = buffer.server_id == server_id and nbytes <= len(buffer.memory) <= 2 * nbytes
            if is_free and fits:
                with suppress(ValueError):  # Another thread took it first.
                    self._loans.remove(loan)
                    return buffer
        return None

    def lend(self, buffer: Buffer) -> HostArray:
        """The buffer's bytes, which can be taken again once they are dropped.

        Call this only when no server can still be writing to the buffer.
        """
        # Views of an array that is made from a buffer refer to that array, and so keep it alive.
        array = np.frombuffer(buffer.memory, np.uint8)
        self._loans.append(_Loan(buffer, weakref.ref(array), _forks, time.monotonic() + _KEPT_S))
        self._start_sweeper()
        return array

    def _start_sweeper(self) -> None:
        if self._sweeping.acquire(blocking=False):
            threading.Thread(target=self._sweep, name="ddpm-prep sweeper", daemon=True).start()

    def _sweep(self) -> None:
        """Forget loans as they expire, so that an idle client soon holds nothing."""
        while self._loans:
            time.sleep(_KEPT_S / 8)
            self._forget_expired()
        self._sweeping.release()
        if self._loans:  # One was added just then.
            self._start_sweeper()

    def _forget_expired(self) -> None:
        for loan in self._loans.copy():
            if time.monotonic() >= loan.expires_at:
                with suppress(ValueError):
                    self._loans.remove(loan)


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)
