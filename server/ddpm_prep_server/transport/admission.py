"""Bounds the memory that calls hold at once.

A call reserves its request before the request is read, and its working arrays and reply before
they are allocated. Arriving requests may fill only half of the budget, so that the calls already
read can finish. Calls that wait for a model get a smaller share still, so that a long queue there
never holds up the others.
"""

import threading
import time
from concurrent.futures import Future

from ddpm_prep.errors import Busy, TooLarge
from ddpm_prep.info import Limits
from ddpm_prep_server import metrics
from ddpm_prep_server.cancellation import Ended

_PATIENCE_S = 1.0


class Admission:
    def __init__(self, limits: Limits) -> None:
        self._budget = limits.max_bytes_in_flight
        self._max_model_calls = limits.max_calls * 3 // 4
        self._used = 0
        self._for_models: dict[Ticket, int] = {}
        self._freed = threading.Condition()
        metrics.BYTES_IN_FLIGHT.set_function(lambda: self._used)

    def resize(self, ticket: "Ticket", nbytes: int, *, arriving: bool = False) -> None:
        if nbytes > self._budget:
            raise TooLarge(
                f"the call needs {nbytes} bytes; max_bytes_in_flight is {self._budget}, "
                "so send fewer samples in each"
            )
        ceiling = self._budget // 2 if arriving else self._budget

        def fits() -> bool:
            others = self._used - ticket.nbytes
            return nbytes <= ticket.nbytes or others == 0 or others + nbytes <= ceiling

        with self._freed:
            if not fits():
                began = time.monotonic()
                admitted = self._freed.wait_for(fits, _PATIENCE_S)
                metrics.ADMISSION_SECONDS.inc(time.monotonic() - began)
                if not admitted:
                    raise Busy(f"the server is busy: max_bytes_in_flight is {self._budget}")
            if nbytes < ticket.nbytes:
                self._freed.notify_all()
            self._used += nbytes - ticket.nbytes
            ticket.nbytes = nbytes
            if nbytes == 0:
                self._for_models.pop(ticket, None)

    def queue_for_model(self, ticket: "Ticket", nbytes: int) -> None:
        with self._freed:
            queued = self._for_models
            if queued and (
                len(queued) >= self._max_model_calls
                or sum(queued.values()) + nbytes > self._budget // 4
            ):
                raise Busy("the server is busy: the queue for its models is full")
            queued[ticket] = nbytes


class Ticket:
    """One call's reservation. It lasts until the handler has returned and the reply has left."""

    def __init__(self, admission: Admission) -> None:
        self.nbytes = 0
        self.ended: Ended = Future()
        self._admission = admission
        self._request_bytes = 0

    def expect_request(self, nbytes: int) -> None:
        self._admission.resize(self, nbytes, arriving=True)
        self._request_bytes = nbytes

    def reserve(self, nbytes: int, *, for_model: bool = False) -> None:
        """Hold `nbytes` besides the request."""
        if for_model:
            self._admission.queue_for_model(self, self._request_bytes + nbytes)
        self._admission.resize(self, self._request_bytes + nbytes)

    def release_when_ended(self) -> None:
        self.ended.add_done_callback(lambda _: self._admission.resize(self, 0))
