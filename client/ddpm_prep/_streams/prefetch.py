"""Fetches the orders of a stream's next steps in the background."""

import os
import time
import weakref
from collections.abc import Callable

from ddpm_prep._batches.assembly import Assembly
from ddpm_prep._batches.batch import Batch
from ddpm_prep._batches.order import Order
from ddpm_prep._transport import asking
from ddpm_prep._transport.connection import Connection
from ddpm_prep._transport.window import WIDTH, Task, Window
from ddpm_prep.errors import TooLarge


class Prefetcher:
    """Its threads hold no reference to it, so dropping it cancels their calls."""

    def __init__(self, connection: Connection, depth: int, exact: bool) -> None:
        """Unless `depth` is exact, batches of few pieces go further ahead, to fill the window."""
        self._connection, self._depth = connection, depth
        self._spare_calls = 0 if exact else WIDTH - 1
        self._caller_id = os.urandom(16).hex()  # Each stream takes its own turns at a model.
        self._limits = connection.limits  # those that the step in hand was cut for
        self.seconds_waiting = 0.0
        self._open()

    def _open(self) -> None:
        self._window = Window(self._connection, first_alone=True)
        self._ahead: dict[int, tuple[Assembly, list[Task]]] = {}
        self.close = weakref.finalize(self, self._window.close)

    def take(self, step: int, order_of: Callable[[int], Order | None]) -> Batch | None:
        """A step's batch, with the next ones under way. None, like its order, past the end.

        After any error or interrupt, the same call goes on from what has been done.
        """
        try:
            return self._take(step, order_of)
        except TooLarge:
            if not asking.are_outdated(self._connection, self._limits):
                raise
        self.clear()
        return self._take(step, order_of)

    def _take(self, step: int, order_of: Callable[[int], Order | None]) -> Batch | None:
        later, depth = step, self._depth
        while later <= step + depth and (later in self._ahead or self._start(later, order_of)):
            depth = self._depth + self._spare_calls // len(self._ahead[later][1])
            later += 1
        if step not in self._ahead:
            return None
        assembly, tasks = self._ahead[step]
        self._limits = assembly.limits
        began = time.perf_counter()
        try:
            self._window.wait(tasks)
        finally:
            self.seconds_waiting += time.perf_counter() - began
            if any(task.done.done() and task.done.exception() for task in tasks):
                del self._ahead[step]
        batch = assembly.finish()
        del self._ahead[step]
        return batch

    def forget(self, step: int) -> None:
        self._ahead.pop(step, None)

    def clear(self) -> None:
        """Cancel and forget every step. A prefetcher that was closed stays so."""
        if self._ahead and self.close.alive:
            self.close()
            self._open()

    def _start(self, step: int, order_of: Callable[[int], Order | None]) -> bool:
        if order := order_of(step):
            assembly = Assembly(self._connection, order, self._caller_id)
            self._ahead[step] = assembly, [self._window.submit(work) for work in assembly.works()]
        return order is not None
