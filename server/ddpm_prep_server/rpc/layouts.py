"""Checks a request's shapes and types, and works out the memory that it needs.

A trainer sends the same shapes and types at every step, so the answers are cached.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ddpm_prep._core import dtypes, layout, price
from ddpm_prep._core.info import Limits, ModelInfo
from ddpm_prep._core.layout import Forms, Layout
from ddpm_prep._core.price import Price
from ddpm_prep._wire import codec
from ddpm_prep.errors import InvalidInput
from ddpm_prep.v1 import prep_pb2
from ddpm_prep_server.rpc import fields


class Layouts:
    def __init__(self, models: Mapping[str, ModelInfo], limits: Limits) -> None:
        self._models, self._limits = models, limits
        self._cached = lru_cache(layout.CACHED_LAYOUTS)(self._work_out)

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
        return self._cached(first, inputs, name, seeded, reply.dtype, reply.as_values, *outputs[:])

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
        offer = chosen.offer([name for name, _, _ in inputs], seeded, model)
        chosen = replace(chosen, outputs=layout.choose(outputs, *offer, model))
        cost = price.of_tensors(chosen, inputs, seeded, bool(model), as_values)
        limits.check("max_message_bytes", "the reply's size in bytes", cost.reply_bytes)
        return chosen, cost
