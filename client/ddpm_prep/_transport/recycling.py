"""Reuses the memory of batches that the trainer has dropped.

Faulting fresh pages in can cost more than the work that is done in them.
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

_SPARE_BLOCKS = 16
LEAST_BYTES = 1 << 17  # The allocator reuses smaller blocks by itself.
_WORTHWHILE_BYTES = range(LEAST_BYTES, 1 << 28)
_KEPT_S = REGION_IDLE_S - 1  # safely less than a server keeps a region

_forks = 0


@dataclass(eq=False)
class Block:
    """Memory of this process's own, or the region `name` that it shares with the server `owner`."""

    memory: Any
    owner: str = ""
    name: str = ""
    to_server: Any = None  # the mapping of a region through which inputs are written
    reusable_until: float = 0.0


class Recycler:
    def __init__(self) -> None:
        self._spare: deque[Block] = deque(maxlen=_SPARE_BLOCKS)
        self._used_until = 0.0
        self._sweeping = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: DType) -> HostArray:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes not in _WORTHWHILE_BYTES:
            return np.empty(shape, dtype)
        block = self.take(nbytes) or Block(np.empty(nbytes, np.uint8).data)
        self.allow_reuse(block)
        return self.lend(block)[:nbytes].view(dtype).reshape(shape)

    def take(self, nbytes: int, owner: str = "") -> Block | None:
        """A spare block that is large enough, and not wastefully so."""
        now = time.monotonic()
        for block in reversed(self._spare.copy()):
            fits = block.owner == owner and nbytes <= len(block.memory) <= 2 * nbytes
            if fits and now < block.reusable_until:
                with suppress(ValueError):  # Another thread was quicker.
                    self._spare.remove(block)
                    block.reusable_until = 0.0
                    return block
        return None

    def lend(self, block: Block) -> HostArray:
        """The block's bytes. It comes back when the last view of them, in any library, is gone."""
        # Were it made from an array and not from a buffer, NumPy would let views refer past it.
        lease = np.frombuffer(block.memory, np.uint8)
        finalizer: Any = weakref.finalize(
            lease, _give_back, weakref.ref(self._spare), block, _forks
        )
        finalizer.atexit = False  # An exit handler may still read the batch.
        return lease

    def allow_reuse(self, block: Block) -> None:
        """Say that no server can still be writing to it."""
        block.reusable_until = self._used_until = time.monotonic() + _KEPT_S
        self._start_sweeper()

    def _start_sweeper(self) -> None:
        if self._sweeping.acquire(blocking=False):
            threading.Thread(target=self._sweep, name="ddpm-prep sweeper", daemon=True).start()

    def _sweep(self) -> None:
        """An idle client soon holds nothing."""
        while (seconds := self._used_until - time.monotonic()) > 0:
            time.sleep(seconds)
        self._spare.clear()
        self._sweeping.release()
        if time.monotonic() < self._used_until:  # A call came just then.
            self._start_sweeper()


def _give_back(spare_ref: "weakref.ref[deque[Block]]", block: Block, forks: int) -> None:
    # A process that was forked meanwhile may still be reading the batch in a shared region.
    spare = spare_ref()
    if spare is not None and forks == _forks and time.monotonic() < block.reusable_until:
        spare.append(block)


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)
