"""How a batch is cut into messages."""

import math
from functools import cache, lru_cache
from typing import NamedTuple

from ddpm_prep._core.info import Limits, ModelInfo
from ddpm_prep._core.layout import REMEMBERED, Forms, Layout, cut
from ddpm_prep._transport.cargo import Cargo

# Request and reply together. Smaller pieces pay more for calls, and larger ones for page faults.
_PIECE_BYTES = 5 << 20
_ALWAYS_ALLOWED_SAMPLES = 4096  # the least max_piece_samples
_SAMPLE_METADATA_BYTES = 64


class Piece(NamedTuple):
    """Some samples, or a `band` of one sample's height."""

    rows: slice
    band: slice
    cargo: Cargo


@lru_cache(REMEMBERED)
def cut_batch(
    inputs: Forms,
    layout: Layout,
    outputs: frozenset[str],
    limits: Limits,
    shares_memory: bool,
    model: ModelInfo | None,
    condition_bytes: int,
    is_elementwise: bool,
) -> tuple[Piece, ...]:
    """`condition_bytes` are one sample's. Only work that `is_elementwise` is cut into bands."""
    results = tuple((name, layout.shape_of(name), layout.result) for name in outputs)
    whole, (count, _, height, _) = Cargo(inputs, results), layout.shape
    sample_bytes = whole.nbytes // count
    if model:
        pixels = 4 * math.prod(layout.pixel_shape or (0,))
        beside = condition_bytes + model.embedding_bytes + pixels
        size = for_model(sample_bytes + beside, model, limits)
    elif shares_memory and _fits_a_region(whole, layout, limits):
        # The trainer then reads the batch where the kernels wrote it.
        size, is_elementwise = count, False
    else:
        size = safe_size(sample_bytes, limits.max_piece_samples)
    part = cache(whole.part)
    if is_elementwise and sample_bytes > _PIECE_BYTES:
        lines = _fitting(sample_bytes // height, _PIECE_BYTES, height)
        return tuple(
            Piece(rows, band, part(1, band.stop - band.start))
            for rows in cut(count, 1)
            for band in cut(height, lines)
        )
    return tuple(
        Piece(rows, slice(None), part(rows.stop - rows.start)) for rows in cut(count, size)
    )


def safe_size(sample_bytes: int, most: int = _ALWAYS_ALLOWED_SAMPLES) -> int:
    """Samples in a piece whose bytes every server has room for."""
    return _fitting(sample_bytes, _PIECE_BYTES, most)


def for_model(sample_bytes: int, model: ModelInfo, limits: Limits) -> int:
    """One forward pass, if a message holds it."""
    return min(largest_size(sample_bytes, limits), model.micro_batch)


def largest_size(sample_bytes: int, limits: Limits) -> int:
    """The most samples that a server's limits leave room for, with its working arrays."""
    room = min(limits.max_message_bytes // 2, limits.max_bytes_in_flight // 32)
    return _fitting(sample_bytes, room, limits.max_piece_samples)


def _fits_a_region(cargo: Cargo, layout: Layout, limits: Limits) -> bool:
    """It must fit a message too, in case the server has no region to spare."""
    count, arrays = layout.shape[0], 2 * (len(cargo.inputs) + len(cargo.outputs) + 1)
    one_way = max(cargo.input_bytes, cargo.nbytes - cargo.input_bytes) // count
    return (
        count <= _fitting(one_way, limits.max_message_bytes * 7 // 8, limits.max_piece_samples)
        and cargo.nbytes <= limits.max_shared_bytes // 4
        and arrays * layout.elements * layout.working.itemsize <= limits.max_bytes_in_flight // 2
    )


def _fitting(sample_bytes: int, room: int, most: int) -> int:
    return max(1, min(room // (sample_bytes + _SAMPLE_METADATA_BYTES), most))
