"""The stream of `Client.prepare_each`, over the trainer's own loader."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from ddpm_prep._batches.batch import Batch
from ddpm_prep._batches.order import Order
from ddpm_prep._streams import frameworks
from ddpm_prep._streams.cursor import Cursor
from ddpm_prep._streams.epochs import Epochs, Place
from ddpm_prep._streams.prefetch import Prefetcher
from ddpm_prep.errors import InvalidInput


class Reader(Protocol):
    """Turns items into orders."""

    identity: dict[str, Any]

    def arguments(self, item: Any) -> Mapping[str, Any]: ...

    def order(self, arguments: Mapping[str, Any], step: int) -> Order: ...


@dataclass
class _Pulled:
    """An item that the trainer has yet to consume, or the error in its place."""

    item: Any = None
    arguments: Mapping[str, Any] | None = None
    order: Order | None = None
    loader_state: Any = None
    error: Exception | None = None
    is_reported: bool = False


class LoaderStream(Cursor):
    """A batch for each item of a loader, fetched ahead. Each loop over it is one epoch.

    An item's own error arrives in its turn, and `next` then goes on to the following item. After
    any other error, `next` or a new loop tries the same item again.
    """

    _KIND = "prepare_each"
    _ahead: Prefetcher

    def __init__(self, ahead: Prefetcher, epochs: Epochs, reader: Reader) -> None:
        super().__init__(ahead, 0)
        self._epochs, self._reader = epochs, reader
        self._go_to(epochs.start_of(0))

    def _go_to(self, place: Place) -> None:
        """Drop all that was pulled ahead. The next batch opens the loader at `place`."""
        self._ahead.clear()
        self._place = place
        self._iterator: Iterator[Any] | None = None
        self._pulled: dict[int, _Pulled] = {}  # by step
        self._is_exhausted = False
        self._loop_goes_on = True  # whether a new loop continues this epoch

    @property
    def epoch(self) -> int:
        """The epoch in progress, or else the next, counted from 0."""
        return self._place.epoch

    @property
    def sampler(self) -> Any:
        """The loader's. Trainers look here, and in `batch_sampler`, to call `set_epoch`."""
        return self._epochs.loader.sampler

    @property
    def batch_sampler(self) -> Any:
        return self._epochs.loader.batch_sampler

    def __iter__(self) -> Iterator[Batch]:
        self._begin_loop()
        with self._lock:
            if self._epochs.restarts and not self._loop_goes_on:
                self._end_epoch()
        return _Loop(self._next)

    def __len__(self) -> int:
        """The items of a whole epoch."""
        return len(self._epochs.loader)

    def close(self) -> None:
        """Cancel the calls in flight, and drop the loader's iterator, which ends its workers."""
        super().close()
        self._iterator = None

    def _take(self) -> Batch | None:
        self._check_open()
        self._loop_goes_on = True
        if self._step in self._pulled and self._pulled[self._step].is_reported:
            self._consume()
        if self._iterator is None and not self._place.ending:
            self._go_to(self._place)
            self._iterator, self._place = self._epochs.open(self._place)
        batch = None if self._place.ending else self._fetch()
        if batch is None:
            self._end_epoch()
            return None
        batch.step, batch.item = self._step, self._pulled[self._step].item
        self._consume()
        self._loop_goes_on = False
        frameworks.tell_accelerate_of_item(self._epochs.loader, self._place.ending)
        if self._lightning and self._lightning.wants_its_last_batch and self._epochs.restarts:
            self._end_epoch()
        return batch

    def _fetch(self) -> Batch | None:
        """This step's batch or its item's error. None if the loader has ended."""
        try:
            batch = self._ahead.take(self._step, self._order_of)
        except InvalidInput as error:
            self._ahead.forget(self._step)
            batch, self._pulled[self._step].error = None, error
        pulled = self._pulled.get(self._step)
        if pulled and pulled.error:
            pulled.is_reported, self._loop_goes_on = True, False
            raise pulled.error
        return batch

    def _order_of(self, step: int) -> Order | None:
        """None past the end, and for an item that failed. Nothing is pulled beyond that one."""
        if step not in self._pulled and not self._is_exhausted:
            self._pull(step)
        pulled = self._pulled.get(step)
        if pulled is None or pulled.error:
            return None
        try:
            if pulled.arguments is None:
                pulled.arguments = self._reader.arguments(pulled.item)
        except Exception as error:
            # Raised as it is, a StopIteration would pass for the end of the epoch.
            stopped = isinstance(error, StopIteration)
            pulled.error = InvalidInput("arguments raised StopIteration") if stopped else error
            return None
        try:  # This may ask the server, whose absence is no fault of the item's.
            pulled.order = pulled.order or self._reader.order(pulled.arguments, step)
        except InvalidInput as error:
            pulled.error = error
        return pulled.order

    def _pull(self, step: int) -> None:
        iterator, pulled = self._iterator, _Pulled()
        self._check_open()
        assert iterator is not None
        if self._epochs.restarts:
            self._iterator = None  # Ctrl-C can cost it an item or end it, so it is then reopened.
        try:
            pulled.item = next(iterator)
        except StopIteration:
            self._is_exhausted = True
        except Exception as error:
            pulled.error = error
        if not self._is_exhausted:
            pulled.loader_state = self._epochs.own_state()
            self._pulled[step] = pulled
        self._iterator = iterator

    def _consume(self) -> None:
        pulled = self._pulled.pop(self._step)
        self._step += 1
        if self._is_exhausted and not self._pulled:
            self._place = replace(self._epochs.start_of(self.epoch), ending=True)
        else:
            samples = pulled.order.layout.shape[0] if pulled.order else 0
            self._place = self._epochs.after(self._place, samples, pulled.loader_state)

    def _end_epoch(self) -> None:
        frameworks.tell_accelerate_of_end(self._epochs.loader)
        place = self._place if self._place.ending else self._epochs.start_of(self.epoch)
        self._go_to(replace(place, epoch=self.epoch + 1, ending=False))

    def _progress(self) -> dict[str, Any]:
        return super()._progress() | copy.deepcopy(vars(self._place))

    def _identity(self) -> dict[str, Any]:
        return self._reader.identity | {"loader_is_stateful": self._epochs.is_stateful}

    def _load(self, state: Mapping[str, Any]) -> None:
        self._check_identity(state)
        place = Place.read(state)
        self._epochs.load(place)
        self._go_to(place)


class _Loop(Iterator[Batch]):
    """One epoch. Unlike a generator, it outlives an error."""

    def __init__(self, take: Callable[[], Batch]) -> None:
        self._take, self._has_ended = take, False

    def __next__(self) -> Batch:
        if self._has_ended:
            raise StopIteration
        try:
            return self._take()
        except StopIteration:
            self._has_ended = True
            raise
