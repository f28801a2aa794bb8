"""The memory that this server shares with clients on its host.

A region is a memfd, so it has no name in any folder and ends with the last process that maps it.
It is sealed against resizing, so nothing that a client does can make an access to it fault. A
client can change its bytes at any moment, so nothing that is kept may be computed from them.
"""

import mmap
import os
import secrets
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ddpm_prep._core import rules
from ddpm_prep._wire.channel import REGION_IDLE_S, REGION_PREFIX
from ddpm_prep._wire.framing import Payloads
from ddpm_prep.errors import InvalidInput, Unavailable
from ddpm_prep.v1 import prep_pb2
from ddpm_prep_server.telemetry import metrics

_MAX_REGIONS = 256  # Each holds a descriptor, and two until its first use.
_MAX_SPANS = 16


@dataclass
class _Region:
    memory: mmap.mmap
    descriptor: int | None
    used_at: float
    users: int = 0

    def close_descriptor(self) -> None:
        """No client can open it from now on."""
        if self.descriptor is not None:
            os.close(self.descriptor)
        self.descriptor = None


class Regions:
    def __init__(self, budget: int) -> None:
        self._budget = budget if sys.platform == "linux" else 0
        self._regions: dict[str, _Region] = {}
        self._lock = threading.Lock()
        made = _make(mmap.PAGESIZE) if self._budget else None
        self.probe = made[0] if made else None  # Its descriptor stays open, and nothing reads it.

    def create(self, size: int) -> prep_pb2.Region | None:
        size = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        with self._lock:
            has_room = len(self._regions) < _MAX_REGIONS and self._held() + size <= self._budget
            if not (size and has_room and (made := _make(size))):
                return None
            message, self._regions[message.name] = made
            metrics.SHARED_BYTES_HELD.set(self._held())
        return message

    @contextmanager
    def using(self, name: str) -> Iterator[memoryview]:
        with self._lock:
            region = self._regions.get(name)
            if region is None:
                raise Unavailable("the region has expired, or is another replica's; ask for one")
            region.close_descriptor()
            region.users += 1
        try:
            yield memoryview(region.memory)
        finally:
            with self._lock:
                region.users, region.used_at = region.users - 1, time.monotonic()

    def expire(self) -> None:
        """Let go of idle regions. Whatever a client still maps is then that client's memory."""
        with self._lock:
            for name, region in list(self._regions.items()):
                if not region.users and time.monotonic() - region.used_at > REGION_IDLE_S:
                    self._regions.pop(name).close_descriptor()
            metrics.SHARED_BYTES_HELD.set(self._held())

    def _held(self) -> int:
        return sum(len(region.memory) for region in self._regions.values())


def read_spans(spans: Iterable[prep_pb2.Span], memory: memoryview) -> Payloads:
    """Each tensor's bytes. Spans that overlap spoil only their own call's result."""
    found: Payloads = {}
    for span in spans:
        name, start, stop = span.tensor, span.offset, span.offset + span.length
        if len(found) == _MAX_SPANS:
            raise InvalidInput(f"spans has more than {_MAX_SPANS} entries; name each tensor once")
        if name in found:
            raise InvalidInput(
                f"spans has {rules.brief(name)} once too often; name each tensor once"
            )
        if stop > len(memory):
            raise InvalidInput(
                f"the span of {rules.brief(name)} ends at byte {stop} of only {len(memory)}"
            )
        found[name] = memory[start:stop]
    metrics.SHARED_BYTES.inc(sum(map(len, found.values())))
    return found


def _make(size: int) -> tuple[prep_pb2.Region, _Region] | None:
    """None if the system has no memfds, or no more descriptors."""
    import fcntl

    name, descriptor = secrets.token_hex(16), None
    try:
        descriptor = os.memfd_create(REGION_PREFIX + name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(descriptor, size)
        seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
        memory = mmap.mmap(descriptor, size)
    except (AttributeError, OSError):
        if descriptor is not None:
            os.close(descriptor)
        return None
    message = prep_pb2.Region(name=name, pid=os.getpid(), fd=descriptor, size=size)
    return message, _Region(memory, descriptor, time.monotonic())
