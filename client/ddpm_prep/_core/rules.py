"""The input rules that both sides need: the client to cut a batch, the server to trust a piece."""

import math
import operator
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast

import numpy as np

from ddpm_prep._core.dtypes import UINT8, DType
from ddpm_prep._core.formulas import RECONSTRUCT, Array, HostArray, PredictionType
from ddpm_prep.errors import InvalidInput

MAX_POSITION = 2**63

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80
brief = _brief.repr  # a caller's value, short enough for an error message


def integer(name: str, value: Any, low: int = 0, high: float = math.inf) -> int:
    """`value` as an int from `low` to `high`."""
    try:
        if not isinstance(value, bool) and low <= operator.index(value) <= high:
            return operator.index(value)
    except TypeError:
        pass
    span = f"at least {low}" if high == math.inf else f"from {low} to {high}"
    raise InvalidInput(f"{name} is {brief(value)}; it must be an integer, {span}")


def seed(value: Any) -> int:
    return integer("seed", value, 0, 2**64 - 1)


def prediction_type(value: object) -> PredictionType:
    if not isinstance(value, str) or value not in RECONSTRUCT:
        raise InvalidInput(
            f"prediction_type is {brief(value)}; it must be one of {', '.join(RECONSTRUCT)}"
        )
    return cast(PredictionType, str(value))


def check_batch(name: str, shape: Sequence[int]) -> None:
    if len(shape) != 4 or 0 in shape:
        raise InvalidInput(
            f"{name} has shape {list(shape)}; it must be [batch, channels, height, width], "
            "each at least 1"
        )


def check_same_shape(name: str, shape: Sequence[int], other: str, its_shape: Sequence[int]) -> None:
    if shape != its_shape:
        raise InvalidInput(
            f"{name} has shape {list(shape)} but {other} has {list(its_shape)}; "
            "both must be the same [batch, channels, height, width]"
        )


def check_channels_first(shape: Sequence[int], dtype: DType) -> None:
    """Decoders give pixels as height, width, channels, and nobody has pixels of many channels."""
    if dtype == UINT8 and shape[3] in (1, 3, 4) and shape[1] > 4:
        raise _channels_last(shape)


def check_scaled(images: HostArray, describe: Callable[[int], str]) -> None:
    """Images in -1..1 never get this bright, and latents have negative values to match."""
    if images.dtype != UINT8:
        low, high = images.min(axis=(1, 2, 3)), images.max(axis=(1, 2, 3))
        unscaled = (high > 16) & (low > -high / 8) & np.isfinite(high)
        if unscaled[row := int(unscaled.argmax())]:
            raise InvalidInput(
                f"images runs from {low[row]:g} to {high[row]:g} in {describe(row)}, but a model "
                "takes -1..1; give pixels as uint8, or map them with x / 127.5 - 1"
            )


def check_not_rgba(latents: HostArray, describe: Callable[[int], str]) -> None:
    """Latents may have four channels too, but are not within -1..1 with an opaque pixel."""
    if latents.shape[1] == 4:
        is_picture = np.abs(latents).max(axis=(1, 2, 3)) <= 1
        is_picture &= latents[:, 3].max(axis=(1, 2)) == 1
        if is_picture[row := int(is_picture.argmax())]:
            raise InvalidInput(
                f"images has an RGBA picture in {describe(row)}, but four channels of floats are "
                "taken as latents; give 3 channels of pixels, as channels=3 in load_images does"
            )


def check_can_flip(shape: Sequence[int]) -> None:
    """The formulas work on any layout, but mirroring a channels-last image swaps its colours."""
    if shape[3] <= 4 and min(shape[1:3]) >= 8:
        raise _channels_last(shape)


def _channels_last(shape: Sequence[int]) -> InvalidInput:
    return InvalidInput(
        f"images has shape {list(shape)}, which has its channels last; it must be "
        "[batch, channels, height, width], so transpose the axes to (0, 3, 1, 2)"
    )


def check_noise_or_seed(has_noise: bool, has_seed: bool) -> None:
    if has_noise == has_seed:
        given = "both" if has_noise else "neither"
        raise InvalidInput(f"give exactly one of noise and seed; got {given}")


def check_noise(shape: Sequence[int], of_x0: Sequence[int], encodes: bool) -> None:
    check_same_shape("noise", shape, "the images' latents" if encodes else "images", of_x0)


def check_nothing_to_draw(**settings_given: bool) -> None:
    """For a call that draws no timestep, refuse the settings that say how to draw one."""
    for name, is_given in settings_given.items():
        if is_given:
            raise InvalidInput(
                f"{name} was given, but no timestep is drawn: that takes a seed, and neither "
                "timesteps nor alpha_bar_t"
            )


def check_some_branch(has_branch: bool) -> None:
    if not has_branch:
        raise InvalidInput("reconstructing needs a source or an adapted prediction; got neither")


def check_model_name(name: str, hosted: Collection[str]) -> None:
    if name not in hosted:
        raise InvalidInput(
            f"source is {brief(name)} but the server hosts {', '.join(hosted) or 'no model'}; "
            "its operator adds one with `ddpm-prep serve --model NAME=SPEC`"
        )


def check_positions(first: int, count: int) -> None:
    if first + count > MAX_POSITION:
        raise InvalidInput(f"positions reach {first + count - 1}; they must stay below 2**63")


def mean_channels(name: str, prediction: Array, shape: Sequence[int]) -> Array:
    """The part of a prediction that matches a batch of `shape`: all but any learned variance."""
    batch, channels, height, width = shape
    found = tuple(prediction.shape)
    if found == (batch, 2 * channels, height, width):
        return prediction[:, :channels]
    if found != tuple(shape):
        raise InvalidInput(
            f"{name} has shape {list(found)} but the batch has {list(shape)}; they must be equal, "
            f"except that a prediction with learned variance has {2 * channels} channels"
        )
    return prediction


def check_conditions(
    what: str, conditions: Mapping[str, HostArray], count: int, first_index: int = 0
) -> None:
    for name, rows in conditions.items():
        if not (isinstance(name, str) and name.isidentifier() and len(name) <= 64):
            raise InvalidInput(
                f"{what} has the name {brief(name)}; names become keyword arguments, "
                "so they must be identifiers of at most 64 characters"
            )
        if rows.shape[:1] != (count,) or 0 in rows.shape:
            raise InvalidInput(
                f"{what}[{name!r}] has shape {list(rows.shape)}; "
                f"it must have one row, not empty, for each of the {count} samples"
            )
        check_finite(f"{what}[{name!r}]", rows, first_index)


def check_finite(name: str, array: HostArray, first_index: int = 0) -> None:
    if array.dtype != UINT8 and not (finite := np.isfinite(array)).all():
        where = np.unravel_index(finite.argmin(), array.shape)
        raise InvalidInput(
            f"{name} has {array[where]} in sample {first_index + int(where[0])}; "
            "every value must be finite"
        )


def first_not_finite(samples: HostArray) -> int | None:
    """The first sample of a batch that has a NaN or an infinity."""
    is_finite = np.isfinite(samples).all(axis=(1, 2, 3))
    return None if is_finite.all() else int(is_finite.argmin())


def overflow(name: str, where: str, dtype: object) -> InvalidInput:
    """The error for a result that is not finite although its inputs are."""
    return InvalidInput(
        f"{name} overflows {dtype} in {where}; use a wider dtype, less noise or smaller values"
    )
