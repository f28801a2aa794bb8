"""Which tensors a call gives, in what shape and type.

That follows from the shapes and types of its inputs (their forms), and not from their values. A
trainer's steps have the same forms, so both sides cache layouts.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from ddpm_prep._core import rules
from ddpm_prep._core.dtypes import UINT8, DType, working_dtype
from ddpm_prep._core.formulas import HostArray
from ddpm_prep._core.info import ModelInfo
from ddpm_prep.errors import InvalidInput

CACHED_LAYOUTS = 256  # That is room for a loader's aspect-ratio buckets

Shape = tuple[int, ...]
Forms = tuple[tuple[str, Shape, DType], ...]  # of a call's inputs, with the images or x_t first

SOURCE_OUTPUTS = frozenset({"source_prediction", "source_x0_hat", "source_pixels"})


class Padding(NamedTuple):
    """Rows around a message's samples that give a forward pass the size of their whole block."""

    before: int = 0
    after: int = 0


class Offer(NamedTuple):
    """The tensors that the server sends by default, and all that it can be asked for."""

    default: Set[str]
    possible: Set[str]


@dataclass(frozen=True, eq=False)
class Layout:
    """Enough to price a batch before anything is allocated.

    `shape` is that of x_t, and `asked` the `dtype` argument. With a VAE, `pixel_shape` is what one
    sample decodes to, and `encodes` says that the images are such pixels.
    """

    shape: Shape
    working: DType
    asked: DType | None
    pixel_shape: Shape | None = None
    encodes: bool = False
    outputs: frozenset[str] = frozenset()
    result: DType = field(init=False)
    elements: int = field(init=False)

    def __post_init__(self) -> None:
        result = self.working if self.asked is None else self.asked
        vars(self).update(result=result, elements=math.prod(self.shape))

    @classmethod
    def read(cls, inputs: Forms, model: ModelInfo | None, asked: DType | None) -> Layout:
        """Check that the inputs' shapes fit together. The outputs are yet to be chosen."""
        (first, shape, dtype), *others = inputs
        working = working_dtype([asked, *(dtype for _, _, dtype in inputs)])
        (count, channels, height, width), pixels, encodes = shape, None, False
        if model and model.pixels_per_latent and model.pixel_channels and model.channels:
            factor = model.pixels_per_latent
            encodes = first == "images" and (
                dtype == UINT8 or model.channels != channels == model.pixel_channels
            )
            if encodes:
                _check_pixels(model, channels, height, width, factor * model.size_multiple)
                channels, height, width = model.channels, height // factor, width // factor
            pixels = model.pixel_channels, height * factor, width * factor
        elif model and model.takes_latents and dtype == UINT8:
            raise InvalidInput(
                f"{first} is uint8, which stands for pixels, but model {model.name!r} takes "
                "latents and is hosted without a VAE; encode the pictures, and send the latents"
            )
        shape = count, channels, height, width
        for name, its_shape, _ in others:
            if name == "noise":
                rules.check_noise(its_shape, shape, encodes)
        return cls(shape, working, asked, pixels, encodes)

    def offer(self, inputs: Collection[str], seeded: bool, model: ModelInfo | None) -> Offer:
        hosted = model is not None and not model.lacks_denoiser
        default = {
            "latents": self.encodes,
            "x_t": "images" in inputs,
            "target": seeded,
            "source_x0_hat": "source_prediction" in inputs or hosted,
            "adapted_x0_hat": "adapted_prediction" in inputs,
        }
        possible = default | {
            "target": "images" in inputs,
            "noise": seeded,
            "source_prediction": hosted,
            "source_pixels": hosted and self.pixel_shape is not None,
        }
        return Offer({n for n in default if default[n]}, {n for n in possible if possible[n]})

    @property
    def has_source_output(self) -> bool:
        """Without one, a hosted denoiser need not run."""
        return not SOURCE_OUTPUTS.isdisjoint(self.outputs)

    def check_can_flip(self, model: ModelInfo | None) -> None:
        if model and (model.takes_latents or self.pixel_shape) and not self.encodes:
            raise InvalidInput(
                f"flip is set, but the images are latents of model {model.name!r}, and mirrored "
                "latents are not those of the mirrored picture; upload pixels, or the latents of "
                "both versions"
            )

    def shape_of(self, output: str) -> Shape:
        if output == "source_pixels" and self.pixel_shape:
            return self.shape[0], *self.pixel_shape
        return self.shape

    def bytes_of(self, output: str) -> int:
        return math.prod(self.shape_of(output)) * self.result.itemsize


def forms(inputs: Mapping[str, HostArray]) -> Forms:
    return tuple([(name, array.shape, array.dtype) for name, array in inputs.items()])


def read_outputs(outputs: Iterable[str] | None) -> tuple[str, ...] | None:
    """The names in an `outputs` argument."""
    if outputs is None:
        return None
    given = [outputs] if isinstance(outputs, str) else outputs
    if not isinstance(given, Iterable) or not (names := tuple(map(str, given))):
        raise InvalidInput(f"outputs is {rules.brief(outputs)}; it must name at least one tensor")
    return names


def choose(
    outputs: Collection[str] | None, default: Set[str], possible: Set[str], model: ModelInfo | None
) -> frozenset[str]:
    for name in outputs or ():
        if model and model.lacks_denoiser and name in SOURCE_OUTPUTS:
            raise InvalidInput(
                f"outputs has {name!r}, but model {model.name!r} is hosted with denoiser=false, "
                "so it only encodes pictures and prompts"
            )
        if name not in possible:
            raise InvalidInput(
                f"outputs has {rules.brief(name)}; "
                f"this call can give only {', '.join(sorted(possible))}"
            )
    return frozenset(outputs or default)


def cut(count: int, size: int) -> Iterator[slice]:
    """`count` rows, `size` at a time."""
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def _check_pixels(model: ModelInfo, channels: int, height: int, width: int, multiple: int) -> None:
    if channels != model.pixel_channels:
        raise InvalidInput(
            f"images has {channels} channels of pixels but model {model.name!r} takes "
            f"{model.pixel_channels}; see channels= in load_images"
        )
    if height % multiple or width % multiple:
        raise InvalidInput(
            f"images has size {height}x{width} but model {model.name!r} takes only multiples "
            f"of {multiple}"
        )
