"""Makes calls, and retries them while the server is away or busy."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc

from ddpm_prep._transport import statuses
from ddpm_prep._transport.connection import Connection
from ddpm_prep.errors import Busy, Error, StillLoading, Unavailable

T = TypeVar("T")

_FIRST_CONTACT_S = 5.0  # A server that has never answered is probably a wrong address.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 0.5


@dataclass(frozen=True)
class StreamedBody:
    """The messages of a client-streaming call. `make` is called again for each retry."""

    make: Callable[[], Iterator[bytes]]
    largest_bytes: int


class Heartbeat:
    """Counts the times that some work got further. A timeout starts again at each."""

    count = 0

    def beat(self) -> None:
        self.count += 1


class Sender:
    """Makes one task's calls, one after another, in a background thread.

    The calls have no deadline. Whoever waits for the task keeps the timeout, and any thread may
    cancel it.
    """

    def __init__(self, connection: Connection, heartbeat: Heartbeat) -> None:
        self.connection, self.heartbeat = connection, heartbeat
        self.earlier_task: threading.Event | None = None  # set once the task before has finished
        self.is_cancelled = False
        self.last_failure: Unavailable | None = None
        self.sent_at: float | None = None  # when the attempt in flight began
        self._in_flight: Any = None
        self._most_messages_sent = 0

    def call(self, method: str, body: bytes | StreamedBody) -> bytes:
        return self.retry(lambda: self.call_once(method, body))

    def retry(self, attempt: Callable[[], T], *, defers_to_earlier_task: bool = False) -> T:
        """Repeat `attempt` until the server answers it or refuses it for good.

        A sender that `defers_to_earlier_task` does not compete with that task for a busy server.
        That is safe only if the earlier task never waits for this one.
        """
        connection, pause, silent_since = self.connection, _FIRST_PAUSE_S, time.monotonic()
        self.last_failure = None
        while True:
            self._check_not_cancelled()
            try:
                self.sent_at = time.monotonic()
                reply = attempt()
                connection.has_answered = True
                return reply
            except grpc.FutureCancelledError:
                raise Error("the call was cancelled") from None
            except grpc.RpcError as failure:
                failure.__traceback__ = None  # Its frames hold the attempt's memory, in a cycle.
                error, asked_pause = statuses.translate(failure), statuses.pushback(failure)
            except Unavailable as failure:
                error, asked_pause = failure.with_traceback(None), None
            self._check_not_cancelled()
            connection.has_answered |= type(error) not in (Unavailable, StillLoading)
            if not isinstance(error, Unavailable):
                raise error

            self.last_failure, self.sent_at = error, None
            connection.on_failure()
            if isinstance(error, StillLoading):
                silent_since = time.monotonic()
            silent_for = time.monotonic() - silent_since
            if silent_for > _FIRST_CONTACT_S and not connection.has_answered:
                causes = [str(error), *statuses.guess_cause(str(error), connection.is_secure)]
                raise Unavailable(statuses.no_result(connection.address, silent_for, causes))
            earlier = self.earlier_task if defers_to_earlier_task else None
            if isinstance(error, Busy) and earlier and not earlier.is_set():
                earlier.wait()
            else:
                time.sleep((asked_pause or pause) * random.SystemRandom().uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_S)

    def call_once(self, method: str, body: bytes | StreamedBody) -> bytes:
        if isinstance(body, StreamedBody):
            call = self.connection.start_call(method, self._counting(body), body.largest_bytes)
        else:
            call = self.connection.start_call(method, body, len(body))
        try:
            self.set_in_flight(call)
            return bytes(call.result())
        finally:
            self._in_flight = None
            call.cancel()  # in case the task was cancelled just before `set_in_flight`

    def set_in_flight(self, call: Any) -> None:
        """Name the gRPC call that `cancel` should end. Pass None before it goes back to a pool."""
        self._in_flight = call
        self._check_not_cancelled()

    def cancel(self) -> None:
        self.is_cancelled = True
        if in_flight := self._in_flight:
            in_flight.cancel()

    def _check_not_cancelled(self) -> None:
        if self.is_cancelled:
            raise Error("the call was cancelled")

    def _counting(self, body: StreamedBody) -> Iterator[bytes]:
        """The messages. Each that gets further than any earlier attempt counts as progress."""
        for sent, message in enumerate(body.make()):
            if sent > self._most_messages_sent:
                self._most_messages_sent = sent
                self.heartbeat.beat()
            yield message
