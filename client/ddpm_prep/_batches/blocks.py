"""Joins the requests of several steps into one, so that they share a forward pass.

The steps of one such request are a block. A GPU is far more efficient on a block of sixteen samples
than on sixteen single ones. The reply is then cut back into steps.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ddpm_prep._batches.request import BatchRequest
from ddpm_prep._core.conditioning import Conditioning
from ddpm_prep._core.formulas import HostArray
from ddpm_prep._core.layout import Padding
from ddpm_prep._core.schedules.levels import Levels


def capacity_of(request: BatchRequest) -> int:
    """How many samples like this request's its model takes in a block. 0 if it takes no blocks."""
    model = request.denoising.model
    return model.samples_ahead(request.layout.shape) if model else 0


def key_of(request: BatchRequest) -> str:
    """Requests can be joined if their keys are equal. It is "" if the denoiser is not needed.

    Saved states hold keys, so a key is the same in every process.
    """
    denoising, layout, weights = request.denoising, request.layout, request.timestep_weights
    if not (denoising.model and layout.has_source_output):
        return ""
    traits = (
        (denoising.model.name, denoising.required_schedule().fingerprint),
        (layout.shape[1:], layout.working.name, layout.result.name, sorted(request.remote)),
        (_row_forms(request.inputs), _row_forms(request.for_source.arrays)),
        (bool(request.for_source.prompts), bool(request.for_trainer.prompts)),
        (bool(request.seed), bool(request.levels), request.timestep_range),
    )
    weight_bytes = b"" if weights is None else weights.tobytes()
    return hashlib.sha256(repr(traits).encode() + weight_bytes).hexdigest()[:16]


def join(requests: Sequence[BatchRequest], padding: Padding) -> BatchRequest:
    """One request for the samples of all, which have equal keys and are in order of their steps."""
    first = requests[0]
    if len(requests) == 1:
        return first._replace(padding=padding)
    count = sum(request.size for request in requests)
    levels = [request.levels for request in requests if request.levels]
    # Of the trainer's conditioning, a download needs only the prompts, to fetch their embeddings.
    prompts = [Conditioning({}, request.for_trainer.prompts) for request in requests]
    return first._replace(
        layout=replace(first.layout, shape=(count, *first.layout.shape[1:])),
        inputs={n: np.concatenate([each.inputs[n] for each in requests]) for n in first.inputs},
        levels=Levels.concatenate(levels) if levels else None,
        for_trainer=Conditioning.concatenate(prompts),
        for_source=Conditioning.concatenate([request.for_source for request in requests]),
        positions=tuple(
            request.seed.first_position + row
            for request in requests
            if request.seed
            for row in range(request.size)
        ),
        padding=padding,
    )


def _row_forms(arrays: Mapping[str, HostArray]) -> list[tuple[str, tuple[int, ...], str]]:
    return sorted((name, array.shape[1:], array.dtype.name) for name, array in arrays.items())
