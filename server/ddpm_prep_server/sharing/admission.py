"""Bounds the memory that calls hold at once. This is the only place that counts it.

A call reserves memory twice: for its request before that is read, and for its working arrays and
its reply before those are allocated. Two smaller limits keep one kind of call from locking the
others out:

- A request is read only if all reservations, its own included, fit in half of the budget. The other
  half lets the calls that were read already finish.
- Calls that work with a model may fill a quarter, so that calls without a model find room.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from ddpm_prep._core.info import Limits
from ddpm_prep.errors import Busy, TooLarge
from ddpm_prep_server.telemetry import metrics

_LONGEST_WAIT_S = 1.0


class Admission:
    def __init__(self, limits: Limits) -> None:
        self.on_release: Callable[[], None] = lambda: None  # called after any call frees memory
        self._budget = limits.max_bytes_in_flight
        self._used = self._used_for_models = 0
        self._lock = threading.Lock()
        self._freed = threading.Condition(self._lock)
        metrics.BYTES_IN_FLIGHT.set_function(lambda: self._used)

    def check_size(self, nbytes: int) -> None:
        """Refuse a call that could not fit even alone."""
        if nbytes > self._budget:
            raise TooLarge(
                f"the call needs {nbytes} bytes; max_bytes_in_flight is {self._budget}, "
                "so send fewer samples in each"
            )

    def reserve_request(self, reservation: "Reservation", nbytes: int) -> None:
        """Make the reservation exactly `nbytes`, for a request that is about to be read."""
        self._resize(reservation, nbytes, self._budget // 2)

    def reserve(self, reservation: "Reservation", more: int) -> None:
        """Add to the reservation. Raises Busy if there is no room within a second."""
        self._resize(reservation, reservation.nbytes + more, self._budget)

    def try_reserve_for_model(self, reservation: "Reservation", more: int) -> bool:
        """Add to the reservation if there is room now. Such a call waits in `Turns`, not here."""
        with self._lock:
            total = reservation.nbytes + more
            is_alone = not self._used_for_models
            fits_share = is_alone or self._used_for_models + total <= self._budget // 4
            if not fits_share or self._used + more > self._budget:
                return False
            self._used += more
            self._used_for_models += total
            reservation.nbytes, reservation.is_for_model = total, True
            return True

    def release(self, reservation: "Reservation") -> None:
        with self._lock:
            self._used -= reservation.nbytes
            self._used_for_models -= reservation.nbytes if reservation.is_for_model else 0
            reservation.nbytes = 0
            self._freed.notify_all()
        self.on_release()

    def _resize(self, reservation: "Reservation", nbytes: int, ceiling: int) -> None:
        with self._lock:
            if nbytes <= reservation.nbytes:
                self._freed.notify_all()
            elif self._used - reservation.nbytes + nbytes > ceiling:
                self._wait_for_room(reservation, nbytes, ceiling)
            self._used += nbytes - reservation.nbytes
            reservation.nbytes = nbytes

    def _wait_for_room(self, reservation: "Reservation", nbytes: int, ceiling: int) -> None:
        """A call that is alone may pass the ceiling, though not the budget."""
        self.check_size(nbytes)
        began, left_for_others = time.monotonic(), max(ceiling - nbytes, 0)
        fits = self._freed.wait_for(
            lambda: self._used - reservation.nbytes <= left_for_others, _LONGEST_WAIT_S
        )
        metrics.ADMISSION_SECONDS.inc(time.monotonic() - began)
        if not fits:
            raise Busy(f"the server is busy: max_bytes_in_flight is {self._budget}")


@dataclass(eq=False)
class Reservation:
    """The memory that one call holds. Only `Admission` changes it."""

    nbytes: int = 0
    is_for_model: bool = False
