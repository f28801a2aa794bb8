"""Runs all gRPC calls in background threads, while the user's thread waits and keeps the timeout.

This is what makes Ctrl-C safe. Python raises KeyboardInterrupt in the user's thread almost
anywhere, and if that is inside gRPC, a Future or a threading.Condition, their lock can stay held
for good. So the user's thread only sets attributes, puts tasks on a SimpleQueue and waits on a
plain lock. Each of those either happens whole or not at all.
"""

from __future__ import annotations

import _thread
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from ddpm_prep._transport import timeouts
from ddpm_prep._transport.calls import Heartbeat, Sender
from ddpm_prep._transport.connection import Connection, check_process, in_forked_child
from ddpm_prep.errors import Error

T = TypeVar("T")

CALLS_IN_FLIGHT = 4  # enough to keep the network and both ends busy
_TICK_S = 0.25  # how often a waiting thread checks its timeout


class Task(Generic[T]):
    """Work that makes calls. It runs once, even if it was queued twice around an interrupt."""

    result: T

    def __init__(self, work: Callable[[Sender], T], sender: Sender) -> None:
        self.sender = sender
        self.error: Exception | None = None
        self.is_queued = self.is_finished = False
        self.starts_after: threading.Event | None = None
        self.finished = threading.Event()  # for other background threads to wait on
        self._work = [work]  # Whichever thread pops it runs it.
        self._held_until_finished = threading.Lock()  # for the user's thread to wait on
        self._held_until_finished.acquire()

    def run(self) -> None:
        try:
            work = self._work.pop()
        except IndexError:
            return
        try:
            if self.starts_after:
                self.starts_after.wait()
            self.result = work(self.sender)
        except Error as error:  # Its frames would keep the batch's memory alive, in a cycle.
            self.error = error.with_traceback(None)
        except Exception as error:
            self.error = error
        del work
        self.sender.heartbeat.beat()
        self.is_finished = True
        self.finished.set()
        self._held_until_finished.release()

    def wait(self, seconds: float) -> None:
        self._held_until_finished.acquire(timeout=seconds)


class TaskQueue:
    """Starts tasks in order, a few at a time. Closing or dropping it cancels them.

    With `first_alone`, the other tasks start only once the first has ended. A stream uses that so
    that its later steps cannot delay its first.
    """

    def __init__(self, *, first_alone: bool = False) -> None:
        self._waiting: queue.SimpleQueue[Task[Any] | None] = queue.SimpleQueue()
        self._unfinished: list[Task[Any]] = []
        self._threads = 0
        self._heartbeat = Heartbeat()
        self._first_alone = first_alone
        # The `finished` events of the first task that was submitted, and of the latest.
        self._first: threading.Event | None = None
        self._latest: threading.Event | None = None
        # The threads hold no reference to this object, or it could never be dropped.
        self.close: Any = weakref.finalize(self, _stop, self._waiting, self._unfinished)
        self.close.atexit = False  # An exit handler may still make calls.

    def make_task(self, connection: Connection, work: Callable[[Sender], T]) -> Task[T]:
        return Task(work, Sender(connection, self._heartbeat))

    def submit(self, task: Task[Any]) -> None:
        """Queue the task, unless that has been done."""
        if task.is_queued:
            return
        self.forget_finished()
        self._unfinished.append(task)
        if self._threads < min(len(self._unfinished), CALLS_IN_FLIGHT):
            _start_thread(_work, self._waiting)
            self._threads += 1
        if self._first_alone and self._first is not task.finished:
            task.starts_after = self._first
        if self._latest is not task.finished:
            task.sender.earlier_task = self._latest
        self._waiting.put(task)
        self._first, self._latest = self._first or task.finished, task.finished
        task.is_queued = True

    def forget_finished(self) -> None:
        """A task refers to its connection, which an idle queue must not keep alive."""
        self._unfinished[:] = [task for task in self._unfinished if not task.is_finished]

    def wait(self, tasks: Iterable[Task[Any]]) -> None:
        """Wait for the tasks, and raise the first one's error.

        The timeout starts now, and again whenever any task here gets further. So work that was sent
        ahead is not late before somebody needs it. A timeout cancels nothing.
        """
        waited, beats = 0.0, self._heartbeat.count
        for task in tasks:
            timeout = task.sender.connection.timeout
            while not task.is_finished:
                if not self.close.alive:
                    raise Error("the call was cancelled")
                if waited >= timeout:
                    raise self._timeout_error(task, waited)
                tick, began = min(_TICK_S, timeout - waited), time.monotonic()
                task.wait(tick)
                # If this process was suspended, as by Ctrl-Z, that time does not count.
                waited += min(time.monotonic() - began, 2 * tick)
                if beats != self._heartbeat.count:
                    waited, beats = 0.0, self._heartbeat.count
            if task.error:
                raise task.error

    def _timeout_error(self, awaited: Task[Any], waited: float) -> Exception:
        """Explaining a timeout takes a call, so that too is done in the background."""
        oldest = next((task for task in self._unfinished if not task.is_finished), awaited).sender
        sender = Sender(oldest.connection, Heartbeat())
        explaining = Task(lambda _: timeouts.explain(oldest, waited), sender)
        _start_thread(explaining.run)
        while not explaining.is_finished:
            explaining.wait(_TICK_S)
        return explaining.error or explaining.result


def run_all(connection: Connection, works: Iterable[Callable[[Sender], T]]) -> list[T]:
    """Do all the work now, a few calls at a time. After an error or Ctrl-C the rest is dropped."""
    check_process()
    try:
        task_queue: TaskQueue = connection.idle_queues.pop()
    except IndexError:
        task_queue = TaskQueue()
    try:
        tasks = [task_queue.make_task(connection, work) for work in works]
        for task in tasks:
            task_queue.submit(task)
        task_queue.wait(tasks)
    except BaseException:
        task_queue.close()
        raise
    task_queue.forget_finished()
    connection.idle_queues.append(task_queue)
    return [task.result for task in tasks]


def run(connection: Connection, work: Callable[[Sender], T]) -> T:
    return run_all(connection, [work])[0]


def _work(waiting: queue.SimpleQueue[Task[Any] | None]) -> None:
    while task := waiting.get():
        task.run()
        del task  # An idle thread must keep neither a batch nor the connection alive.
    waiting.put(None)  # The next thread has to end too.


def _stop(waiting: queue.SimpleQueue[Task[Any] | None], unfinished: list[Task[Any]]) -> None:
    if in_forked_child():  # It has the objects, but not the threads.
        return
    senders = [task.sender for task in unfinished if not task.is_finished]
    for sender in senders:
        sender.is_cancelled = True
    waiting.put(None)
    if senders:
        with suppress(RuntimeError):  # Python starts no thread once it is exiting.
            _start_thread(_cancel, senders)


def _cancel(senders: list[Sender]) -> None:
    for sender in senders:
        sender.cancel()


def _start_thread(target: Callable[..., None], *arguments: object) -> None:
    """Thread.start waits on a Condition, so a throwaway thread calls it."""

    def start() -> None:
        threading.Thread(target=target, args=arguments, name="ddpm-prep", daemon=True).start()

    _thread.start_new_thread(start, ())
