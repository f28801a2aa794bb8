"""Checks and prices the form of a request, once for all requests of that form."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ddpm_prep._core import dtypes, layout
from ddpm_prep._core.info import Limits, ModelInfo
from ddpm_prep._core.layout import Forms, Layout
from ddpm_prep._wire import codec
from ddpm_prep.errors import InvalidInput
from ddpm_prep.v1 import prep_pb2
from ddpm_prep_server.compute.job import Price
from ddpm_prep_server.rpc import fields

_REPLY_BYTES_PER_SAMPLE, _REPLY_OVERHEAD = 40, 512


class Layouts:
    def __init__(self, models: Mapping[str, ModelInfo], limits: Limits) -> None:
        self._models, self._limits = models, limits
        self._remembered = lru_cache(layout.REMEMBERED)(self._work_out)

    def read(
        self,
        reply: prep_pb2.ReplyOptions,
        first: str,
        inputs: Forms,
        model: ModelInfo | None,
        seeded: bool,
    ) -> tuple[Layout, Price]:
        """`first` names the tensor that the request is about."""
        if len(outputs := reply.outputs) > len(codec.OUTPUTS):
            raise InvalidInput(f"reply.outputs has {len(outputs)} entries; name each output once")
        name = model.name if model else None
        return self._remembered(
            first, inputs, name, seeded, reply.dtype, reply.as_values, *outputs[:]
        )

    def _work_out(
        self,
        first: str,
        inputs: Forms,
        model_name: str | None,
        seeded: bool,
        dtype: Any,
        as_values: bool,
        *codes: Any,
    ) -> tuple[Layout, Price]:
        limits, model = self._limits, None if model_name is None else self._models[model_name]
        count = fields.read_count(first, inputs, limits)
        limits.check("max_piece_samples", "the number of samples", count)
        asked = dtypes.float_dtype(codec.DTYPES.get(dtype, dtype)) if dtype else None
        chosen = Layout.read(inputs, model, asked)
        outputs = [codec.OUTPUTS.get(code, str(code)) for code in codes]
        if chosen.pixel_shape and "source_pixels" in outputs:
            limits.check_samples("source_pixels", chosen.shape_of("source_pixels"))
        offer = chosen.offer([name for name, _, _ in inputs], seeded, bool(model))
        chosen = replace(chosen, outputs=layout.choose(outputs, *offer))
        price = _price(chosen, inputs, seeded, bool(model), as_values)
        limits.check("max_message_bytes", "the reply's size in bytes", price.reply_bytes)
        return chosen, price


def _price(chosen: Layout, inputs: Forms, seeded: bool, hosted: bool, as_values: bool) -> Price:
    count, result, working = chosen.shape[0], chosen.result, chosen.working
    sent = sum(math.prod(chosen.shape_of(name)) for name in chosen.outputs)
    reply = sent * (8 if as_values else result.itemsize)
    reply += count * _REPLY_BYTES_PER_SAMPLE + _REPLY_OVERHEAD

    # An input is copied to widen it, or to drop a prediction's learned variance.
    copied = sum(dtype != working or shape != chosen.shape for _, shape, dtype in inputs)
    elements = (copied + seeded + len(chosen.outputs | {"x_t"})) * chosen.elements
    if hosted:  # A model's inputs and outputs are copied on the way, and cached.
        vae_runs = chosen.encodes + ("source_pixels" in chosen.outputs)
        elements += 6 * chosen.elements + 5 * vae_runs * count * math.prod(chosen.pixel_shape or ())
    # Values pass through Python floats, which take four times their size on the wire.
    copies = 6 if as_values else 1 if result == working else 2
    return Price(reply, elements * working.itemsize + copies * reply)
