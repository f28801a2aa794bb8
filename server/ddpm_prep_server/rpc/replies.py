"""Lays out the reply to a job, so that the job can write its tensors straight into it."""

from dataclasses import dataclass
from io import BytesIO
from typing import Any

import numpy as np

from ddpm_prep._core import rules
from ddpm_prep._core.dtypes import FLOAT64
from ddpm_prep._core.formulas import Tensors
from ddpm_prep._core.layout import Layout
from ddpm_prep._wire import codec, framing
from ddpm_prep.errors import InvalidInput
from ddpm_prep.v1 import prep_pb2
from ddpm_prep_server.compute.job import Job


class ReplyWriter:
    """Fill `tensors`, and then call `serialize`.

    The tensors lie in the client's shared memory if the request has `spans`. Otherwise large ones
    lie inside the serialized reply, and small ones are copied into it at the end.
    """

    def __init__(
        self,
        job: Job,
        response: Any,
        options: prep_pb2.ReplyOptions,
        spans: framing.Payloads | None,
    ) -> None:
        layout = job.layout
        self._response, self._as_values = response, options.as_values
        self._is_shared = spans is not None
        self._serialized: BytesIO | None = None
        _describe(job, response.batch, options.omit_scales)
        if spans is not None:
            self.tensors = _in_shared_memory(job, spans)
        elif self._as_values or layout.elements * layout.result.itemsize < framing.SMALL_BYTES:
            self.tensors = {n: np.empty(layout.shape_of(n), layout.result) for n in layout.outputs}
        else:
            self._serialized, self.tensors = _serialize_with_gaps(response, layout)

    def serialize(self) -> bytes:
        if self._serialized:
            self.tensors.clear()  # A BytesIO copies its buffer if any view of it is left.
            return self._serialized.getvalue()
        for name, array in self.tensors.items():
            message = getattr(self._response.batch, name)
            if self._is_shared:
                codec.describe(message, array.shape, array.dtype)
            else:
                codec.write_tensor(message, array, self._as_values)
        return bytes(self._response.SerializeToString())


def _in_shared_memory(job: Job, spans: framing.Payloads) -> Tensors:
    """The outputs, as arrays over the spans that the client named for them."""
    layout = job.layout
    found: Tensors = {}
    for name in spans.keys() - job.inputs.keys() - layout.outputs:
        raise InvalidInput(
            f"spans has {rules.brief(name)}, which is neither an input nor an output"
        )
    for name in layout.outputs:
        needed, given = layout.bytes_of(name), len(spans.get(name, b""))
        if given != needed:
            raise InvalidInput(
                f"the span of {name} has {given} bytes but the tensor needs {needed}"
            )
        found[name] = np.ndarray(layout.shape_of(name), layout.result, spans[name])
    return found


def _describe(job: Job, batch: prep_pb2.Batch, omit_scales: bool) -> None:
    """Fill in all of the reply but its tensors."""
    levels = job.levels
    if not omit_scales:
        signal_scale, noise_scale = levels.scales(FLOAT64)
        codec.write_numbers(batch, "signal_scale", signal_scale)
        codec.write_numbers(batch, "noise_scale", noise_scale)
        if levels.alpha_bar_t is not None:
            codec.write_numbers(batch, "alpha_bar_t", levels.alpha_bar_t)
    if levels.timesteps is not None:
        codec.write_timesteps(batch, levels.timesteps)
    batch.prediction_type = codec.PREDICTION_TYPE_CODES[job.denoising.prediction_type]
    if model := job.denoising.model:
        batch.model_fingerprint, batch.model_precision = model.fingerprint, model.precision
        batch.model_full_fingerprint = model.full_fingerprint
    if job.drawn:
        codec.write_numbers(batch, "image_indices", job.drawn.image_indices)
        codec.write_numbers(batch, "flipped", job.drawn.flipped)


@dataclass
class _Gap:
    """Stands for a tensor's bytes while the reply is laid out."""

    name: str
    nbytes: int

    def __len__(self) -> int:
        return self.nbytes


def _serialize_with_gaps(response: Any, layout: Layout) -> tuple[BytesIO, Tensors]:
    """The serialized response with gaps for its tensors, and those gaps as arrays."""
    gaps = {}
    for name in layout.outputs:
        codec.describe(getattr(response.batch, name), layout.shape_of(name), layout.result)
        gaps[f"batch.{name}"] = _Gap(name, layout.bytes_of(name))
    parts = framing.splice(response, gaps)
    reply = BytesIO(bytes(sum(map(len, parts))))
    rest, arrays = reply.getbuffer(), {}
    for part in parts:
        place, rest = rest[: len(part)], rest[len(part) :]
        if isinstance(part, _Gap):
            arrays[part.name] = np.frombuffer(place, layout.result).reshape(
                layout.shape_of(part.name)
            )
        else:
            place[:] = part
    return reply, arrays
