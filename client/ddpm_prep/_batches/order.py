"""One batch to fetch: all that the trainer has decided about it, and its request for any rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from types import MappingProxyType
from typing import Any, NamedTuple

from ddpm_prep._batches.embeddings import Embeddings
from ddpm_prep._batches.uploads import Uploader
from ddpm_prep._core.arrays import Kind
from ddpm_prep._core.conditioning import UNCONDITIONED, Conditioning
from ddpm_prep._core.denoising import Denoising, Seed
from ddpm_prep._core.dtypes import DType
from ddpm_prep._core.formulas import HostArray
from ddpm_prep._core.layout import Layout
from ddpm_prep._core.schedules.levels import Levels
from ddpm_prep._wire import codec
from ddpm_prep.v1 import prep_pb2

_NONE: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True)
class Draw:
    """Where an order's images come from, if it brings none."""

    uploader: Uploader
    settings: Mapping[str, Any]  # the fields of DrawRequest that define the stream


class Order(NamedTuple):
    """`layout` has the tensors that the trainer wants, `remote` those that it lacks."""

    denoising: Denoising
    layout: Layout
    kind: Kind
    remote: frozenset[str]
    seed: Seed | None
    step: int | None
    embeddings: Embeddings | None  # if the model takes prompts
    draw: Draw | None = None
    inputs: Mapping[str, HostArray] = _NONE  # These travel, and may be the caller's arrays.
    levels: Levels | None = None  # None if the server draws them
    timestep_weights: HostArray | None = None
    for_trainer: Conditioning = UNCONDITIONED
    for_source: Conditioning = UNCONDITIONED
    local: Mapping[str, Any] = _NONE  # the branches that run in the trainer

    @property
    def method(self) -> str:
        return "Draw" if self.draw else "Prepare" if "images" in self.inputs else "Reconstruct"

    def snapshot(self) -> Order:
        """The same order, safe from whatever the caller does to its arrays from now on."""
        return self._replace(inputs={name: array.copy() for name, array in self.inputs.items()})

    def other_bytes(self, rows: slice) -> int:
        """The most that the message for these rows takes, but for `inputs`."""
        schedule, source = self.denoising.schedule, self.for_source
        conditions = source[rows].nbytes if self.denoising.model else 0
        return 4096 + 10 * int(rows.stop - rows.start) + 16 * len(schedule or ()) + conditions

    def write(self, request: Any, rows: slice, outputs: frozenset[str]) -> None:
        """Fill in the message for these rows, but for `inputs`."""
        denoising, levels, count = self.denoising, self.levels, rows.stop - rows.start
        if self.draw:
            request.MergeFrom(type(request)(count=count, **self.draw.settings))
        elif rows.start:
            request.first_index = rows.start
        request.prediction_type = codec.PREDICTION_TYPE_CODES[denoising.prediction_type]
        request.reply.MergeFromString(
            _reply_options(outputs, self.layout.result, denoising.model is not None)
        )
        if self.seed:
            request.seed = self.seed.key
            request.first_position = self.seed.first_position + rows.start
        if levels and levels.timesteps is not None:
            codec.write_timesteps(request, levels.timesteps[rows])
        elif levels and levels.alpha_bar_t is not None:
            codec.write_numbers(request, "alpha_bar_t", levels.alpha_bar_t[rows])
        if self.timestep_weights is not None:
            codec.write_numbers(request, "timestep_weights", self.timestep_weights)
        by_timestep = not levels or levels.timesteps is not None
        if by_timestep and not (denoising.model and denoising.model.schedule is denoising.schedule):
            request.schedule.CopyFrom(codec.schedule_message(denoising.required_schedule()))
        if denoising.model:
            request.model.name, request.model.batch_size = denoising.model.name, count
        if denoising.model and not self.draw:
            source = self.for_source[rows]
            codec.write_conditions(request.conditions, source.arrays)
            request.prompts.extend(source.prompts or ())


@cache
def _reply_options(outputs: frozenset[str], dtype: DType, is_hosted: bool) -> bytes:
    """The scales are wanted only to check that a replica's model has the schedule expected."""
    codes = [codec.OUTPUT_CODES[name] for name in outputs]
    options = prep_pb2.ReplyOptions(
        outputs=codes, dtype=codec.DTYPE_CODES[dtype], omit_scales=not is_hosted
    )
    return options.SerializeToString()
