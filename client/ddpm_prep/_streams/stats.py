"""Times a stream, and warns once if the trainer spends most of its time waiting for the server."""

import inspect
import time
import traceback
import warnings
from dataclasses import dataclass

# The warning needs this much evidence, not counting the first batch, which always waits.
_ENOUGH_BATCHES = 8
_ENOUGH_SECONDS = 1.0
_TOO_MUCH_WAITING = 0.75  # as a share of the loop's time
_SHORTEST_TRAINING_STEP = 0.001  # A consumer that is back sooner, like list(), is not training.


@dataclass(frozen=True)
class Stats:
    """Totals since the stream was made."""

    batches: int = 0
    seconds_waiting: float = 0.0  # for the server
    seconds_in_next: float = 0.0  # that, the trainer's own loader, and the client's work


class Stopwatch:
    """`start` and `stop` surround each `next`. Both take the total wait for the server so far."""

    def __init__(self, warns: bool) -> None:
        self.stats = Stats()
        self._may_warn = warns
        self._started_at = self._waited_at_start = 0.0
        self._stopped_at: float | None = None  # None unless the trainer is working on a batch
        self._first_batch = Stats()
        self._training_steps = 0
        self._seconds_training = 0.0

    def start(self, seconds_waiting: float) -> None:
        self._started_at, self._waited_at_start = time.perf_counter(), seconds_waiting
        if self._stopped_at is not None:
            away, self._stopped_at = self._started_at - self._stopped_at, None
            self._seconds_training += away
            self._training_steps += away >= _SHORTEST_TRAINING_STEP
        if self._may_warn:
            self._warn_if_starved()

    def stop(self, seconds_waiting: float, has_batch: bool) -> None:
        now = time.perf_counter()
        self.stats = Stats(
            self.stats.batches + has_batch,
            self.stats.seconds_waiting + seconds_waiting - self._waited_at_start,
            self.stats.seconds_in_next + now - self._started_at,
        )
        self._stopped_at = now if has_batch else None
        if not self._first_batch.batches:
            self._first_batch = self.stats

    def pause(self) -> None:
        """The time until the next `start` is not a training step."""
        self._stopped_at = None

    def _warn_if_starved(self) -> None:
        batches = self.stats.batches - self._first_batch.batches
        waiting = self.stats.seconds_waiting - self._first_batch.seconds_waiting
        in_next = self.stats.seconds_in_next - self._first_batch.seconds_in_next
        is_training = self._training_steps > 0.75 * batches
        if batches < _ENOUGH_BATCHES or waiting < _ENOUGH_SECONDS or not is_training:
            return
        share = waiting / (in_next + self._seconds_training)
        if share < _TOO_MUCH_WAITING:
            return
        self._may_warn = False
        stack = traceback.walk_stack(inspect.currentframe())
        callers = [str(frame.f_globals.get("__name__")) for frame, _ in stack]
        if any(name.startswith("ddpm_prep._recordings") for name in callers):
            return  # Waiting for the server is the whole job of `record`.
        outside = (n for n, name in enumerate(callers, 1) if not name.startswith("ddpm_prep."))
        warnings.warn(
            f"the trainer spends {share:.0%} of its time waiting for the ddpm-prep server, "
            f"{waiting / batches:.3f} s a batch. It would help to give the server a GPU of its "
            "own, to host the model with look_ahead or compile=true, to ask for fewer outputs, or "
            "to do the work beforehand with ddpm_prep.record. A loader waits at the start of each "
            "epoch, so make short epochs longer",
            stacklevel=next(outside, 1),
        )
