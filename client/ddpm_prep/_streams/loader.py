"""The stream of `Client.prepare_each`, over the trainer's own loader.

Three things describe it. Its position (epochs/position.py) is how far the trainer has got, and
is what gets saved. Its reader (epochs/reading.py) is some items further on. `_LastCall` decides
what the next call of `next` or `iter` does.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from enum import Enum, auto
from itertools import repeat
from typing import Any, Protocol

from ddpm_prep._batches.batch import Batch
from ddpm_prep._batches.request import BatchRequest
from ddpm_prep._streams import migrations, ranks, rounds, under_accelerate
from ddpm_prep._streams.cursor import Cursor, Progress
from ddpm_prep._streams.epochs import choosing
from ddpm_prep._streams.epochs.base import Epochs
from ddpm_prep._streams.epochs.by_own_state import EpochsByOwnState
from ddpm_prep._streams.epochs.position import EpochStage, LoaderPosition, ResumesBy
from ddpm_prep._streams.epochs.reading import SERVER_ERRORS, EpochReader, IteratorState
from ddpm_prep._streams.prefetch import Prefetcher
from ddpm_prep._streams.ranks import Share
from ddpm_prep.errors import Error, InvalidInput


class RequestMaker(Protocol):
    """Turns an item into the keywords of `prepare`, and those into a request."""

    identity: dict[str, Any]

    def arguments(self, item: Any) -> Mapping[str, Any]: ...

    def request(self, arguments: Mapping[str, Any], step: int) -> BatchRequest: ...


class _LastCall(Enum):
    """How the last call of `next` ended."""

    # There was none yet, or the server failed. `next` and a new loop both try the same item.
    GAVE_NOTHING = auto()
    # If `iter` comes next, the trainer has broken out of its loop, so a new epoch starts.
    GAVE_BATCH = auto()
    # A new loop starts a new epoch here too. `next` goes past the failed item, but a state that is
    # saved now would try it again.
    RAISED_ITEM_ERROR = auto()
    # Every thread in the loop now gets StopIteration, until a new loop begins.
    ENDED_EPOCH = auto()


class LoaderStream(Cursor):
    """A batch for each item of a loader, fetched ahead. Each loop over it is one epoch.

    An item's own error arrives in its turn, and `next` then goes on to the following item. After
    any other error, `next` or a new loop tries the same item again.
    """

    _KIND = "prepare_each"
    _HAS_SERVER = True
    _ahead: Prefetcher

    def __init__(
        self, ahead: Prefetcher, loader: Any, share: Share, request_maker: RequestMaker
    ) -> None:
        super().__init__(ahead, 0, share)
        self._loader, self._request_maker = loader, request_maker
        self._epochs = choosing.epochs_for(loader, share)
        self._position = self._epochs.before_epoch(0)
        self._reader = EpochReader(self._epochs, self._position)
        self._last_call = _LastCall.GAVE_NOTHING
        self._has_read = False
        self._loop: Callable[[], _Loop | None] = lambda: None  # a weak reference to the last one
        # A flag that C code sets before `next` runs any Python, and that `next` clears at its end.
        # If it is still set, Ctrl-C ended that call. It is a list so that `append` can set it.
        self._next_in_progress: list[None] = []

    @property
    def epoch(self) -> int:
        """The epoch in progress, or else the next, counted from 0."""
        position: LoaderPosition = self._trainers_progress()["position"]
        return position.epoch

    @property
    def sampler(self) -> Any:
        """The loader's. Trainers look here, and in `batch_sampler`, to call `set_epoch`."""
        return self._loader.sampler

    @property
    def batch_sampler(self) -> Any:
        return self._loader.batch_sampler

    def __iter__(self) -> Iterator[Batch]:
        self._begin_loop()
        with self._lock:
            loop = self._loop()
            if loop is None or not loop.is_running_in_another_thread:
                if not (self._next_in_progress or self._undelivered):
                    self._leave_last_loop()
                loop = _Loop(self._next, self._next_in_progress)
                self._loop = weakref.ref(loop)
        # `map` notes each call in `_next_in_progress` before any Python code runs, so that even the
        # earliest Ctrl-C is not mistaken for `break`. Unlike a generator, it survives an error.
        return map(loop.answer, map(self._next_in_progress.append, repeat(None)))

    def __len__(self) -> int:
        """The items of a whole epoch."""
        return len(self._loader)

    def close(self) -> None:
        """Cancel the calls in flight, and end the workers that the stream has started."""
        super().close()
        self._reader.close()
        if self._epochs.RESUMES_BY is ResumesBy.INDICES:
            self._epochs.stop_workers(None)

    def _leave_last_loop(self) -> None:
        was_left_early = self._last_call in (_LastCall.GAVE_BATCH, _LastCall.RAISED_ITEM_ERROR)
        if self._last_call is _LastCall.ENDED_EPOCH:
            self._last_call = _LastCall.GAVE_NOTHING
        elif self._can_restart and (was_left_early or self._has_reported_dead_loader):
            self._move(
                self._step, self._start_of_next_epoch(self._position), _LastCall.GAVE_NOTHING
            )

    def _take(self) -> Batch | None:
        self._check_open()
        if self._last_call is _LastCall.ENDED_EPOCH:
            return None
        if self._last_call is _LastCall.RAISED_ITEM_ERROR:
            self._move(self._step + 1, self._position_after_item(), _LastCall.GAVE_NOTHING)
        self._last_call = _LastCall.GAVE_NOTHING

        batch = None if self._position.stage is EpochStage.AFTER_LAST_ITEM else self._fetch()
        if batch is None:
            self._reader.check_is_alive()
            self._move(self._step, self._start_of_next_epoch(self._position), _LastCall.ENDED_EPOCH)
            return None

        batch.step, batch.item = self._step, self._reader.pending[self._step].item
        position, outcome = self._position_after_item(), _LastCall.GAVE_BATCH
        under_accelerate.note_item(self._loader, position.stage is EpochStage.AFTER_LAST_ITEM)
        if self._lightning and self._lightning.is_asking_for_its_last_batch and self._can_restart:
            position, outcome = self._start_of_next_epoch(position), _LastCall.GAVE_NOTHING
        self._move(self._step + 1, position, outcome)
        return batch

    def _move(self, step: int, position: LoaderPosition, outcome: _LastCall) -> None:
        """Change everything at once. The last lines have no call, so Ctrl-C cannot split them."""
        reader = self._reader
        if position.stage is EpochStage.BEFORE_EPOCH:
            reader = EpochReader(self._epochs, position)
            self._reader.close()
            self._ahead.clear()
        elif step > self._step:
            del reader.pending[self._step]
        self._step, self._position, self._reader, self._last_call = step, position, reader, outcome

    def _position_after_item(self) -> LoaderPosition:
        reader = self._reader
        if reader.state is IteratorState.EXHAUSTED and len(reader.pending) == 1:
            position = self._epochs.before_epoch(self._position.epoch)
            return replace(position, stage=EpochStage.AFTER_LAST_ITEM)
        return reader.pending[self._step].position_after

    def _start_of_next_epoch(self, position: LoaderPosition) -> LoaderPosition:
        under_accelerate.note_end_of_epoch(self._loader)
        if position.stage is EpochStage.AFTER_LAST_ITEM:
            return replace(position, epoch=position.epoch + 1, stage=EpochStage.BEFORE_EPOCH)
        return self._epochs.before_epoch(position.epoch + 1)

    def _fetch(self) -> Batch | None:
        """This step's batch, or None if the loader has ended. Raises the item's own error."""
        pending = self._reader.pending
        try:
            batch = self._ahead.take(self._step, self._request_of)
        except InvalidInput as error:
            # The loader could not resume, or the server failed it. Neither is this item's fault.
            if self._step not in pending or isinstance(error, SERVER_ERRORS):
                raise
            self._ahead.drop_download(self._step)
            batch, pending[self._step].error = None, error
        except KeyboardInterrupt:
            self._reader.note_interrupt()
            raise
        if self._step in pending and (failure := pending[self._step].error):
            self._last_call = _LastCall.RAISED_ITEM_ERROR
            raise failure
        return batch

    def _request_of(self, step: int) -> BatchRequest | None:
        """The prefetcher calls this for each coming step.

        It returns None past the end of the epoch, and for an item that failed.
        """
        if step not in self._reader.pending:
            self._check_open()
            self._has_read = True
            self._reader.read(step)
        pending = self._reader.pending.get(step)
        if pending is None or pending.error:
            return None
        try:
            if pending.arguments is None:
                pending.arguments = self._request_maker.arguments(pending.item)
        except SERVER_ERRORS:
            raise
        except StopIteration:  # Raised as it is, it would pass for the end of the epoch.
            pending.error = InvalidInput("arguments raised StopIteration")
            return None
        except Exception as error:
            pending.error = error
            return None
        try:
            pending.request = pending.request or self._request_maker.request(
                pending.arguments, step
            )
        except Exception as error:  # A lazy array, say, may fail only now that it is read.
            if isinstance(error, Error) and not isinstance(error, InvalidInput):
                raise  # The server was asked about its model, and failed.
            pending.error = error
        return pending.request

    @property
    def _can_restart(self) -> bool:
        """An iterator, such as a generator, has only one epoch. A new loop continues it."""
        return not isinstance(self._loader, Iterator)

    @property
    def _has_reported_dead_loader(self) -> bool:
        return self._reader.state is IteratorState.DEAD and not self._reader.pending

    def _progress(self) -> Progress:
        in_round = self._ahead.round_before(self._step)
        return {"step": self._step, "position": self._position, "round": in_round}

    def _write_progress(self, progress: Progress) -> dict[str, Any]:
        in_round = rounds.write(progress["round"])
        return {"step": progress["step"], **progress["position"].write(), "round": in_round}

    def _continue_replaced_stream(self, progress: Progress) -> None:
        earlier = progress["position"]
        epoch = earlier.epoch + (earlier.stage is not EpochStage.BEFORE_EPOCH)
        self._move(progress["step"], self._epochs.before_epoch(epoch), _LastCall.GAVE_NOTHING)

    def _identity(self) -> dict[str, Any]:
        return self._request_maker.identity | {
            "loader_is_stateful": choosing.is_stateful(self._loader)
        }

    def _load(self, state: Mapping[str, Any]) -> None:
        """The loader is not read yet. The next batch opens it at the saved position."""
        state = migrations.upgrade_prepare_each(state)
        self._check_identity(state)
        saved = self._epochs.for_this_rank(LoaderPosition.read(state))
        in_round = rounds.read(state.get("round"))
        self._check_fits_rank_and_loader(saved, is_format_2=state["format_version"] == 2)
        epochs: Epochs = self._epochs
        if saved.resumes_by is ResumesBy.OWN_STATE and epochs.RESUMES_BY is ResumesBy.INDICES:
            epochs = EpochsByOwnState(self._loader, epochs.share)  # format 2, for one epoch
        if saved.stage is not EpochStage.IN_EPOCH:
            self._epochs.restore(saved)
        self._reader.close()
        self._ahead.resume_round(state["step"], in_round)
        self._position, self._reader = saved, EpochReader(epochs, saved)
        self._last_call = _LastCall.GAVE_NOTHING
        self._next_in_progress.clear()

    def _check_fits_rank_and_loader(self, saved: LoaderPosition, is_format_2: bool) -> None:
        here = self._epochs.empty_position(saved.epoch)
        if saved.rank != here.rank and saved.is_split_like(here):
            # Noise depends on the step. A rank that had got further than the state would repeat it.
            if saved.length != here.length:
                raise InvalidInput(
                    f"cannot resume: the state is from rank {saved.rank}, whose loader has "
                    f"{saved.length} items, but rank {here.rank}'s has {here.length}, so their "
                    "steps differ; save and load a state on each rank"
                )
            is_in_step = here.length is not None or ranks.can_vote(self._epochs.share)
            if not (is_in_step or is_format_2):  # A state that a release accepted has to load.
                raise InvalidInput(
                    f"cannot resume: the state is from rank {saved.rank}, and neither a length nor "
                    f"a process group shows that rank {here.rank} was at the same step; save and "
                    "load a state on each rank"
                )
        if self._has_read and not (self._can_restart or choosing.is_stateful(self._loader)):
            raise InvalidInput(
                "cannot resume: items is an iterator that has been advanced; "
                "load the state into a stream over a new one"
            )


class _Loop:
    """One `for` loop over a stream. Once it has ended, it stays so."""

    def __init__(self, take: Callable[[], Batch], next_in_progress: list[None]) -> None:
        self._take, self._next_in_progress = take, next_in_progress
        self._thread = threading.get_ident()
        self._has_ended = False

    @property
    def is_running_in_another_thread(self) -> bool:
        return not self._has_ended and self._thread != threading.get_ident()

    def answer(self, _: None) -> Batch:
        try:
            if self._has_ended:
                raise StopIteration
            batch = self._take()
        except StopIteration:
            self._has_ended = True
            del self._next_in_progress[:]
            raise
        except Exception:
            del self._next_in_progress[:]
            raise
        del self._next_in_progress[
            :
        ]  # Unlike clear(), this is no call, so Ctrl-C cannot follow it.
        return batch
