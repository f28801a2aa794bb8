"""A request that has been read, and whose shapes, types and settings have been checked."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ddpm_prep._core.conditioning import Conditioning
from ddpm_prep._core.denoising import Denoising
from ddpm_prep._core.formulas import HostArray, Tensors
from ddpm_prep._core.info import ModelInfo
from ddpm_prep._core.layout import Layout, Padding
from ddpm_prep._core.price import Price
from ddpm_prep._core.schedules.levels import Levels


class Source(Protocol):
    """A hosted model, as the pipeline sees it."""

    def encode(self, pixels: HostArray) -> tuple[HostArray, HostArray]:
        """The mean and the standard deviation of the scaled latents of uint8 or float pixels."""

    def predict(
        self, x_t: HostArray, timesteps: HostArray, given: Conditioning, padding: Padding
    ) -> HostArray: ...

    def decode(self, x0_hat: HostArray) -> HostArray: ...


class SampleSeeds(NamedTuple):
    """The generator's key, and each sample's position in the run. See docs/seeds.md."""

    key: int
    positions: HostArray


@dataclass(frozen=True)
class Drawn:
    """Where a stream's samples came from."""

    global_batch_size: int
    image_indices: HostArray
    flipped: HostArray


class Job(NamedTuple):
    """`inputs` has images and any noise, or x_t, and any source_ and adapted_prediction."""

    layout: Layout
    price: Price
    denoising: Denoising
    levels: Levels
    inputs: Tensors
    conditioning: Conditioning
    seeds: SampleSeeds | None
    first_index: int = 0
    padding: Padding = Padding()
    drawn: Drawn | None = None

    def describe(self, row: int) -> str:
        """A sample, in terms by which its trainer can find it."""
        level = self.levels.describe(row)
        if not (self.drawn and self.seeds):
            return f"sample {self.first_index + row} ({level})"
        step, index = divmod(int(self.seeds.positions[row]), self.drawn.global_batch_size)
        return f"sample {index} of step {step} (image {self.drawn.image_indices[row]}, {level})"


def overflow_advice(model: ModelInfo | None) -> str:
    """The end of the error for a model's output that is not finite."""
    if model and "float16" in model.precision.replace("bfloat16", ""):
        return "; float16 may have overflowed, so host it with weights=bfloat16 or tf32=false"
    return ""
