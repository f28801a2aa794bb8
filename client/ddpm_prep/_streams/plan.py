"""The settings of a stream over an image set, and the request that they give for each step."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ddpm_prep._batches.embeddings import Embeddings
from ddpm_prep._batches.request import BatchRequest, Draw
from ddpm_prep._batches.uploads import Uploader
from ddpm_prep._core.arrays import Kind
from ddpm_prep._core.denoising import Choices, Denoising, Seed
from ddpm_prep._core.image_set import ImageSet
from ddpm_prep._core.layout import Layout
from ddpm_prep._streams.ranks import Share


@dataclass(frozen=True)
class Plan:
    """Everything that decides a stream's batches and their form."""

    image_set: ImageSet
    share: Share
    seed: int
    denoising: Denoising
    flip: bool
    choices: Choices
    shared_timestep: bool
    layout: Layout
    remote: frozenset[str]
    kind: Kind
    embeddings: Embeddings | None

    def request(self, step: int) -> BatchRequest:
        return BatchRequest(
            self.denoising,
            self.layout,
            self.kind,
            self.remote,
            Seed(self.seed, self.share.first_position(step)),
            step,
            self.embeddings,
            self._draw,
            timestep_weights=self.choices.weights,
        )

    def identity(self) -> dict[str, Any]:
        """The settings that a saved state must agree with."""
        model = self.denoising.model
        return {
            "seed": self.seed,
            "image_set": self.image_set.id,
            "global_batch_size": self.share.global_batch_size,
            "schedule": self.denoising.required_schedule().fingerprint,
            "prediction_type": self.denoising.prediction_type,
            "flip": self.flip,
            "timestep_range": [self.choices.entries.start, self.choices.entries.stop],
            "shared_timestep": self.shared_timestep,
            "timestep_weights": self.choices.fingerprint,
            "source_fingerprint": model.full_fingerprint if model else None,
        }

    def remedy(self, state: Mapping[str, Any]) -> str:
        """Advice to add to the error, if the state is refused for its global batch size."""
        before, now = state.get("global_batch_size"), self.share.global_batch_size
        if not isinstance(before, int) or before == now:
            return ""
        samples_used = state["step"] * before
        return (
            f". To go on with the new batch size and repeat no noise, load no state, and pass "
            f"start_step={(samples_used + now - 1) // now}"
        )

    @cached_property
    def _draw(self) -> Draw:
        settings = {
            "image_set_id": self.image_set.id,
            "global_batch_size": self.share.global_batch_size,
            "flip": self.flip,
            "timestep_start": self.choices.entries.start,
            "timestep_stop": self.choices.entries.stop,
            "shared_timestep": self.shared_timestep,
        }
        return Draw(Uploader(self.image_set), settings)
