"""Calls that stay open for many messages, which saves most of a small call's time.

A line lives for about a second. That is how replicas share the work, how a server drains, and why
an idle client holds nothing.
"""

import math
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ddpm_prep._wire import framing
from ddpm_prep.errors import Unavailable
from ddpm_prep.v1 import prep_pb2

_LIFE_S = 1.0

Open = Callable[[Iterator[bytes], float], Any]  # begins a KeepOpen call, with a timeout


class Line:
    """Carries one message at a time. Its call's deadline allows `timeout` for any of them."""

    def __init__(self, open_call: Open, timeout: float, life: float, idle: "deque[Line]") -> None:
        self.server_id = ""  # known once it has asked
        self._idle, self._ends_at = idle, time.monotonic() + life
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.call = open_call(self._messages(), timeout + life)

    def exchange(self, message: bytes) -> tuple[prep_pb2.KeepOpenResponse, framing.Payloads]:
        self._outbox.put(message)
        raw: bytes | None = next(self.call, None)
        if raw is None:
            raise Unavailable("the server ended the call")
        response, payloads = framing.decode(prep_pb2.KeepOpenResponse, raw)
        if response.last:
            self._ends_at = 0.0
        return response, payloads

    def ask_for_region(self, size: int) -> prep_pb2.Region:
        """The answer also tells which replica this is."""
        request = prep_pb2.KeepOpenRequest(share=prep_pb2.ShareRequest(size=size))
        response, _ = self.exchange(request.SerializeToString())
        self.server_id = response.server_id
        return response.region

    def put_back(self) -> None:
        if self.is_young():
            self._idle.append(self)
        else:
            self.close()

    def is_young(self) -> bool:
        return time.monotonic() < self._ends_at

    def close(self) -> None:
        self._outbox.put(None)

    def _messages(self) -> Iterator[bytes]:
        """Runs in gRPC's thread, which thereby also retires the line."""
        while True:
            try:
                message = self._outbox.get(timeout=max(self._ends_at - time.monotonic(), 0.1))
            except queue.Empty:
                with suppress(ValueError):  # It is in use.
                    self._idle.remove(self)
                    return
                continue
            if message is None:
                return
            yield message


class Lines:
    def __init__(self, timeout: float) -> None:
        self._idle: dict[float, deque[Line]] = {timeout: deque(), math.inf: deque()}

    def take(self, open_call: Open, timeout: float) -> Line:
        """Put it back or close it afterwards. A retry has an odd timeout, which suits no other."""
        if (idle := self._idle.get(timeout)) is None:
            return Line(open_call, timeout, 0.0, deque())
        try:
            while not (line := idle.pop()).is_young():
                line.close()
        except IndexError:
            return Line(open_call, timeout, min(_LIFE_S, timeout / 10), idle)
        return line
