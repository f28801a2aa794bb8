"""A validated request. Everything past this point trusts it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ddpm_prep._core.conditioning import Conditioning
from ddpm_prep._core.denoising import Denoising, Seed
from ddpm_prep._core.formulas import HostArray, Tensors
from ddpm_prep._core.layout import Layout
from ddpm_prep._core.schedules.levels import Levels


class Source(Protocol):
    """A hosted model, as the pipeline sees it."""

    def encode(self, pixels: HostArray) -> tuple[HostArray, HostArray]:
        """The mean and the standard deviation of the scaled latents."""

    def predict(self, x_t: HostArray, timesteps: HostArray, given: Conditioning) -> HostArray: ...

    def decode(self, x0_hat: HostArray) -> HostArray: ...


@dataclass(frozen=True)
class Drawn:
    """Where a stream's samples came from."""

    image_set_id: str
    global_batch_size: int
    image_indices: HostArray
    flipped: HostArray


class Price(NamedTuple):
    """The most that a job's reply takes, and that running it allocates but for any conditions."""

    reply_bytes: int
    working_bytes: int


class Job(NamedTuple):
    """`inputs` has images and any noise, or x_t, and any source_ and adapted_prediction."""

    layout: Layout
    price: Price
    denoising: Denoising
    levels: Levels
    inputs: Tensors
    conditioning: Conditioning
    seed: Seed | None
    first_index: int
    drawn: Drawn | None = None

    def describe(self, row: int) -> str:
        """A sample, in terms by which its trainer can find it."""
        sample, level = self.first_index + row, self.levels.describe(row)
        if not self.drawn:
            return f"sample {sample} ({level})"
        step, index = divmod(sample, self.drawn.global_batch_size)
        return f"sample {index} of step {step} (image {self.drawn.image_indices[row]}, {level})"
