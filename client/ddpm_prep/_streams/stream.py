"""The stream of `Client.batches`, over an image set."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ddpm_prep._batches.batch import Batch
from ddpm_prep._batches.order import Order
from ddpm_prep._streams import migrations
from ddpm_prep._streams.cursor import NO_DATALOADER, Cursor, Progress
from ddpm_prep._streams.plan import Plan
from ddpm_prep._streams.prefetch import Prefetcher
from ddpm_prep.errors import Error


class BatchStream(Cursor):
    """An iterator over this rank's batches, fetched ahead in the background.

    After an error the stream is still at the step that failed, and `next` tries that step again.
    Its state is JSON-safe, equal on every rank, and loads on any split of the same global batch.
    """

    _KIND = "batches"
    _HAS_SERVER = True
    _ahead: Prefetcher

    def __init__(self, ahead: Prefetcher, plan: Plan, start_step: int, steps: int | None) -> None:
        super().__init__(ahead, start_step, plan.share)
        self._plan, self._start_step, self._steps = plan, start_step, steps

    def __iter__(self) -> BatchStream:
        self._begin_loop()
        return self

    def __next__(self) -> Batch:
        return self._next()

    def __len__(self) -> int:
        """The batches left. Lightning subtracts the done ones itself, so it gets the total."""
        if self._steps is None:
            raise TypeError(f"an endless stream has no length; {NO_DATALOADER}")
        return max(0, self._steps - (self._start_step if self._lightning else self._step))

    def _take(self) -> Batch | None:
        if self._is_past_the_end(self._step):
            return None
        self._check_open()
        batch = self._ahead.take(self._step, self._order_of)
        self._step += 1
        return batch

    def _identity(self) -> dict[str, Any]:
        return self._plan.identity()

    def _load(self, state: Mapping[str, Any]) -> None:
        state = migrations.upgrade_batches(state, self._plan.denoising.model)
        self._check_identity(state, self._plan.remedy(state))

    def _take_over(self, progress: Progress) -> None:
        if self._is_past_the_end(progress["step"]):
            raise Error(
                f"train_dataloader returned a new stream with steps={self._steps}, but an earlier "
                "one has used the noise of all those steps; leave steps out, and set the length "
                "of an epoch with limit_train_batches"
            )
        super()._take_over(progress)

    def _order_of(self, step: int) -> Order | None:
        return None if self._is_past_the_end(step) else self._plan.order(step)

    def _is_past_the_end(self, step: int) -> bool:
        return self._steps is not None and step >= self._steps
