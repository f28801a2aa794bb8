"""The stream of `Client.batches`, over an image set."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ddpm_prep._batches.batch import Batch
from ddpm_prep._batches.request import BatchRequest
from ddpm_prep._streams import migrations
from ddpm_prep._streams.numbered import NumberedStream
from ddpm_prep._streams.plan import Plan
from ddpm_prep._streams.prefetch import Prefetcher


class BatchStream(NumberedStream):
    """An iterator over this rank's batches, fetched ahead in the background.

    After an error the stream is still at the step that failed, and `next` tries that step again.
    Its state is JSON-safe, equal on every rank, and loads on any split of the same global batch.
    """

    _KIND = "batches"
    _HAS_SERVER = True
    _ahead: Prefetcher

    def __init__(self, ahead: Prefetcher, plan: Plan, start_step: int, steps: int | None) -> None:
        super().__init__(ahead, plan.share, start_step, steps)
        self._plan = plan

    def _batch_at(self, step: int) -> Batch | None:
        return self._ahead.take(step, self._request_of)

    def _identity(self) -> dict[str, Any]:
        return self._plan.identity()

    def _load(self, state: Mapping[str, Any]) -> None:
        state = migrations.upgrade_batches(state, self._plan.denoising.model)
        self._check_identity(state, self._plan.remedy(state))

    def _request_of(self, step: int) -> BatchRequest | None:
        return None if self._is_past_the_end(step) else self._plan.request(step)
