"""Bounds the memory that calls hold at once.

A call reserves its request before the request is read, and its working arrays and reply before
they are allocated. Arriving requests may fill only half of the budget, so that the calls already
read can finish.
"""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from ddpm_prep._core.info import Limits
from ddpm_prep.errors import Busy, TooLarge
from ddpm_prep_server.telemetry import metrics

_PATIENCE_S = 1.0


class Admission:
    def __init__(self, limits: Limits) -> None:
        self._budget = limits.max_bytes_in_flight
        self._used = 0
        self._lock = threading.Lock()
        self._freed = threading.Condition(self._lock)
        metrics.BYTES_IN_FLIGHT.set_function(lambda: self._used)

    def check_size(self, nbytes: int) -> None:
        if nbytes > self._budget:
            raise TooLarge(
                f"the call needs {nbytes} bytes; max_bytes_in_flight is {self._budget}, "
                "so send fewer samples in each"
            )

    def resize(self, ticket: "Ticket", nbytes: int, *, arriving: bool = False) -> None:
        ceiling = self._budget // 2 if arriving else self._budget
        with self._lock:
            if nbytes <= ticket.nbytes:
                self._freed.notify_all()
            elif self._used - ticket.nbytes + nbytes > ceiling:
                self._wait_for_room(ticket, nbytes, ceiling)
            self._used += nbytes - ticket.nbytes
            ticket.nbytes = nbytes

    def _wait_for_room(self, ticket: "Ticket", nbytes: int, ceiling: int) -> None:
        """A call that is alone may pass the ceiling, though not the budget."""
        self.check_size(nbytes)
        began, most_of_others = time.monotonic(), max(ceiling - nbytes, 0)
        fits = self._freed.wait_for(
            lambda: self._used - ticket.nbytes <= most_of_others, _PATIENCE_S
        )
        metrics.ADMISSION_SECONDS.inc(time.monotonic() - began)
        if not fits:
            raise Busy(f"the server is busy: max_bytes_in_flight is {self._budget}")


class Ticket:
    """One call's reservation. It lasts until the handler has returned and the reply has left."""

    def __init__(self, admission: Admission) -> None:
        self.nbytes = 0
        self._admission = admission
        self._lock = threading.Lock()
        self._at_the_end: list[Callable[[], None]] | None = []  # None once that has come
        self._kept: AbstractContextManager[None] | None = None

    def expect_request(self, nbytes: int) -> None:
        self._admission.resize(self, nbytes, arriving=True)

    def check_room(self, nbytes: int) -> None:
        self._admission.check_size(self.nbytes + nbytes)

    def reserve(self, nbytes: int) -> None:
        self._admission.resize(self, self.nbytes + nbytes)

    def keep(self, place: AbstractContextManager[None]) -> None:
        """Enter `place`, and leave it when the reservation ends."""
        place.__enter__()
        self._kept = place

    def end(self) -> None:
        """The reply has left, or never will."""
        with self._lock:
            actions, self._at_the_end = self._at_the_end, None
        for action in actions or ():
            action()

    def when_ended(self, action: Callable[[], None]) -> None:
        with self._lock:
            if self._at_the_end is not None:
                return self._at_the_end.append(action)
        action()

    def release(self) -> None:
        self._admission.resize(self, 0)
        if self._kept:
            self._kept.__exit__(None, None, None)
