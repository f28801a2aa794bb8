"""How much memory a request takes on the server.

The server reserves this much, and the client uses it to cut a batch into pieces that fit.
"""

import math
from typing import NamedTuple

from ddpm_prep._core.info import ModelInfo
from ddpm_prep._core.layout import Forms, Layout

_REPLY_BYTES_PER_SAMPLE, _REPLY_OVERHEAD = 40, 512


class Price(NamedTuple):
    """The most that the reply takes, and that running the job allocates but for any conditions."""

    reply_bytes: int
    working_bytes: int


def of_tensors(layout: Layout, inputs: Forms, seeded: bool, hosted: bool, as_values: bool) -> Price:
    count, result, working = layout.shape[0], layout.result, layout.working
    sent = sum(math.prod(layout.shape_of(name)) for name in layout.outputs)
    reply = sent * (8 if as_values else result.itemsize)
    reply += count * _REPLY_BYTES_PER_SAMPLE + _REPLY_OVERHEAD

    # An input is copied to widen it, or to drop a prediction's learned variance.
    copied = sum(dtype != working or shape != layout.shape for _, shape, dtype in inputs)
    elements = (copied + seeded + len(layout.outputs | {"x_t"})) * layout.elements
    if hosted:  # A model's inputs and outputs are copied on the way, and cached.
        pixel_copies = 2 * layout.encodes + 4 * ("source_pixels" in layout.outputs)
        elements += 6 * layout.elements + pixel_copies * count * math.prod(layout.pixel_shape or ())
    # Values pass through Python floats, which take four times their size on the wire.
    copies = 6 if as_values else 1 if result == working else 2
    return Price(reply, elements * working.itemsize + copies * reply)


def of_conditions(model: ModelInfo, condition_bytes: int, prompts: int) -> int:
    """They are copied on their way to the device, and embeddings also into the cache and out."""
    return 3 * condition_bytes + 5 * prompts * model.embedding_bytes
