"""The streams whose batches follow from their step numbers alone: `batches` and `replay`."""

from __future__ import annotations

from abc import abstractmethod
from typing import TypeVar

from ddpm_prep._batches.batch import Batch
from ddpm_prep._streams.cursor import NO_DATALOADER, Cursor, Progress, ReadAhead
from ddpm_prep._streams.ranks import Share
from ddpm_prep.errors import Error

_Self = TypeVar("_Self", bound="NumberedStream")


class NumberedStream(Cursor):
    """An iterator from `start_step` up to `steps`. A new loop goes on where the last one ended."""

    def __init__(self, ahead: ReadAhead, share: Share, start_step: int, steps: int | None) -> None:
        super().__init__(ahead, start_step, share)
        self._start_step, self._steps = start_step, steps

    def __iter__(self: _Self) -> _Self:
        self._begin_loop()
        return self

    def __next__(self) -> Batch:
        return self._next()

    def __len__(self) -> int:
        """The batches left. Lightning subtracts the done ones itself, so it gets the total."""
        if self._steps is None:
            raise TypeError(f"an endless stream has no length; {NO_DATALOADER}")
        return max(0, self._steps - (self._start_step if self._lightning else self._step))

    @abstractmethod
    def _batch_at(self, step: int) -> Batch | None: ...

    def _take(self) -> Batch | None:
        if self._is_past_the_end(self._step):
            return None
        self._check_open()
        batch = self._batch_at(self._step)
        self._step += 1
        return batch

    def _continue_replaced_stream(self, progress: Progress) -> None:
        if self._is_past_the_end(progress["step"]):
            raise Error(
                f"train_dataloader returned a new stream with steps={self._steps}, but an earlier "
                "one has used the noise of all those steps; give it the steps of all epochs, and "
                "set the length of an epoch with limit_train_batches"
            )
        super()._continue_replaced_stream(progress)

    def _is_past_the_end(self, step: int) -> bool:
        return self._steps is not None and step >= self._steps
