"""KeepOpen calls, which carry many messages. That saves a fifth of a small batch's time.

Each is closed after about a second. So replicas share the work, a server can drain, and an idle
client holds nothing on the server.
"""

import queue
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ddpm_prep._wire import framing
from ddpm_prep.errors import Unavailable
from ddpm_prep.v1 import prep_pb2

_LIFETIME_S = 1.0

StartCall = Callable[[Iterator[bytes]], Any]  # starts a KeepOpen call that sends these messages


class OpenCall:
    """Carries one message at a time. Between messages it waits in the pool `idle`."""

    def __init__(self, start: StartCall, idle: "deque[OpenCall]") -> None:
        self.server_id = ""  # of the replica at the other end, known after `ask_for_region`
        self._idle, self._expires_at = idle, time.monotonic() + _LIFETIME_S
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.grpc_call = start(self._messages())

    @classmethod
    def take(cls, start: StartCall, idle: "deque[OpenCall]") -> "OpenCall":
        """An idle call, or else a new one. Put it back or close it afterwards."""
        with suppress(IndexError):
            while (call := idle.pop()).has_expired():
                call.close()
            return call
        return cls(start, idle)

    def exchange(self, message: bytes) -> tuple[prep_pb2.KeepOpenResponse, framing.Payloads]:
        self._outbox.put(message)
        raw: bytes | None = next(self.grpc_call, None)
        if raw is None:
            raise Unavailable("the server ended the call")
        response, payloads = framing.decode(prep_pb2.KeepOpenResponse, raw)
        if response.last:
            self._expires_at = 0.0
        return response, payloads

    def ask_for_region(self, size: int) -> prep_pb2.Region:
        """Ask for shared memory. With a size of 0, this only learns `server_id`."""
        request = prep_pb2.KeepOpenRequest(share=prep_pb2.ShareRequest(size=size))
        response, _ = self.exchange(request.SerializeToString())
        self.server_id = response.server_id
        return response.region

    def put_back(self) -> None:
        if self.has_expired():
            self.close()
        else:
            self._idle.append(self)

    def has_expired(self) -> bool:
        return time.monotonic() >= self._expires_at

    def close(self) -> None:
        self._outbox.put(None)

    def _messages(self) -> Iterator[bytes]:
        """gRPC runs this in a thread of its own. It also ends a call that expires while idle."""
        while True:
            try:
                message = self._outbox.get(timeout=max(self._expires_at - time.monotonic(), 0.1))
            except queue.Empty:
                with suppress(ValueError):  # It is not in the pool, so some task is using it.
                    self._idle.remove(self)
                    return
                continue
            if message is None:
                return
            yield message
