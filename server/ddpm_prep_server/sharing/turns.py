"""Decides which call gets memory next, and which gets the device next.

All calls for the models wait in one queue. A call waits for memory first, and then submits its
forward passes. For both, the caller that was served longest ago goes first. A caller is one stream,
or one thread of a client, and may have several calls in the queue.

The queue is bounded, to leave room for calls that need no model. When it is full, the call that is
furthest from its turn is sent away, not the one that came last. Its caller keeps its position, and
is told to come back before its turn. So any number of callers advance at the same rate.
"""

from __future__ import annotations

import bisect
import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from cachetools import LRUCache, TTLCache

from ddpm_prep._core.formulas import Tensors
from ddpm_prep._core.info import Limits
from ddpm_prep.errors import Error
from ddpm_prep_server.models.stage import Inputs, Stage
from ddpm_prep_server.sharing.admission import Admission, Reservation
from ddpm_prep_server.sharing.cancellation import Cancelled, TurnedAway
from ddpm_prep_server.sharing.splitting import Splitter
from ddpm_prep_server.telemetry import metrics

if TYPE_CHECKING:
    from ddpm_prep_server.models.device import Device

_AWAY_S = 6  # a little more than the longest that a caller is told to stay away


class ForwardPass(NamedTuple):
    stage: Stage
    inputs: Inputs
    outputs: Future[Tensors]


@dataclass(eq=False)
class QueuedCall:
    caller: str
    sequence: int  # Among one caller's calls, the lowest goes first.
    reservation: Reservation  # It holds only the request until the call is admitted.
    working_bytes: int  # what admission adds to the reservation
    admitted: Future[None] = field(default_factory=Future)
    dismissed: Future[None] = field(default_factory=Future)  # Its exception is the reason.
    passes: deque[ForwardPass] = field(default_factory=deque)  # submitted, and not yet begun
    joined_at: float = 0.0
    has_begun: bool = False  # whether the device has begun any of its passes


class Load(NamedTuple):
    """`Load` in prep.proto describes the fields."""

    callers: int
    pass_seconds: float
    running_seconds: float


class Turns:
    def __init__(
        self,
        device: Device,
        admission: Admission,
        limits: Limits,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._lanes, self._splitter = device.lanes, Splitter(device, clock)
        self._admission, self._clock = admission, clock
        self._max_calls = limits.max_calls * 3 // 4
        self._budget = limits.max_bytes_in_flight
        self._max_waiting_bytes = limits.max_bytes_in_flight // 8  # of calls not yet admitted

        self._changed = threading.Condition()  # It guards all that follows.
        self._queue: list[QueuedCall] = []  # sorted by sequence
        # For each caller: how many turns had been given when it last had one, and a tie-breaker.
        self._served: LRUCache[str, tuple[int, int]] = LRUCache(1 << 16)
        self._tie_breakers = itertools.count()
        self._turns_given = self._newcomers_turn = 0
        self._away: TTLCache[str, None] = TTLCache(1 << 16, _AWAY_S, clock)  # told to come back
        self._running: dict[int, ForwardPass] = {}  # by lane
        self._running_since = 0.0
        self._pass_seconds = 0.0  # a moving average
        self._is_stopping = False
        admission.on_release = self._admit
        metrics.MODEL_WAITING.set_function(lambda: len(self._queue))

    def start(self) -> None:
        """Run passes in the background, with one thread for each of the device's lanes."""

        def work(lane: int) -> None:
            while self.run_next_pass(lane):
                pass

        for lane in range(self._lanes):
            threading.Thread(target=work, args=(lane,), name="model", daemon=True).start()

    def stop(self) -> None:
        with self._changed:
            self._is_stopping = True
            self._changed.notify_all()

    def join(self, call: QueuedCall) -> None:
        """Put the call in the queue. Its `admitted` is done once it has its memory."""
        self._admission.check_size(call.reservation.nbytes + call.working_bytes)
        with self._changed:
            call.joined_at = self._clock()
            self._away.pop(call.caller, None)
            if call.caller not in self._served:
                self._place_new_caller(call.caller)
            bisect.insort(self._queue, call, key=lambda other: other.sequence)
            self._admit()
            while last := self._call_to_send_away():
                self._away[last.caller] = None
                # Tell it to return after half the queue's expected time. If it came back sooner, a
                # crowd of retries would use up the rest of max_calls.
                self.leave(last, TurnedAway((len(self._queue) - 1) * self._pass_seconds / 2))

    def submit(self, call: QueuedCall, forward_pass: ForwardPass) -> None:
        with self._changed:
            if call.dismissed.done():
                _fail(forward_pass.outputs, call.dismissed.exception())
            else:
                call.passes.append(forward_pass)
                self._changed.notify_all()

    def leave(self, call: QueuedCall, reason: Error | None = None) -> None:
        """Take the call out of the queue, and fail all that it waits for.

        A pass that is already running is left to finish.
        """
        reason = reason or Cancelled("the call ended before its turn came")
        with self._changed:
            if call in self._queue:
                self._queue.remove(call)
            _fail(call.dismissed, reason)
            _fail(call.admitted, reason)
            while call.passes:
                _fail(call.passes.pop().outputs, reason)
            self._admit()

    def abandon(self, reason: Error) -> None:
        """Fail every call, even one whose pass is running and will never end."""
        with self._changed:
            for call in self._queue[::-1]:
                self.leave(call, reason)
            for forward_pass in self._running.values():
                _fail(forward_pass.outputs, reason)

    def load(self) -> Load:
        with self._changed:
            running = self._clock() - self._running_since if self._running else 0.0
            return Load(self._count_callers(), self._pass_seconds, running)

    def run_next_pass(self, lane: int) -> bool:
        """Wait for a pass, and run the one whose turn it is. False once `stop` was called."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_stopping or any(c.passes for c in self._queue))
            if self._is_stopping:
                return False
            caller, forward_pass = self._begin_pass(lane)
        stage, inputs, outputs = forward_pass
        try:
            tensors, seconds = self._splitter.run(lane, stage, inputs)
        except Exception as error:
            self._end_pass(lane, caller)
            _fail(outputs, error)
            return True
        metrics.MODEL_SECONDS.labels(stage.model, stage.name).observe(seconds)
        metrics.MODEL_SAMPLES.labels(stage.model, stage.name).inc(len(inputs))
        self._pass_seconds = 0.75 * (self._pass_seconds or seconds) + 0.25 * seconds
        self._end_pass(lane, caller)
        with suppress(InvalidStateError):  # It was abandoned.
            outputs.set_result(tensors)
        return True

    def _begin_pass(self, lane: int) -> tuple[str, ForwardPass]:
        ready = (call for call in self._queue if call.passes)
        call = min(ready, key=lambda call: self._served[call.caller])
        if not call.has_begun:
            metrics.MODEL_QUEUE_SECONDS.observe(self._clock() - call.joined_at)
        call.has_begun = True
        self._turns_given += 1
        self._send_to_back(call.caller)
        if not self._running:
            self._running_since = self._clock()
        self._running[lane] = call.passes.popleft()
        return call.caller, self._running[lane]

    def _end_pass(self, lane: int, caller: str) -> None:
        with self._changed:
            del self._running[lane]
            self._running_since = self._clock()  # Another lane's pass was waiting until now.
            self._send_to_back(caller)  # Whoever arrived meanwhile goes before its next pass.

    def _count_callers(self) -> int:
        return len({call.caller for call in self._queue}.union(self._away))

    def _place_new_caller(self, caller: str) -> None:
        """A new caller goes after those that still wait for a turn, and before those that had one.

        Placed last, the late starters of a crowd would wait while the early ones got second turns.
        Placed first, a steady flow of new callers would starve the others.
        """
        before_latest_turns = self._turns_given - self._count_callers()
        self._newcomers_turn = max(self._newcomers_turn, before_latest_turns)
        self._served[caller] = self._newcomers_turn, next(self._tie_breakers)

    def _send_to_back(self, caller: str) -> None:
        self._served[caller] = self._turns_given, next(self._tie_breakers)

    def _in_fair_order(self) -> list[QueuedCall]:
        """Every caller's first call, then every caller's second call, and so on."""
        calls_so_far, ranks = Counter[str](), {}
        for call in self._queue:
            ranks[call] = calls_so_far[call.caller], self._served[call.caller]
            calls_so_far[call.caller] += 1
        return sorted(ranks, key=ranks.__getitem__)

    def _admit(self) -> None:
        """Hand out memory in order. No call overtakes a larger one, which might then starve."""
        with self._changed:
            for call in self._in_fair_order():
                if call.admitted.done():
                    continue
                if not self._admission.try_reserve_for_model(call.reservation, call.working_bytes):
                    return
                call.admitted.set_result(None)

    def _call_to_send_away(self) -> QueuedCall | None:
        """The last call in fair order that can be spared, if the queue is over a limit."""
        waiting = [call for call in self._queue if not call.admitted.done()]
        waiting_bytes = sum(call.reservation.nbytes for call in waiting)
        # Waiting requests hold memory too. They must leave enough for any one of them to run.
        largest = max((call.working_bytes for call in waiting), default=0)
        room = min(self._max_waiting_bytes, self._budget - largest)
        if len(self._queue) > self._max_calls:
            spare = [call for call in self._queue if not call.has_begun]
        elif len(waiting) > 1 and waiting_bytes > room:
            spare = waiting
        else:
            return None
        return next(call for call in reversed(self._in_fair_order()) if call in spare)


def _fail(future: Future[Any], error: BaseException | None) -> None:
    with suppress(InvalidStateError):  # It has its answer already.
        future.set_exception(error)
