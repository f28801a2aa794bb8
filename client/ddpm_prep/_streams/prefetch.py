"""Downloads a stream's next steps in the background, in blocks if its model takes them.

Ctrl-C can interrupt any line here. So each change is one assignment, and `take` works out what is
left to do from the steps that it holds.
"""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from ddpm_prep._batches import blocks
from ddpm_prep._batches.batch import Batch
from ddpm_prep._batches.download import Download
from ddpm_prep._batches.fetched import Fetched
from ddpm_prep._batches.finishing import finish
from ddpm_prep._batches.request import BatchRequest
from ddpm_prep._core import rules
from ddpm_prep._core.info import Limits
from ddpm_prep._core.layout import Padding
from ddpm_prep._streams import rounds
from ddpm_prep._streams.rounds import Member, Round
from ddpm_prep._transport import server_info
from ddpm_prep._transport.background import CALLS_IN_FLIGHT, Task, TaskQueue
from ddpm_prep._transport.connection import Connection
from ddpm_prep.errors import (
    Busy,
    InvalidInput,
    ModelMismatch,
    OutOfMemory,
    TooLarge,
    Unauthenticated,
    Unavailable,
)

_DEFAULT_PREFETCH = 2

RequestOf = Callable[[int], BatchRequest | None]  # a step's request, or None if there is none


@dataclass(eq=False)
class _Block:
    """The download of one or more steps."""

    rows: dict[int, slice]  # each step's samples in `fetched`
    limits: Limits  # those that its pieces were cut for
    fetched: Fetched
    tasks: list[Task[None]]

    @property
    def error(self) -> Exception | None:
        return next((task.error for task in self.tasks if task.error), None)


@dataclass(eq=False)
class _ComingStep:
    request: BatchRequest
    round_so_far: Round  # Its last member is this step.
    ends_round: bool
    padding: Padding | None = None  # its place in its block, once its round has ended
    goes_alone: bool = False  # Its block has failed, and the fault may be another step's.
    block: _Block | None = None


class Prefetcher:
    """Dropping it cancels its calls.

    `prefetch` is how many steps it may read ahead. None means two, or two rounds if that is more.

    A stream over an image set has `equal_steps`. Its rounds start at fixed step numbers. And since
    its requests hold no images, it may queue extra steps to keep four calls busy.
    """

    def __init__(self, connection: Connection, prefetch: int | None, *, equal_steps: bool) -> None:
        if prefetch is not None:
            prefetch = rules.integer("prefetch", prefetch, 1)
        self.seconds_waiting = 0.0
        self._connection, self._prefetch, self._equal_steps = connection, prefetch, equal_steps
        self._depth = prefetch or _DEFAULT_PREFETCH
        self._caller_id = os.urandom(16).hex()  # Each stream takes its own turns at a model.
        self._steps: dict[int, _ComingStep] = {}
        self._resumed: dict[int, Round] = {}  # a step that was resumed at, and its round so far
        self._queue = TaskQueue(first_alone=True)
        self._is_closed = False

    def take(self, step: int, request_of: RequestOf) -> Batch | None:
        """A step's batch, with the next ones under way. None if the step has no request.

        After an error or Ctrl-C, the same call goes on from what has been done. A step is kept
        until a later one is taken, in case its batch never reached the trainer.
        """
        self._drop_if_failed_earlier(step)
        while True:
            self._read_ahead(step, request_of)
            if step not in self._steps:
                return None
            current = self._steps[step]
            block = current.block
            assert block
            try:
                self._wait(block)
            except Exception as error:
                if not self._reset_and_should_retry(block, error):
                    raise _out_of_memory_as_busy(error) from None
            else:
                return finish(current.request, block.fetched[block.rows[step]])

    def round_before(self, step: int) -> Round:
        """The steps before `step` in its round. A saved state holds them, for `resume_round`."""
        if step in self._steps:
            return self._steps[step].round_so_far[:-1]
        if previous := self._steps.get(step - 1):
            return () if previous.ends_round else previous.round_so_far
        return self._resumed.get(step, ())

    def resume_round(self, step: int, earlier: Round) -> None:
        self._resumed = {step: earlier}

    def drop_download(self, step: int) -> None:
        """For a step that is to be skipped. The step keeps its place in its round."""
        if step in self._steps:
            self._steps[step].block = None

    def clear(self) -> None:
        """Cancel and forget every step."""
        if self._steps and not self._is_closed:
            old_queue = self._queue
            self._steps, self._queue = {}, TaskQueue(first_alone=True)
            old_queue.close()

    def close(self) -> None:
        self._is_closed = True
        self._queue.close()
        for kept in list(self._steps.values()):
            kept.block = None

    def _read_ahead(self, step: int, request_of: RequestOf) -> None:
        """Get the requests from `step` on, and start each block whose round is complete."""
        open_round: list[int] = []
        for later in itertools.count(step):
            # Stop at the depth, but always complete the round that `step` is in.
            if later > step + self._depth + self._extra_steps(step) and step not in open_round:
                break
            if later not in self._steps and (request := request_of(later)):
                self._steps[later] = self._add_to_round(later, request)
            if later in self._steps:
                open_round.append(later)
            elif open_round:  # The stream or the epoch ends here, or an item has failed.
                self._steps[later - 1].ends_round = True
            if open_round and self._steps[open_round[-1]].ends_round:
                self._start_round(open_round)
                open_round = []
            if later not in self._steps:
                break
        if step in self._steps:
            for earlier in [each for each in self._steps if each < step]:
                del self._steps[earlier]

    def _extra_steps(self, step: int) -> int:
        """How much further than the depth to read, in order to keep all calls busy."""
        block = self._steps[step].block if step in self._steps else None
        return (CALLS_IN_FLIGHT - 1) // len(block.tasks) if self._equal_steps and block else 0

    def _add_to_round(self, step: int, request: BatchRequest) -> _ComingStep:
        capacity = blocks.capacity_of(request)
        member = Member(blocks.key_of(request) if capacity else "", request.size)
        if self._equal_steps:
            steps = rounds.steps_per_round(
                request.size, capacity if member.key else 0, self._prefetch
            )
            members = (member,) * (step % steps + 1)
        else:
            members = (*self.round_before(step), member)
        if self._prefetch is None:  # One round is under way while the trainer uses the one before.
            self._depth = max(self._depth, 2 * len(members) - 1)
        return _ComingStep(request, members, rounds.is_complete(members, capacity, self._prefetch))

    def _start_round(self, numbers: list[int]) -> None:
        """Start the download of each of these steps that has none."""
        whole_round = self._steps[numbers[-1]].round_so_far
        by_block: dict[object, list[int]] = {}
        for number in numbers:
            step = self._steps[number]
            if step.padding is None:
                step.padding = self._place_in_block(step, whole_round)
            if step.block is None:
                key = step.round_so_far[-1].key
                by_block.setdefault(number if step.goes_alone or not key else key, []).append(
                    number
                )
        for its_numbers in by_block.values():
            self._make_block(its_numbers)
        for number in numbers:
            block = self._steps[number].block
            for task in block.tasks if block else ():
                self._queue.submit(task)

    def _place_in_block(self, step: _ComingStep, whole_round: Round) -> Padding:
        """The samples before and after the step's own, in a block that has all of its steps."""
        key, samples = step.round_so_far[-1]
        if not key:
            return Padding()
        total = rounds.samples_in_block(whole_round, key)
        if self._equal_steps:  # The last round is padded, so that `steps` changes no bits.
            capacity = blocks.capacity_of(step.request)
            total = samples * rounds.steps_per_round(samples, capacity, self._prefetch)
        before = rounds.samples_in_block(step.round_so_far[:-1], key)
        return Padding(before, total - before - samples)

    def _make_block(self, numbers: list[int]) -> None:
        steps = [self._steps[number] for number in numbers]
        first, last = steps[0].padding, steps[-1].padding
        assert first is not None
        assert last is not None
        request = blocks.join([step.request for step in steps], Padding(first.before, last.after))
        download = Download(self._connection, request, self._caller_id, may_derive=True)
        edges = itertools.accumulate((step.request.size for step in steps), initial=0)
        block = _Block(
            {n: slice(*rows) for n, rows in zip(numbers, itertools.pairwise(edges), strict=True)},
            self._connection.limits,
            download.fetched,
            [self._queue.make_task(self._connection, work) for work in download.piece_fetchers()],
        )
        for step in steps:
            step.block = block

    def _wait(self, block: _Block) -> None:
        began = time.perf_counter()
        try:
            self._queue.wait(block.tasks)
        finally:
            self.seconds_waiting += time.perf_counter() - began

    def _drop_if_failed_earlier(self, step: int) -> None:
        """A download that failed while nobody waited gets a new try, since the cause may be gone.

        A refusal is final, so that is kept for the trainer to see.
        """
        block = self._steps[step].block if step in self._steps else None
        if block and (error := block.error):
            is_refusal = isinstance(error, InvalidInput) and not isinstance(error, OutOfMemory)
            if not is_refusal:
                for other in self._steps_of(block):
                    other.block = None

    def _steps_of(self, block: _Block) -> list[_ComingStep]:
        return [step for step in self._steps.values() if step.block is block]

    def _reset_and_should_retry(self, block: _Block, error: Exception) -> bool:
        """Drop a download that has failed. Returns whether trying again at once can help."""
        if self._is_closed or not block.error:  # After a timeout, the calls go on.
            return False
        # Any other error may be caused by one step's input. Alone, only that step will fail.
        is_about_server = isinstance(error, Unavailable | ModelMismatch | Unauthenticated)
        for step in self._steps_of(block):
            step.goes_alone |= not is_about_server
            step.block = None
        if not is_about_server and len(block.rows) > 1:
            return True
        was_too_large = isinstance(error, TooLarge)
        return was_too_large and server_info.limits_have_changed(self._connection, block.limits)


def _out_of_memory_as_busy(error: Exception) -> Exception:
    """A full GPU may have room again soon, so that is not the fault of the step's input."""
    return Busy(f"{error}; `next` tries again") if isinstance(error, OutOfMemory) else error
