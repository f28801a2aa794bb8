"""What a server says about itself."""

import math
from dataclasses import dataclass, field

from ddpm_prep._core import families
from ddpm_prep._core.formulas import Tensors
from ddpm_prep._core.schedules.schedule import Schedule
from ddpm_prep.errors import TooLarge


@dataclass(frozen=True)
class Limits:
    """A server's limits, with their defaults. prep.proto describes each."""

    max_sample_elements: int = 1 << 24
    max_piece_samples: int = 1 << 16
    max_message_bytes: int = 256 << 20
    max_calls: int = 128
    max_bytes_in_flight: int = 2 << 30
    max_image_set_bytes: int = 4 << 30
    max_set_images: int = 1 << 22
    max_cache_bytes: int = 1 << 30
    max_timesteps: int = 100_000
    max_shared_bytes: int = 2 << 30

    def check(self, limit: str, what: str, size: int) -> None:
        if size > getattr(self, limit):
            raise TooLarge(f"{what} is {size}; {limit} is {getattr(self, limit)}")

    def check_set(self, count: int, nbytes: int) -> None:
        self.check("max_set_images", "the number of images", count)
        if nbytes > self.max_image_set_bytes:
            raise TooLarge(
                f"the image set takes {nbytes} bytes; "
                f"max_image_set_bytes is {self.max_image_set_bytes}"
            )

    def check_samples(self, name: str, shape: tuple[int, ...]) -> None:
        self.check("max_sample_elements", f"one sample's size in {name}", math.prod(shape[1:]))


# No server's are lower in these three, so a client can cut pieces without asking first.
LEAST_LIMITS = Limits(
    max_piece_samples=4096, max_message_bytes=8 << 20, max_bytes_in_flight=64 << 20
)


@dataclass(frozen=True)
class ModelInfo:
    """A hosted source model.

    `channels`, `size` and `size_multiple` describe the denoiser's input, which is latents if there
    is a VAE; the first two are None where it takes any. `fingerprint` names the denoiser's weights,
    and `full_fingerprint` the weights and settings of every part.
    """

    name: str
    fingerprint: str
    precision: str
    schedule: Schedule
    channels: int | None
    size: tuple[int, ...] | None
    required_conditions: tuple[str, ...]
    micro_batch: int
    full_fingerprint: str = ""
    family: str = ""  # unet, stable-diffusion, sdxl, sd3, flux, dit or factory
    parts: tuple[str, ...] = ()
    pixel_channels: int | None = None  # None without a VAE
    pixels_per_latent: int | None = None  # along a side
    takes_prompts: bool = False
    size_multiple: int = 1
    embedding_bytes: int = 0  # of one prompt
    look_ahead: int = 0  # samples of a stream's coming steps in one forward pass; 0 is off
    look_ahead_area: int = 0  # if not 0, also the most that those samples' height * width add up to
    takes_latents: bool = False  # known to, whether or not its VAE is hosted
    lacks_denoiser: bool = False
    server_name: str = field(default="", compare=False)  # of the replica that was asked

    def samples_ahead(self, shape: tuple[int, ...]) -> int:
        """How many samples of a stream share a forward pass, where x_t has this shape."""
        if not self.look_ahead_area:
            return self.look_ahead
        return min(self.look_ahead, self.look_ahead_area // math.prod(shape[2:]))

    def samples_per_pass(self, shape: tuple[int, ...]) -> int:
        """The most samples that the denoiser takes at once, where x_t has this shape."""
        return max(self.micro_batch, self.samples_ahead(shape))

    def default_conditions(self, shape: tuple[int, ...]) -> Tensors:
        """The conditions that both branches get unless the caller gives them."""
        if not self.pixels_per_latent:
            return {}
        picture_size = [side * self.pixels_per_latent for side in shape[2:]]
        return families.default_conditions(self.family, shape[0], picture_size)


@dataclass(frozen=True)
class Info:
    version: str
    device: str
    models: dict[str, ModelInfo]
    limits: Limits
    server_name: str = ""
    shared_memory: bool = False  # whether this client's tensors go through it
