"""Cuts a batch into pieces, each of which is one message.

Pieces keep every message within the server's limits, and let sending overlap computing. A trainer
sends the same shapes at every step, so the cuts are cached.
"""

import math
from functools import cache, lru_cache
from typing import NamedTuple

from ddpm_prep._core.info import LEAST_LIMITS, Limits
from ddpm_prep._core.layout import CACHED_LAYOUTS, Forms, Layout, Padding, cut
from ddpm_prep._transport.shapes import MessageShapes

# Request and reply together. Smaller pieces pay more for calls, and larger ones for page faults.
_PIECE_BYTES = 5 << 20
_SAMPLE_METADATA_BYTES = 64
_WHOLE_HEIGHT = slice(None)


class Piece(NamedTuple):
    rows: slice  # the samples
    shapes: MessageShapes
    band: slice = _WHOLE_HEIGHT  # the part of the height, if one sample is too large for a piece
    padding: Padding = Padding()


@lru_cache(CACHED_LAYOUTS)
def cut_for_transfer(
    inputs: Forms,
    layout: Layout,
    outputs: frozenset[str],
    limits: Limits,
    shares_memory: bool,
    is_elementwise: bool,
) -> tuple[Piece, ...]:
    """The pieces of a batch that needs no model.

    The work `is_elementwise` if no value depends on its place in the sample, as seeded noise does.
    Only then can a large sample be cut into horizontal bands.
    """
    whole, (count, _, height, _) = shapes_of(inputs, layout, outputs), layout.shape
    if shares_memory and fits_a_region(inputs, layout, outputs, limits):
        return (Piece(slice(0, count), whole),)  # The trainer reads it where the server wrote it.
    sample_bytes, part = whole.nbytes // count, cache(whole.part)
    if is_elementwise and sample_bytes > _PIECE_BYTES:
        band_height = _even_part_size(
            height, _samples_that_fit(sample_bytes // height, _PIECE_BYTES, height)
        )
        return tuple(
            Piece(rows, part(1, band.stop - band.start), band)
            for rows in cut(count, 1)
            for band in cut(height, band_height)
        )
    size = _even_part_size(
        count, _samples_that_fit(sample_bytes, _PIECE_BYTES, limits.max_piece_samples)
    )
    return tuple(Piece(rows, part(rows.stop - rows.start)) for rows in cut(count, size))


def cut_for_model(whole: MessageShapes, count: int, padding: Padding, size: int) -> list[Piece]:
    """One piece for each forward pass of `size` rows. Padding counts, but is not sent."""
    pieces = []
    for in_pass in cut(padding.before + count + padding.after, size):
        start, stop = in_pass.start - padding.before, in_pass.stop - padding.before
        rows = slice(max(start, 0), min(stop, count))
        if rows.start < rows.stop:
            its_padding = Padding(rows.start - start, stop - rows.stop)
            pieces.append(Piece(rows, whole.part(rows.stop - rows.start), padding=its_padding))
    return pieces


def max_samples_with_model(message_bytes: int, server_bytes: int, limits: Limits) -> int:
    """The most samples in a piece, from what one takes in a message and in the server's memory."""
    by_message = _samples_that_fit(
        message_bytes, limits.max_message_bytes // 2, limits.max_piece_samples
    )
    return _samples_that_fit(server_bytes, limits.max_bytes_in_flight // 2, by_message)


def max_samples_on_any_server(sample_bytes: int) -> int:
    """Samples in a piece that every server has room for."""
    return _samples_that_fit(sample_bytes, _PIECE_BYTES, LEAST_LIMITS.max_piece_samples)


def max_samples_within_limits(sample_bytes: int, limits: Limits) -> int:
    """The most samples that a server's limits leave room for, with its working arrays."""
    room = min(limits.max_message_bytes // 2, limits.max_bytes_in_flight // 32)
    return _samples_that_fit(sample_bytes, room, limits.max_piece_samples)


@lru_cache(CACHED_LAYOUTS)
def fits_a_region(inputs: Forms, layout: Layout, outputs: frozenset[str], limits: Limits) -> bool:
    """The whole batch must fit a message too, in case the server has no region to spare."""
    shapes = shapes_of(inputs, layout, outputs)
    count, arrays = layout.shape[0], 2 * (len(inputs) + len(outputs) + 1)
    one_way = max(shapes.input_bytes, shapes.nbytes - shapes.input_bytes)
    return (
        count <= limits.max_piece_samples
        and one_way + count * _SAMPLE_METADATA_BYTES <= limits.max_message_bytes * 7 // 8
        and shapes.nbytes <= limits.max_shared_bytes // 4
        and arrays * layout.elements * layout.working.itemsize <= limits.max_bytes_in_flight // 2
    )


def shapes_of(inputs: Forms, layout: Layout, outputs: frozenset[str]) -> MessageShapes:
    return MessageShapes(inputs, tuple((n, layout.shape_of(n), layout.result) for n in outputs))


def _even_part_size(total: int, most: int) -> int:
    """The size that gives as many parts as `most` does, all about equal."""
    return math.ceil(total / math.ceil(total / most))


def _samples_that_fit(sample_bytes: int, room: int, most: int) -> int:
    return max(1, min(room // (sample_bytes + _SAMPLE_METADATA_BYTES), most))
