"""What both kinds of stream share: the step, the prefetcher, the stats and the saved state."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, Protocol, TypeVar

from ddpm_prep._batches.batch import Batch
from ddpm_prep._core import rules
from ddpm_prep._streams.frameworks import Lightning
from ddpm_prep._transport.connection import check_process
from ddpm_prep.errors import Error, InvalidInput

STATE_FORMAT = 2
NO_DATALOADER = "iterate it directly in the main process, with no DataLoader"

_Self = TypeVar("_Self", bound="Cursor")


@dataclass(frozen=True)
class Stats:
    """Totals since the stream was made."""

    batches: int = 0
    seconds_waiting: float = 0.0  # for the server
    seconds_in_next: float = 0.0  # that, the trainer's own loader, and the client's work


class ReadAhead(Protocol):
    """What works on a stream's coming batches in the background."""

    seconds_waiting: float

    def clear(self) -> None:
        """Forget the batches that are under way."""

    def close(self) -> None:
        """Stop for good."""


class Cursor(ABC):
    """Fetching starts with the first `next`, and stops when the stream is closed or dropped."""

    _KIND: ClassVar[str]  # the method of Client that makes it

    def __init__(self, ahead: ReadAhead, step: int) -> None:
        self._step = step
        self._ahead = ahead
        self._lock = threading.Lock()
        self._closed = False
        self._lightning: Lightning | None = None
        self._trained: dict[str, Any] | None = None  # the progress before a batch that it holds
        self._adopted: object = None  # the state that it left unloaded
        self.stats = Stats()

    def state_dict(self) -> dict[str, Any]:
        """How far the trainer has got, whatever was fetched ahead, and what the stream is."""
        progress = self._trained or self._progress()
        return {"format_version": STATE_FORMAT, "kind": self._KIND, **progress, **self._identity()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state. One that is refused changes nothing."""
        check_process()
        version = state.get("format_version") if isinstance(state, Mapping) else None
        if version not in (1, STATE_FORMAT):
            raise InvalidInput(
                f"cannot resume: the state has format_version={rules.brief(version)}, "
                f"this release reads 1 and {STATE_FORMAT}; pass the result of stream.state_dict()"
            )
        if (kind := state.get("kind", "batches")) != self._KIND:
            raise InvalidInput(
                f"cannot resume: the state is from {rules.brief(kind)}, "
                f"this stream is from {self._KIND!r}"
            )
        step = rules.integer("the state's step", state.get("step"))
        with self._lock:
            self._load(state)
            self._ahead.clear()
            self._step, self._trained = step, None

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
        """The next batch, with the step moved past it. None at the end."""

    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """What a saved state must agree with."""

    @abstractmethod
    def _load(self, state: Mapping[str, Any]) -> None:
        """Refuse the state, or take from it all but the step."""

    def _progress(self) -> dict[str, Any]:
        return {"step": self._step}

    def _begin_loop(self) -> None:
        check_process()
        self._lightning = Lightning.find()
        state = self._lightning.unloaded_state(self) if self._lightning else None
        if state is not None and state is not self._adopted:  # It stays there for the whole fit.
            self.load_state_dict(state)
            self._adopted = state

    def _next(self) -> Batch:
        check_process()
        with self._lock:
            began, waited, batch = time.perf_counter(), self._ahead.seconds_waiting, None
            before = self._progress() if self._lightning and self._lightning.looks_ahead else None
            try:
                batch = self._take()
            finally:
                self.stats = Stats(
                    self.stats.batches + (batch is not None),
                    self.stats.seconds_waiting + self._ahead.seconds_waiting - waited,
                    self.stats.seconds_in_next + time.perf_counter() - began,
                )
            self._trained = None if batch is None else before
            if batch is None:
                raise StopIteration
            return batch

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
