"""What every kind of stream shares: its step, handing over a batch, and saving and loading."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn, Protocol, TypeVar

from ddpm_prep._batches.batch import Batch
from ddpm_prep._core import rules
from ddpm_prep._streams import migrations
from ddpm_prep._streams.ranks import Share
from ddpm_prep._streams.stats import Stats, Stopwatch
from ddpm_prep._streams.under_lightning import Lightning
from ddpm_prep._transport.connection import check_process
from ddpm_prep.errors import Error, InvalidInput

NO_DATALOADER = "iterate it directly in the main process, with no DataLoader"

_Self = TypeVar("_Self", bound="Cursor")

Progress = dict[str, Any]  # how far a stream has got: its step, and whatever a subclass adds
_Taken = tuple[Batch | None, Progress]  # a result of `_take`, and the progress from before it


class ReadAhead(Protocol):
    """What works on a stream's coming batches in the background."""

    seconds_waiting: float

    def clear(self) -> None:
        """Forget the batches that are under way."""

    def close(self) -> None:
        """Stop for good."""


class Cursor(ABC):
    """The base of every stream. Fetching starts with the first `next`.

    A subclass implements `_take`, `_identity` and `_load`. Its `__iter__` calls `_begin_loop`, and
    it gives out batches through `_next`.
    """

    _KIND: ClassVar[str]  # the name of the function that makes this kind of stream
    _HAS_SERVER: ClassVar[bool] = False

    def __init__(self, ahead: ReadAhead, step: int, share: Share | None = None) -> None:
        self._step = step  # that of the next batch
        self._ahead = ahead
        self._share = share
        self._lock = threading.Lock()
        self._closed = False
        self._stopwatch = Stopwatch(warns=self._HAS_SERVER)
        self._loaded_state: object = None  # the last argument of load_state_dict
        self._lightning: Lightning | None = None  # if its Trainer runs the current loop
        self._lightning_error: Error | None = None  # from `iter`, for `next` to raise

        # In two cases the stream has moved past a batch that nobody has trained on. A saved state
        # must not count that batch, so the progress from before it is kept.
        # 1. Ctrl-C came just before `next` returned. The following `next` returns the batch.
        self._undelivered: _Taken | None = None
        # 2. Lightning keeps one batch in reserve when a stream has no length.
        self._reserve: _Taken | None = None

    @property
    def stats(self) -> Stats:
        return self._stopwatch.stats

    def state_dict(self) -> dict[str, Any]:
        """How far the trainer has got, whatever was fetched ahead, and what the stream is."""
        header = {"format_version": migrations.STATE_FORMAT, "kind": self._KIND}
        return header | self._write_progress(self._trainers_progress()) | self._identity()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state. One that is refused changes nothing."""
        check_process()
        migrations.check_format(state)
        if (kind := state.get("kind", "batches")) != self._KIND:
            raise InvalidInput(
                f"cannot resume: the state is from {rules.brief(kind)}, "
                f"this stream is from {self._KIND!r}"
            )
        step = rules.integer("the state's step", state.get("step"))
        with self._lock:
            self._load(state)
            self._ahead.clear()
            self._step, self._loaded_state = step, state
            self._undelivered = self._reserve = None

    def close(self) -> None:
        """Cancel the calls in flight. `state_dict` still works afterwards."""
        self._closed = True
        self._ahead.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getitem__(self, _: object) -> NoReturn:
        raise Error(f"a stream cannot be indexed; {NO_DATALOADER}")

    def __bool__(self) -> bool:
        return True

    @abstractmethod
    def _take(self) -> Batch | None:
        """The next batch, or None at the end.

        It moves the step past the batch as its very last act, with no call after that. Python
        raises KeyboardInterrupt only at calls and loops, so Ctrl-C then cannot lose the batch.
        """

    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """The settings that a saved state must agree with."""

    @abstractmethod
    def _load(self, state: Mapping[str, Any]) -> None:
        """Raise if the state does not fit. Else take from it everything but the step."""

    def _progress(self) -> Progress:
        """This runs before every batch, so costly work belongs in `_write_progress`."""
        return {"step": self._step}

    def _write_progress(self, progress: Progress) -> dict[str, Any]:
        """The keys that `progress` adds to a saved state."""
        return progress

    def _continue_replaced_stream(self, progress: Progress) -> None:
        """Go on after another stream with the same seed, which this one replaces."""
        self._step = progress["step"]

    def _trainers_progress(self) -> Progress:
        untrained = self._reserve or self._undelivered
        return untrained[1] if untrained else self._progress()

    def _begin_loop(self) -> None:
        check_process()
        self._stopwatch.pause()
        if self._reserve and self._lightning and not self._lightning.has_trained:
            # Lightning began a loop only to begin another, and has thrown its reserve away.
            self._undelivered, self._reserve = self._reserve, None
        self._lightning_error = None
        try:
            self._lightning = Lightning.find(self)
            if self._lightning:
                self._start_where_lightning_is(self._lightning)
        except Error as error:
            # Raised from `iter`, it would be hidden by another in Lightning's own clean-up.
            self._lightning_error = error

    def _start_where_lightning_is(self, lightning: Lightning) -> None:
        if (state := lightning.state_to_load()) is not None:
            self.load_state_dict(state)
        earlier = lightning.progress_of_replaced_stream(self._identity())
        if earlier and earlier["step"] > self._step and self._loaded_state is None:
            self._continue_replaced_stream(earlier)

    def _next(self) -> Batch:
        """Return the next batch, or else keep it: an exception at any point loses nothing."""
        taken = None
        try:
            check_process()
            self._catch_up_with_lightning()
            with self._lock:
                taken, self._undelivered = self._undelivered, None
                if taken is None:
                    if self._share:
                        self._share.check_is_current()
                    self._stopwatch.start(self._ahead.seconds_waiting)
                    before = self._progress()
                    try:
                        taken = self._take(), before
                    finally:
                        has_batch = taken is not None and taken[0] is not None
                        self._stopwatch.stop(self._ahead.seconds_waiting, has_batch)
                if self._lightning:
                    self._lightning.note_progress(self._progress())
                    is_reserve = taken[0] is not None and self._lightning.keeps_a_reserve
                    self._reserve = taken if is_reserve else None
        except BaseException:
            if taken is not None:
                self._undelivered = taken
            raise
        if taken[0] is None:
            raise StopIteration
        return taken[0]

    def _catch_up_with_lightning(self) -> None:
        """Lightning may read its checkpoint after the loop has begun, so look again."""
        if self._lightning_error:
            raise self._lightning_error
        if self._lightning and self._lightning.is_about_to_train_first_batch:
            state = self._lightning.state_to_load()
            if state is not None and state is not self._loaded_state:
                self._lightning.check_has_no_reserve()
                self.load_state_dict(state)
            if self._loaded_state is None and self._step == 0:
                self._lightning.check_is_not_resuming()
            self._lightning.note_training(self._identity())

    def _check_open(self) -> None:
        if self._closed:
            raise Error("the stream is closed")

    def _check_identity(self, state: Mapping[str, Any], remedy: str = "") -> None:
        differences = []
        for name, value in self._identity().items():
            saved = state.get(name, "(missing)")
            if (list(saved) if isinstance(saved, tuple) else saved) != value:
                differences.append(
                    f"the state has {name}={rules.brief(saved)}, this stream has {name}={value!r}"
                )
        if differences:
            raise InvalidInput("cannot resume: " + "; ".join(differences) + remedy)
