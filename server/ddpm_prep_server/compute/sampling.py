"""What a key and a position stand for, besides noise: an image, a flip and a timestep.

docs/seeds.md is the specification.
"""

import struct
import threading
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from ddpm_prep._core.denoising import Choices
from ddpm_prep._core.formulas import HostArray
from ddpm_prep._core.info import Limits
from ddpm_prep_server.compute import philox

# One at a time bounds the memory, and a window of calls then shuffles a large set only once.
_shuffling = threading.Lock()

# A stream reads a shuffled order from front to back, so only the stretch in use is cached.
# 1024 stretches of max_set_images / 128 indices take 32 bytes an image. Making one takes 20.
_KEPT_STRETCHES = 1024
_STRETCHES_IN_LARGEST_SET = 128
_FEW_IMAGES = 256  # shuffled about as fast as they are looked up
_DRAWS_AT_ONCE = 1 << 13


class _Purpose(IntEnum):
    """The last word of the counter. Noise has 0."""

    TIMESTEP = 1
    SHARED_TIMESTEP = 2
    FLIP = 3
    SHUFFLE = 4
    WEIGHTED_TIMESTEP = 5
    SHARED_WEIGHTED_TIMESTEP = 6
    POSTERIOR = 7


@lru_cache(maxsize=256)
def stream_key(seed: int, image_set_id: str) -> int:
    """The key of a stream, so that two image sets never share noise. `prepare` keys by the seed."""
    return int(_draw(seed, *struct.unpack_from("<IQI", bytes.fromhex(image_set_id))))


def positions(first: int, count: int) -> HostArray:
    return first + np.arange(count, dtype=np.int64)


def timesteps(key: int, positions: HostArray, choices: Choices) -> HostArray:
    """Entries of the schedule."""
    purpose = _Purpose.TIMESTEP if choices.weights is None else _Purpose.WEIGHTED_TIMESTEP
    return _choose(_draw(key, 0, positions, purpose), choices)


def shared_timesteps(key: int, steps: HostArray, choices: Choices) -> HostArray:
    purpose = (
        _Purpose.SHARED_TIMESTEP if choices.weights is None else _Purpose.SHARED_WEIGHTED_TIMESTEP
    )
    return _choose(_draw(key, 0, steps, purpose), choices)


def fill_noise(out: HostArray, key: int, positions: HostArray, purpose: int = 0) -> None:
    """Write each sample's float32 noise, with one kernel call for consecutive positions."""
    gaps = np.flatnonzero(positions[1:] != positions[:-1] + 1) + 1
    for start, stop in pairwise([0, *gaps.tolist(), len(positions)]):
        philox.fill(out[start:stop], key, int(positions[start]), purpose)


def posterior_noise(key: int, positions: HostArray, shape: tuple[int, ...]) -> HostArray:
    noise = np.empty(shape, np.float32)
    fill_noise(noise, key, positions, _Purpose.POSTERIOR)
    return noise


def flips(key: int, positions: HostArray) -> HostArray:
    return (_draw(key, 0, positions, _Purpose.FLIP) & np.uint64(1)).astype(np.bool_)


def image_indices(
    key: int,
    positions: HostArray,
    images: int,
    global_batch: int,
    max_set_images: int = Limits.max_set_images,
) -> HostArray:
    """Each pass over the set is a fresh shuffle. `positions` is ascending.

    A pass ends with the last whole batch, since a batch that spanned two shuffles could hold an
    image twice. A batch larger than the set must repeat images anyway, and skips none.
    `max_set_images` bounds the memory, and has no effect on the result.
    """
    per_pass = images if global_batch > images else images - images % global_batch
    passes, slots = np.divmod(positions, per_pass)
    numbers, shuffle_of_sample = np.unique(passes, return_inverse=True)
    with _shuffling:
        if images <= _FEW_IMAGES or len(numbers) * images <= 3 * len(positions):
            draws = _draw(key, np.arange(images), numbers[:, None], _Purpose.SHUFFLE)
            shuffles = np.argsort(draws, axis=1, kind="stable")
            return np.asarray(shuffles[shuffle_of_sample, slots], np.int64)
        width = max(1, max_set_images // _STRETCHES_IN_LARGEST_SET)
        offsets = slots % width
        origins = positions - offsets  # the position at which each sample's stretch begins
        indices = np.empty(len(positions), np.int64)
        for origin in set(origins.tolist()):
            number, start = divmod(origin, per_pass)
            rows = origins == origin
            stretch = _stretch(key, number, images, start, min(start + width, images))
            indices[rows] = stretch[offsets[rows]]
        return indices


@lru_cache(maxsize=_KEPT_STRETCHES)
def _stretch(key: int, pass_number: int, images: int, start: int, stop: int) -> HostArray:
    """Slots `start` to `stop` of one shuffle, found without sorting the rest of it."""
    draws = np.empty(images, np.uint64)
    for first in range(0, images, _DRAWS_AT_ONCE):
        indices = np.arange(first, min(first + _DRAWS_AT_ONCE, images))
        draws[first : first + len(indices)] = _draw(key, indices, pass_number, _Purpose.SHUFFLE)
    low, high = np.partition(draws, (start, stop - 1))[[start, stop - 1]]
    members = np.flatnonzero((low <= draws) & (draws <= high))
    order = members[np.argsort(draws[members], kind="stable")]
    tied = start - np.count_nonzero(draws < low)  # equal draws that belong before `start`
    return order[tied : tied + stop - start].astype(np.int32)


def _draw(key: int, index: Any, position: Any, purpose: int) -> HostArray:
    """64 random bits for each counter."""
    words = philox.words(key, index, position, purpose)
    bits: HostArray = words[..., 0] | words[..., 1] << np.uint64(32)
    return bits


def _choose(bits: HostArray, choices: Choices) -> HostArray:
    entries = choices.entries
    if choices.weights is None:
        return entries.start + (bits % np.uint64(len(entries))).astype(np.int64)
    weights = choices.weights[entries.start : entries.stop]
    running = np.cumsum(weights / weights.max())  # Scaled, so that the sum cannot overflow.
    # The product rounds to less than the total, so the entry that is found has a weight.
    points = (bits >> np.uint64(11)) * 2.0**-53 * running[-1]
    found: HostArray = np.searchsorted(running, points, side="right")
    return entries.start + found.astype(np.int64)
