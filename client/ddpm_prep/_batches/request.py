"""A request for one batch: all that the trainer has decided about it, already checked."""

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
from ddpm_prep._core.layout import Layout, Padding
from ddpm_prep._core.schedules.levels import Levels
from ddpm_prep._wire import codec
from ddpm_prep.v1 import prep_pb2

_EMPTY: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True)
class Draw:
    """The image set that the server takes a request's images from."""

    uploader: Uploader
    settings: Mapping[str, Any]  # the fields of DrawRequest that are the same at every step


class BatchRequest(NamedTuple):
    denoising: Denoising
    layout: Layout  # Its outputs are the tensors that the trainer wants.
    kind: Kind  # the library and the device that it wants them in
    remote: frozenset[str]  # the tensors that must come from the server
    seed: Seed | None
    step: int | None
    embeddings: Embeddings | None  # if the model takes prompts
    draw: Draw | None = None  # None if the images are among the inputs
    inputs: Mapping[str, HostArray] = _EMPTY  # the tensors to send, perhaps the caller's own arrays
    levels: Levels | None = None  # None if the server draws the timesteps
    timestep_weights: HostArray | None = None
    timestep_range: range | None = None
    for_trainer: Conditioning = UNCONDITIONED
    for_source: Conditioning = UNCONDITIONED
    local: Mapping[str, Any] = _EMPTY  # the branches that run in the trainer's process
    # Only a request for a block of several steps has these two. See blocks.py.
    positions: tuple[int, ...] = ()
    padding: Padding = Padding()

    @property
    def size(self) -> int:
        return self.layout.shape[0]

    @property
    def method(self) -> str:
        return "Draw" if self.draw else "Prepare" if "images" in self.inputs else "Reconstruct"

    def snapshot(self) -> BatchRequest:
        """The same request, safe from whatever the caller does to its arrays from now on."""
        return self._replace(inputs={name: array.copy() for name, array in self.inputs.items()})

    def field_bytes(self, rows: slice) -> int:
        """The most that `write_fields` adds to a message."""
        schedule, source = self.denoising.schedule, self.for_source
        conditions = source[rows].nbytes if self.denoising.model else 0
        return 4096 + 20 * int(rows.stop - rows.start) + 16 * len(schedule or ()) + conditions

    def write_fields(self, message: Any, rows: slice, outputs: frozenset[str]) -> None:
        """Fill in the protobuf message that asks for `outputs` of these rows, except `inputs`."""
        denoising, model = self.denoising, self.denoising.model
        if self.draw:
            message.MergeFrom(type(message)(count=rows.stop - rows.start, **self.draw.settings))
        elif rows.start:
            message.first_index = rows.start
        message.prediction_type = codec.PREDICTION_TYPE_CODES[denoising.prediction_type]
        message.reply.MergeFromString(_reply_options(outputs, self.layout.result, bool(model)))
        if self.seed:
            message.seed = self.seed.key
            message.first_position = self.seed.first_position + rows.start
            message.positions.extend(self.positions[rows])
        self._write_noise_levels(message, rows)
        if model:
            message.model.name, message.model.full_fingerprint = model.name, model.full_fingerprint
        if model and not self.draw:
            source = self.for_source[rows]
            codec.write_conditions(message.conditions, source.arrays)
            message.prompts.extend(source.prompts or ())

    def _write_noise_levels(self, message: Any, rows: slice) -> None:
        denoising, levels = self.denoising, self.levels
        if levels and levels.timesteps is None:
            assert levels.alpha_bar_t is not None
            codec.write_numbers(message, "alpha_bar_t", levels.alpha_bar_t[rows])
            return
        if levels and levels.timesteps is not None:
            codec.write_timesteps(message, levels.timesteps[rows])
        if self.timestep_weights is not None:
            codec.write_numbers(message, "timestep_weights", self.timestep_weights)
        if entries := self.timestep_range:
            message.timestep_start, message.timestep_stop = entries.start, entries.stop
        if not (denoising.model and denoising.model.schedule is denoising.schedule):
            message.schedule.CopyFrom(codec.schedule_message(denoising.required_schedule()))


@cache
def _reply_options(outputs: frozenset[str], dtype: DType, is_hosted: bool) -> bytes:
    """The client needs the scales only to check that a hosted model has the expected schedule."""
    codes = [codec.OUTPUT_CODES[name] for name in outputs]
    options = prep_pb2.ReplyOptions(
        outputs=codes, dtype=codec.DTYPE_CODES[dtype], omit_scales=not is_hosted
    )
    return options.SerializeToString()
