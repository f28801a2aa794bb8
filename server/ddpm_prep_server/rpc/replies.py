"""Runs a job into its reply."""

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
from ddpm_prep_server.compute import pipeline
from ddpm_prep_server.compute.job import Job, Source


def places(job: Job, spans: framing.Payloads) -> Tensors:
    """The arrays in a client's region that the outputs go to."""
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


def write(
    job: Job,
    source: Source | None,
    response: Any,
    options: prep_pb2.ReplyOptions,
    shared: Tensors | None,
) -> bytes:
    """Run the job. Returns `response`, serialized, with the result as its batch."""
    batch, as_values = response.batch, options.as_values
    _describe(job, batch, options.omit_scales)
    if shared:
        for name, array in pipeline.run(job, source, shared).items():
            codec.describe(getattr(batch, name), array.shape, array.dtype)
    elif as_values or job.layout.elements * job.layout.result.itemsize < framing.SMALL_BYTES:
        for name, array in pipeline.run(job, source).items():
            codec.write_tensor(getattr(batch, name), array, as_values)
    else:
        # gRPC sends only bytes, and joining finished arrays into them would be one more copy.
        # A BytesIO hands its buffer over without a copy once no view of it is left.
        reply, gaps = _lay_out(response, job.layout)
        pipeline.run(job, source, gaps)
        del gaps
        return reply.getvalue()
    return bytes(response.SerializeToString())


def _describe(job: Job, batch: prep_pb2.Batch, omit_scales: bool) -> None:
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
    name: str
    nbytes: int

    def __len__(self) -> int:
        return self.nbytes


def _lay_out(response: Any, layout: Layout) -> tuple[BytesIO, Tensors]:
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
