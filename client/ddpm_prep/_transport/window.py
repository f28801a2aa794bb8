"""Runs a few calls at once in the background, and times the wait for them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from ddpm_prep._transport import threads
from ddpm_prep._transport.calls import Caller
from ddpm_prep._transport.connection import Connection, in_forked_child
from ddpm_prep.errors import Error

WIDTH = 4  # calls in flight: enough to keep the network and both ends busy

Work = Callable[[Caller], None]


@dataclass(eq=False)
class Task:
    work: Work | None
    caller: Caller
    done: Future[None] = field(default_factory=Future)


class Window:
    """Work starts in the order given."""

    def __init__(self, connection: Connection, *, first_alone: bool = False) -> None:
        """With `first_alone`, no later call can take a model's turn from the first."""
        self._connection = connection
        self._width = 1 if first_alone else WIDTH
        self._queued: deque[Task] = deque()
        self._running: list[Task] = []
        self._latest: Future[None] | None = None
        self._progress_at = 0.0
        self._closed = False
        self._lock = threading.RLock()  # A finalizer may close the window at any moment.

    def submit(self, work: Work) -> Task:
        task = Task(work, Caller(self._connection, in_background=True, after=self._latest))
        with self._lock:
            if self._closed:
                raise Error("the call was cancelled")
            self._latest = task.done
            self._queued.append(task)
        self._start_threads()
        return task

    def wait(self, tasks: Iterable[Task]) -> None:
        """The timeout counts from now, and afresh whenever any work here gets further.

        So no work is late merely because it was sent ahead, and a timeout cancels nothing.
        """
        began = time.monotonic()
        for task in tasks:
            while not task.done.done():
                if not self._running:
                    self._start_threads()
                callers = [running.caller for running in self._running.copy()] or [task.caller]
                since = max(began, self._progress_at, *(caller.progress_at for caller in callers))
                waited = time.monotonic() - since
                if waited >= self._connection.timeout:
                    raise callers[0].timed_out(waited)
                wait([task.done], min(self._connection.timeout - waited, 3600))
            task.done.result()

    def close(self) -> None:
        """Cancel all work. Whoever waits for it gets an error."""
        if in_forked_child():  # which has the lock but not the threads
            return
        with self._lock:
            self._closed = True
            for task in self._running:
                task.caller.cancel()
            while self._queued:
                self._queued.pop().done.set_exception(Error("the call was cancelled"))

    def _start_threads(self) -> None:
        """A thread claims its own work, so none is lost if starting it is interrupted."""
        with self._lock:
            wanted = min(len(self._queued), self._width - len(self._running))
        for _ in range(wanted):
            threads.start(self._work)

    def _work(self) -> None:
        while task := self._claim():
            work, task.work = task.work, None  # A finished task must hold no batch.
            try:
                assert work
                work(task.caller)
                self._progress_at = time.monotonic()
                task.done.set_result(None)
            except Exception as error:
                # Once nobody waits, its frames would only hold the batch, in a reference cycle.
                task.done.set_exception(Error("the call was cancelled") if self._closed else error)
            with self._lock:
                self._running.remove(task)
                was_alone, self._width = self._width < WIDTH, WIDTH
            if was_alone:
                self._start_threads()

    def _claim(self) -> Task | None:
        with self._lock:
            if not self._queued or len(self._running) >= self._width:
                return None
            self._running.append(task := self._queued.popleft())
            return task


def run_all(connection: Connection, works: Iterable[Work]) -> None:
    window = Window(connection)
    try:
        window.wait([window.submit(work) for work in works])
    finally:
        window.close()
