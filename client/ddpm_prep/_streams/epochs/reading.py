"""Reads one epoch of the trainer's loader ahead of the trainer, through errors and Ctrl-C."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from ddpm_prep._batches.request import BatchRequest
from ddpm_prep._streams.epochs import checksums, workers
from ddpm_prep._streams.epochs.base import Epochs
from ddpm_prep._streams.epochs.position import EpochStage, LoaderPosition, ResumesBy
from ddpm_prep.errors import Error, ModelMismatch, OutOfMemory, Unauthenticated, Unavailable

# A loader or `arguments` may call the server itself. These errors are no fault of an item's.
SERVER_ERRORS = Unavailable, ModelMismatch, Unauthenticated, OutOfMemory


@dataclass
class PendingItem:
    """An item that was read, and that the trainer has yet to consume."""

    item: Any
    position_after: LoaderPosition
    error: Exception | None = None  # If set, the trainer gets this in place of a batch.
    arguments: Mapping[str, Any] | None = None
    request: BatchRequest | None = None


class IteratorState(Enum):
    UNOPENED = auto()
    OPEN = auto()
    INTERRUPTED = auto()  # It may have lost an item or its workers, so it has to be reopened.
    EXHAUSTED = auto()
    DEAD = auto()  # It stopped early because of an error, and the rest cannot be reached.


class EpochReader:
    def __init__(self, epochs: Epochs, position: LoaderPosition) -> None:
        self.epochs = epochs
        self.pending: dict[int, PendingItem] = {}  # by step
        self.state = IteratorState.UNOPENED
        self._position = position  # after the last item that was read
        self._iterator: Iterator[Any] | None = None
        self._received: list[Any] = []  # an item that is out of the iterator, but not yet pending
        self._failure: BaseException | None = None  # an error that may have ended the iterator
        # A generator, say, gives each item only once.
        is_iterator = isinstance(epochs.loader, Iterator)
        self._can_reopen = not is_iterator or epochs.RESUMES_BY is ResumesBy.OWN_STATE

    def read(self, step: int) -> None:
        """Add the loader's next item to `pending`, as that of `step`, unless it has no more."""
        try:
            self._read(step)
        except Exception as error:
            if not workers.have_died(error):
                raise
            self.epochs.stop_workers(self._iterator)
            self._read(step)  # with new workers

    def note_interrupt(self) -> None:
        """Ctrl-C came while the stream was busy. It may have ended the loader's workers too."""
        if self.state is IteratorState.OPEN and workers.count(self.epochs.loader):
            self.state = IteratorState.INTERRUPTED

    def check_is_alive(self) -> None:
        if self.state is IteratorState.DEAD:
            raise Error(
                f"the loader ended after {self._position.items} items because of an earlier "
                f"{type(self._failure).__name__}, so the rest of the epoch is missing. A generator "
                "cannot go on after an exception: catch errors inside it, or resume from a state"
            ) from self._failure

    def close(self) -> None:
        if self.state is IteratorState.INTERRUPTED:
            self.epochs.stop_workers(self._iterator)
        elif self.state is IteratorState.OPEN and self._can_reopen:
            self.state = IteratorState.INTERRUPTED  # in case Ctrl-C leaves this reader in use
            if not workers.are_kept(self.epochs.loader):
                workers.stop(None, self._iterator)
        self._iterator = None

    def _read(self, step: int) -> None:
        if self.state in (IteratorState.EXHAUSTED, IteratorState.DEAD):
            return
        if self.state is not IteratorState.OPEN:
            self._open()
        if self._can_reopen:
            self.state = IteratorState.INTERRUPTED  # until this method is through
        if not self._received:
            self._receive()
        if not self._received:
            self._end()
            return
        [item] = self._received
        error = item if isinstance(item, Exception) else None
        position = self.epochs.after_item(self._position, item)
        pending = PendingItem(item, position, error)
        # With several workers, one may die of an error while the others go on giving items.
        failure = error or (self._failure if workers.count(self.epochs.loader) > 1 else None)
        # There is no call from here on, so Ctrl-C cannot come between these lines.
        self.pending[step], self._position, self._received = pending, position, []
        self.state, self._failure = IteratorState.OPEN, failure

    def _open(self) -> None:
        if self.state is IteratorState.INTERRUPTED:
            self.epochs.stop_workers(self._iterator)
            iterator, position = self.epochs.reopen(self._position)
        elif self._position.stage is EpochStage.BEFORE_EPOCH:
            iterator, position = self.epochs.begin(self._position)
        else:
            iterator, position = self.epochs.resume(self._position)
        has_just_failed = position.checksums and position.checksums[-1] == checksums.FAILED
        self._failure = (
            Error("the loader failed while it was resuming") if has_just_failed else None
        )
        self._iterator, self._position, self._received = iterator, position, []
        self.state = IteratorState.OPEN

    def _receive(self) -> None:
        """Put the iterator's next item into `_received`, or the error that it raises instead."""
        if self._iterator is None:
            raise Error("the stream is closed")
        # With `item = next(iterator)`, Ctrl-C could come after the call and before the assignment.
        at_most_one = map(next, [self._iterator])
        try:
            self._received += at_most_one
        except Exception as error:
            self._failure = error
            if self._can_reopen and (workers.have_died(error) or isinstance(error, SERVER_ERRORS)):
                raise
            self._received = [error]
        except BaseException as interrupt:
            self._failure = interrupt
            raise

    def _end(self) -> None:
        if self._failure and not self.epochs.is_complete(self._position):
            self.state = IteratorState.DEAD
        else:
            self.state = IteratorState.EXHAUSTED
            self.epochs.finish()
