"""Decides whose turn it is, for a model's memory and for its device.

Calls for a model stand in one line. A call holds only its request until it is admitted to memory,
and then hands in forward passes one by one. For both, the caller that was served longest ago goes
first.

The line is bounded, to leave calls and memory for work without a model. When it is full, the call
that is furthest from its turn is sent away, and not the one that came last. Its caller keeps its
place, and is told to come back before that turn. So any number of callers advance at one rate.
"""

from __future__ import annotations

import bisect
import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache, TTLCache

from ddpm_prep._core.formulas import Tensors
from ddpm_prep._core.info import Limits
from ddpm_prep.errors import Error, TooLarge
from ddpm_prep_server.models.stage import Inputs, Stage
from ddpm_prep_server.sharing.cancellation import Cancelled, TurnedAway
from ddpm_prep_server.telemetry import logs, metrics

if TYPE_CHECKING:
    from ddpm_prep_server.models.device import Device

_LINGER_S = 0.02  # how long a piece waits for the rest of its batch
_AWAY_S = 6  # a little more than the longest that a caller is told to stay away
_SHRUNK_FOR_S = 300  # after that the memory may be free again, so the full size gets another try


@dataclass(frozen=True)
class Caller:
    """Who waits. Only an `identified` caller's calls may share a forward pass."""

    key: str
    identified: bool
    batch_size: int
    sequence: int


@dataclass(eq=False)
class _Pass:
    stage: Stage
    inputs: Inputs
    arrived: float = field(default_factory=time.monotonic)
    outputs: Future[Tensors] = field(default_factory=Future)


@dataclass(eq=False)
class Place:
    """One call in the line."""

    caller: Caller
    request_bytes: int
    working_bytes: int
    admitted: Future[None] = field(default_factory=Future)
    dismissed: Future[None] = field(default_factory=Future)  # with the reason as its exception
    waiting: _Pass | None = None
    begun: bool = False


class Turns:
    def __init__(self, device: Device, limits: Limits) -> None:
        self._device = device
        self._max_places = limits.max_calls * 3 // 4
        self._max_waiting_bytes = limits.max_bytes_in_flight // 8
        self._max_admitted_bytes = limits.max_bytes_in_flight // 4
        self._line: list[Place] = []
        # When each caller was served: the turns given by then, and a count that breaks ties.
        self._served: LRUCache[str, tuple[int, int]] = LRUCache(1 << 16)
        self._away: TTLCache[str, None] = TTLCache(1 << 16, _AWAY_S)  # callers told to come back
        self._clock = itertools.count()
        self._turns_given = self._newcomers_turn = 0
        self._shrunk: TTLCache[object, int] = TTLCache(256, _SHRUNK_FOR_S)
        self._changed = threading.Condition()
        self._stopping = False
        self._running: dict[int, tuple[float, list[_Pass]]] = {}  # by lane, with when they began
        self._pass_seconds = 0.0
        for lane in range(device.lanes):
            threading.Thread(target=self._work, args=(lane,), name="model", daemon=True).start()

    @contextmanager
    def holding(
        self, place: Place, when_ended: Callable[[Callable[[], None]], None]
    ) -> Iterator[None]:
        """Stand in line for the length of the block, which starts once the call may allocate."""
        try:
            with self._changed:
                self._away.pop(place.caller.key, None)
                if place.caller.key not in self._served:
                    self._welcome(place.caller.key)
                bisect.insort(self._line, place, key=lambda other: other.caller.sequence)
                self._admit()
                self._make_room()
            when_ended(
                lambda: self._dismiss(place, Cancelled("the call ended before its turn came"))
            )
            place.admitted.result()
            yield
        finally:
            with self._changed:
                if place in self._line:
                    self._line.remove(place)
                self._admit()

    def run(self, place: Place, stage: Stage, inputs: Inputs) -> Iterator[Tensors]:
        """The outputs of each pass over `inputs`. A pass that has begun is always delivered."""
        done = 0
        with metrics.MODEL_WAITING.track_inprogress():
            while done < len(inputs):
                with self._changed:
                    if place.dismissed.done():
                        place.dismissed.result()
                    part = inputs[done : done + self._micro_batch(stage, inputs)]
                    place.waiting = handed_in = _Pass(stage, part)
                    self._changed.notify_all()
                with suppress(MemoryError):  # The micro-batch is smaller now.
                    yield handed_in.outputs.result()
                    done += len(part)

    def load(self) -> tuple[int, float, float]:
        """The callers that wait, a recent pass's seconds, and those of the oldest running one."""
        with self._changed:
            ages = [time.monotonic() - began for began, _ in self._running.values()]
            return self._count_callers(), self._pass_seconds, max(ages, default=0.0)

    def abandon(self, reason: Error) -> None:
        """Fail every call in line, and those whose pass will never end."""
        with self._changed:
            for place in self._line.copy():
                self._dismiss(place, reason)
            for _, passes in self._running.values():
                for part in passes:
                    _fail(part.outputs, reason)

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()

    def _count_callers(self) -> int:
        return len({place.caller.key for place in self._line}.union(self._away))

    def _welcome(self, key: str) -> None:
        """A new caller counts as served a round ago, though after those that were new before it.

        Behind everyone, the last of a crowd that starts together would wait for the second and
        third turns of the first. Ahead of everyone, ever new callers would starve the others.
        """
        a_round_ago = self._turns_given - self._count_callers()
        self._newcomers_turn = max(self._newcomers_turn, a_round_ago)
        self._served[key] = self._newcomers_turn, next(self._clock)

    def _send_to_back(self, key: str) -> None:
        self._served[key] = self._turns_given, next(self._clock)

    def _in_order(self) -> list[Place]:
        """Every caller's first call, then every caller's second, and so on."""
        earlier, keys = Counter[str](), {}
        for place in self._line:
            keys[place] = earlier[place.caller.key], self._served[place.caller.key]
            earlier[place.caller.key] += 1
        return sorted(keys, key=keys.__getitem__)

    def _admit(self) -> None:
        """Give memory in order. No call passes one that does not fit yet, which could starve."""
        held = sum(p.request_bytes + p.working_bytes for p in self._line if p.admitted.done())
        for place in self._in_order():
            if not place.admitted.done():
                needed = place.request_bytes + place.working_bytes
                if held and held + needed > self._max_admitted_bytes:
                    return
                held += needed
                place.admitted.set_result(None)

    def _make_room(self) -> None:
        while True:
            candidates = [place for place in self._line if not place.admitted.done()]
            if len(self._line) > self._max_places:
                candidates = [place for place in self._line if not place.begun]
            elif (
                len(candidates) < 2
                or sum(p.request_bytes for p in candidates) <= self._max_waiting_bytes
            ):
                return
            last = next(place for place in reversed(self._in_order()) if place in candidates)
            self._line.remove(last)
            self._away[last.caller.key] = None
            # Every call in line goes first, so this is halfway to its turn at the latest. Any
            # sooner, and a crowd that keeps coming back would take all the remaining calls.
            ahead_s = len(self._line) * self._pass_seconds / self._device.lanes
            self._dismiss(last, TurnedAway(ahead_s / 2))
            self._admit()

    def _dismiss(self, place: Place, reason: Error) -> None:
        """End whatever the call waits for, except a pass in progress."""
        with self._changed:
            for future in place.dismissed, place.admitted, place.waiting and place.waiting.outputs:
                if future:
                    _fail(future, reason)
            place.waiting = None

    def _work(self, lane: int) -> None:
        while turn := self._next_turn():
            with self._changed:
                self._running[lane] = time.monotonic(), turn[1]
            self._forward(lane, turn[1])
            with self._changed:  # Whoever arrived during the pass goes before this caller's next.
                del self._running[lane]
                self._send_to_back(turn[0])
            del turn  # An idle lane must not keep the last call's arrays alive.

    def _next_turn(self) -> tuple[str, list[_Pass]] | None:
        with self._changed:
            while not self._stopping:
                queues: dict[str, dict[Place, _Pass]] = {}
                for place in self._line:
                    if place.waiting:
                        queues.setdefault(place.caller.key, {})[place] = place.waiting
                for key in sorted(queues, key=self._served.__getitem__):
                    if due := self._gather(queues[key]):
                        self._turns_given += 1
                        self._send_to_back(key)
                        return key, [self._take(place, queues[key][place]) for place in due]
                self._changed.wait(_LINGER_S / 4 if queues else None)
            return None

    def _gather(self, queue: dict[Place, _Pass]) -> list[Place]:
        """One caller's oldest calls that fill a pass together, or none while more are expected."""
        (oldest, first), *others = queue.items()
        caller, places, count = oldest.caller, [oldest], len(first.inputs)
        if not caller.identified:
            return places
        # Joining a stream's later steps would make its next one late, and its turn unfairly long.
        room = self._micro_batch(first.stage, first.inputs)
        room = min(room, caller.batch_size or room)
        for place, other in others:
            alike = other.stage is first.stage and other.inputs.signature == first.inputs.signature
            if alike and count + len(other.inputs) <= room:
                places.append(place)
                count += len(other.inputs)
        expects_more = count < min(room, caller.batch_size)
        return [] if expects_more and time.monotonic() - first.arrived < _LINGER_S else places

    def _take(self, place: Place, waiting: _Pass) -> _Pass:
        if not place.begun:
            metrics.MODEL_QUEUE_SECONDS.observe(time.monotonic() - waiting.arrived)
        place.waiting, place.begun = None, True
        return waiting

    def _micro_batch(self, stage: Stage, inputs: Inputs) -> int:
        return self._shrunk.get((stage, inputs.arguments[0].shape[1:]), stage.micro_batch)

    def _forward(self, lane: int, passes: list[_Pass]) -> None:
        stage, began, at = passes[0].stage, time.monotonic(), 0
        try:
            outputs = self._run(lane, stage, Inputs.stack([part.inputs for part in passes]))
        except Exception as error:
            for part in passes:
                _fail(part.outputs, error)
            return
        seconds = time.monotonic() - began
        self._pass_seconds = 0.75 * (self._pass_seconds or seconds) + 0.25 * seconds
        metrics.MODEL_SECONDS.labels(stage.model, stage.name).observe(seconds)
        for part in passes:
            metrics.MODEL_SAMPLES.labels(stage.model, stage.name).inc(count := len(part.inputs))
            with suppress(InvalidStateError):  # It was abandoned.
                part.outputs.set_result({name: a[at : at + count] for name, a in outputs.items()})
            at += count

    def _run(self, lane: int, stage: Stage, inputs: Inputs) -> Tensors:
        try:
            return self._device.run(lane, stage, inputs)
        except MemoryError:
            shape = inputs.arguments[0].shape[1:]
            if len(inputs) == 1:
                raise TooLarge(
                    f"model {stage.model!r} runs out of memory on one sample of shape {list(shape)}"
                ) from None
            with self._changed:
                self._shrunk[stage, shape] = half = (len(inputs) + 1) // 2
            logs.log(logging.WARNING, "out of memory", model=stage.model, micro_batch=half)
            raise


def _fail(future: Future[Any], error: Exception) -> None:
    with suppress(InvalidStateError):  # It has its answer already.
        future.set_exception(error)
