"""What has arrived of a request, in host memory."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ddpm_prep._batches.request import BatchRequest
from ddpm_prep._core.conditioning import Conditioning
from ddpm_prep._core.formulas import HostArray, Tensors
from ddpm_prep._core.schedules.levels import Levels


@dataclass
class Fetched:
    """Every array has one row for each sample. The server fills in only what it drew."""

    timesteps: HostArray
    image_indices: HostArray
    flipped: HostArray
    tensors: Tensors = field(default_factory=dict)  # the outputs, and copies of the inputs
    embeddings: dict[str, Tensors] = field(default_factory=dict)  # by the trainer's prompt

    @classmethod
    def empty(cls, count: int) -> Fetched:
        return cls(np.empty(count), np.empty(count, np.int64), np.empty(count, np.bool_))

    def __getitem__(self, rows: slice) -> Fetched:
        """Views of some samples."""
        # A copy of the dict, since the thread of another piece may be adding to it.
        tensors = {name: array[rows] for name, array in self.tensors.copy().items()}
        drawn = self.timesteps[rows], self.image_indices[rows], self.flipped[rows]
        return Fetched(*drawn, tensors, self.embeddings)

    def drawn_levels(self, request: BatchRequest) -> Levels:
        return request.denoising.levels(len(self.timesteps), None, self.timesteps)

    def drawn_conditioning(self, request: BatchRequest) -> Conditioning:
        """The trainer's conditions and prompts for the images that were drawn from a set."""
        assert request.draw
        return request.draw.uploader.image_set.for_trainer[self.image_indices]

    def images(self, request: BatchRequest) -> HostArray:
        """The trainer's own images: x0, or the pixels that the server encoded."""
        if request.draw:
            return request.draw.uploader.image_set.gather(self.image_indices, self.flipped)
        return self.tensors["images"][:]
