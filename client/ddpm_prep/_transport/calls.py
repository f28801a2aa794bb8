"""Makes calls, and repeats them while the server is away or busy."""

import math
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc

from ddpm_prep._transport import statuses
from ddpm_prep._transport.connection import Connection
from ddpm_prep.errors import Busy, Error, Unavailable
from ddpm_prep.v1 import prep_pb2

T = TypeVar("T")

_FIRST_CONTACT_S = 5.0  # a server that has never answered is more likely a wrong address


@dataclass(frozen=True)
class Messages:
    """The body of a client-streaming call, which can be made again for each attempt."""

    make: Callable[[], Iterator[bytes]]
    largest_bytes: int


class Caller:
    """Makes one thread's calls, one after another.

    In the background any thread may cancel them, and they have no deadline: whoever needs the
    result keeps the time. `after` is done once the work that was begun before this has ended.
    """

    def __init__(
        self,
        connection: Connection,
        *,
        in_background: bool = False,
        after: Future[None] | None = None,
    ) -> None:
        self.connection = connection
        self.progress_at = 0.0  # when an upload last got further than it had been
        self._in_background = in_background
        self._timeout = math.inf if in_background else connection.timeout
        self._failure: Unavailable | None = None
        self._after = after
        self._sent_at: float | None = None  # of the attempt in flight
        self._furthest = 0
        self._is_cancelled = False
        self._in_flight: Any = None

    def call(self, method: str, request: bytes | Messages) -> bytes:
        return self.persist(lambda timeout: self.attempt(method, request, timeout))

    def persist(self, attempt: Callable[[float], T], *, can_wait: bool = False) -> T:
        """Try `attempt(timeout)` until it works. It `can_wait` if no earlier work depends on it."""
        connection, began, pause = self.connection, time.monotonic(), 0.02
        self._failure, timeout, deadline = None, self._timeout, began + self._timeout
        while True:
            try:
                self._sent_at = time.monotonic()
                reply = attempt(timeout)
                connection.has_answered = True
                return reply
            except grpc.FutureCancelledError:
                raise Error("the call was cancelled") from None
            except grpc.RpcError as failure:
                failure.__traceback__ = None  # Its frames hold the attempt's memory, in a cycle.
                if failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise self.timed_out(time.monotonic() - began) from None
                error, asked_pause = statuses.translate(failure), statuses.pushback(failure)
            except Unavailable as failure:
                error, asked_pause = failure.with_traceback(None), None
            if self._is_cancelled:
                raise Error("the call was cancelled")
            connection.has_answered |= type(error) is not Unavailable
            if not isinstance(error, Unavailable):
                raise error
            self._failure, self._sent_at, now = error, None, time.monotonic()
            connection.on_failure()
            is_stranger = now - began > _FIRST_CONTACT_S and not connection.has_answered
            if now + pause >= deadline or is_stranger:
                raise self.timed_out(now - began)
            if isinstance(error, Busy) and can_wait and self._after and not self._after.done():
                wait([self._after])  # Only the call that is needed next competes for a full server.
            else:
                rest = (asked_pause or pause) * random.SystemRandom().uniform(0.5, 1)
                time.sleep(min(rest, deadline - now - pause))
            pause, timeout = min(2 * pause, 0.5), deadline - time.monotonic()

    def attempt(self, method: str, request: bytes | Messages, timeout: float) -> bytes:
        body = self._sent(request) if isinstance(request, Messages) else request
        size = request.largest_bytes if isinstance(request, Messages) else len(request)
        if not self._in_background:
            return bytes(self.connection.call(method, body, size, timeout))
        call = self.connection.call(method, body, size, timeout, as_future=True)
        try:
            self.follow(call)
            return bytes(call.result())
        finally:
            call.cancel()  # in case that came before `follow`

    def follow(self, call: Any) -> None:
        """Name the call that `cancel` is to end, or None once other callers may use it."""
        self._in_flight = call
        if self._is_cancelled:
            raise grpc.FutureCancelledError

    def cancel(self) -> None:
        self._is_cancelled = True
        if in_flight := self._in_flight:
            in_flight.cancel()

    def timed_out(self, waited: float) -> Unavailable:
        """The error for a wait that has been too long, with where the time went."""
        connection, failure, sent_at = self.connection, self._failure, self._sent_at
        causes = [str(failure)] if failure else []
        if sent_at is not None:
            unanswered = time.monotonic() - sent_at
            causes.append(f"Deadline exceeded with the call unanswered for {unanswered:.1f} s")
        if not connection.has_answered:
            causes += statuses.guess_cause(str(failure), connection.is_secure)
        elif type(failure) is not Unavailable or sent_at is not None:
            causes += self._describe_load()
        message = f"no result from {connection.address} after {waited:.1f} s: {'; '.join(causes)}"
        return type(failure)(message) if failure else Unavailable(message)

    def _describe_load(self) -> list[str]:
        try:
            raw = self.connection.call("GetInfo", b"", 0, 1.0)
        except grpc.RpcError as failure:
            if isinstance(statuses.translate(failure), Busy):
                return ["the server is at its max_calls"]
            return ["the server does not answer other calls either"]
        load = prep_pb2.GetInfoResponse.FromString(raw).load
        if not (load.callers or load.running_seconds):
            return []
        seconds = max(load.pass_seconds, load.running_seconds)
        return [
            f"{load.callers} in line for the server's models, where a forward pass takes about "
            f"{seconds:.2f} s, so a round takes {max(load.callers, 1) * seconds:.1f} s; "
            "raise timeout, lower the model's micro_batch or add a replica"
        ]

    def _sent(self, messages: Messages) -> Iterator[bytes]:
        for number, message in enumerate(messages.make()):
            if number > self._furthest:
                self._furthest, self.progress_at = number, time.monotonic()
            yield message
