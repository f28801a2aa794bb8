"""How a batch is cut into messages."""

import math
from functools import cache, lru_cache
from typing import NamedTuple

from ddpm_prep._core.info import LEAST_LIMITS, Limits, ModelInfo
from ddpm_prep._core.layout import REMEMBERED, Forms, Layout, cut
from ddpm_prep._transport.cargo import Cargo

# Request and reply together. Smaller pieces pay more for calls, and larger ones for page faults.
_PIECE_BYTES = 5 << 20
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
    whole, (count, _, height, _) = _cargo(inputs, layout, outputs), layout.shape
    sample_bytes = whole.nbytes // count
    if model:
        pixels = 4 * math.prod(layout.pixel_shape or (0,))
        beside = condition_bytes + model.embedding_bytes + pixels
        size = for_model(sample_bytes + beside, model, limits)
    elif shares_memory and fits_a_region(inputs, layout, outputs, limits):
        # The trainer then reads the batch where the kernels wrote it.
        size, is_elementwise = count, False
    else:
        size = _evened(count, _fitting(sample_bytes, _PIECE_BYTES, limits.max_piece_samples))
    part = cache(whole.part)
    if is_elementwise and sample_bytes > _PIECE_BYTES:
        lines = _evened(height, _fitting(sample_bytes // height, _PIECE_BYTES, height))
        return tuple(
            Piece(rows, band, part(1, band.stop - band.start))
            for rows in cut(count, 1)
            for band in cut(height, lines)
        )
    return tuple(
        Piece(rows, slice(None), part(rows.stop - rows.start)) for rows in cut(count, size)
    )


def safe_size(sample_bytes: int) -> int:
    """Samples in a piece that every server has room for."""
    return _fitting(sample_bytes, _PIECE_BYTES, LEAST_LIMITS.max_piece_samples)


def for_model(sample_bytes: int, model: ModelInfo, limits: Limits) -> int:
    """One forward pass, if a message holds it."""
    return min(largest_size(sample_bytes, limits), model.micro_batch)


def largest_size(sample_bytes: int, limits: Limits) -> int:
    """The most samples that a server's limits leave room for, with its working arrays."""
    room = min(limits.max_message_bytes // 2, limits.max_bytes_in_flight // 32)
    return _fitting(sample_bytes, room, limits.max_piece_samples)


@lru_cache(REMEMBERED)
def fits_a_region(inputs: Forms, layout: Layout, outputs: frozenset[str], limits: Limits) -> bool:
    """The whole batch must fit a message too, in case the server has no region to spare."""
    cargo = _cargo(inputs, layout, outputs)
    count, arrays = layout.shape[0], 2 * (len(inputs) + len(outputs) + 1)
    one_way = max(cargo.input_bytes, cargo.nbytes - cargo.input_bytes)
    return (
        count <= limits.max_piece_samples
        and one_way + count * _SAMPLE_METADATA_BYTES <= limits.max_message_bytes * 7 // 8
        and cargo.nbytes <= limits.max_shared_bytes // 4
        and arrays * layout.elements * layout.working.itemsize <= limits.max_bytes_in_flight // 2
    )


def _cargo(inputs: Forms, layout: Layout, outputs: frozenset[str]) -> Cargo:
    return Cargo(inputs, tuple((name, layout.shape_of(name), layout.result) for name in outputs))


def _evened(total: int, most: int) -> int:
    """The size that gives as many parts as `most` does, all about equal."""
    return math.ceil(total / math.ceil(total / most))


def _fitting(sample_bytes: int, room: int, most: int) -> int:
    return max(1, min(room // (sample_bytes + _SAMPLE_METADATA_BYTES), most))
