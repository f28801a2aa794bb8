"""Threads that stay a moment for more work, since a new one is slow to start and to allocate.

Unlike an executor's they are daemons, which never delay an exit, and an idle process has none.
"""

import queue
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

_LINGER_S = 0.25

Job = Callable[[], None]

_idle: deque[queue.SimpleQueue[Job]] = deque()  # each idle thread's inbox


def start(job: Job) -> None:
    try:
        _idle.pop().put(job)
    except IndexError:
        inbox: queue.SimpleQueue[Job] = queue.SimpleQueue()
        inbox.put(job)
        threading.Thread(target=_serve, args=(inbox,), name="ddpm-prep call", daemon=True).start()


def _serve(inbox: queue.SimpleQueue[Job]) -> None:
    while job := _next_job(inbox):
        job()
        del job  # An idle thread must keep nothing alive.
        _idle.append(inbox)


def _next_job(inbox: queue.SimpleQueue[Job]) -> Job | None:
    with suppress(queue.Empty):
        return inbox.get(timeout=_LINGER_S)
    try:
        _idle.remove(inbox)
    except ValueError:  # It was chosen just now.
        return inbox.get()
    return None
