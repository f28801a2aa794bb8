"""Reads Prepare, Reconstruct and Draw requests into jobs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ddpm_prep._core import rules
from ddpm_prep._core.conditioning import UNCONDITIONED, Conditioning, Prompts
from ddpm_prep._core.denoising import Denoising
from ddpm_prep._core.image_set import ImageSet
from ddpm_prep._core.info import Limits, ModelInfo
from ddpm_prep._core.layout import forms
from ddpm_prep._wire import codec, framing
from ddpm_prep._wire.info import describe_model
from ddpm_prep.errors import InvalidInput, ModelMismatch
from ddpm_prep.v1 import prep_pb2
from ddpm_prep_server.compute import sampling
from ddpm_prep_server.compute.job import Drawn, Job, SampleSeeds
from ddpm_prep_server.rpc import fields
from ddpm_prep_server.rpc.layouts import Layouts

_PREDICTIONS = ("source_prediction", "adapted_prediction")


class JobReader:
    def __init__(self, models: Mapping[str, ModelInfo], limits: Limits, server_name: str) -> None:
        self.models, self.limits, self._server_name = models, limits, server_name
        self._layouts = Layouts(models, limits)

    def prepare(self, request: prep_pb2.PrepareRequest, payloads: framing.Payloads) -> Job:
        seed = request.seed if request.HasField("seed") else None
        rules.check_noise_or_seed(request.HasField("noise"), seed is not None)
        return self._from_tensors(request, payloads, ("images", "noise", *_PREDICTIONS), seed)

    def reconstruct(self, request: prep_pb2.ReconstructRequest, payloads: framing.Payloads) -> Job:
        branches: tuple[Any, ...] = (*_PREDICTIONS, "model")
        rules.check_some_branch(any(map(request.HasField, branches)))
        return self._from_tensors(request, payloads, ("x_t", *_PREDICTIONS), None)

    def draw(
        self, request: prep_pb2.DrawRequest, image_set: ImageSet, reserve: Callable[[int], None]
    ) -> Job:
        """The job gets copies of its images, so that it keeps no evicted set alive.

        `reserve` is called with their size before they are made.
        """
        count = rules.integer("count", request.count, 1)
        batch_size = rules.integer("global_batch_size", request.global_batch_size, 1, 2**62)
        denoising = self._denoising(request)
        choices = fields.read_choices(request, denoising, self.limits)
        given = UNCONDITIONED
        if denoising.model:
            its_own = image_set.source_conditions, image_set.source_prompts
            given = denoising.for_source(image_set.for_trainer, *its_own)
        images = "images", (count, *image_set.shape[1:]), image_set.images.dtype
        layout, price = self._layouts.read(
            request.reply, "images", (images,), denoising.model, True
        )
        if request.flip:
            layout.check_can_flip(denoising.model)
        row_bytes = sum(rows[0].nbytes for rows in (image_set.images, *given.arrays.values()))
        row_bytes += image_set.prompt_bytes if given.prompts else 0
        reserve(2 * count * row_bytes)

        key = sampling.stream_key(request.seed, image_set.id)
        positions = fields.read_positions(request, count)
        indices = sampling.image_indices(
            key, positions, len(image_set), batch_size, self.limits.max_set_images
        )
        flipped = sampling.flips(key, positions) if request.flip else np.zeros(count, np.bool_)
        if request.shared_timestep:
            entries = sampling.shared_timesteps(key, positions // batch_size, choices)
        else:
            entries = sampling.timesteps(key, positions, choices)
        return Job(
            layout,
            price,
            denoising,
            denoising.levels(count, None, denoising.required_schedule().times[entries]),
            {"images": image_set.gather(indices, flipped)},
            given[indices],
            SampleSeeds(key, positions),
            padding=fields.read_padding(request, count, self.limits),
            drawn=Drawn(batch_size, indices, flipped),
        )

    def embed(self, request: prep_pb2.EmbedRequest) -> tuple[ModelInfo, Prompts]:
        model, count = self._find_model(request.model), len(request.prompts)
        Denoising.read(None, None, model).check_takes_prompts(True)
        self.limits.check("max_piece_samples", "the number of prompts", count)
        size = count * model.embedding_bytes + 1024
        self.limits.check("max_message_bytes", "the reply's size in bytes", size)
        prompts = fields.read_prompts(request, "prompts", count)
        if not prompts:
            raise InvalidInput("prompts is empty; give at least one")
        return model, prompts

    def _from_tensors(
        self, request: Any, payloads: framing.Payloads, names: tuple[str, ...], seed: int | None
    ) -> Job:
        inputs = fields.read_tensors(request, names, payloads)
        denoising = self._denoising(request)
        if denoising.model and "source_prediction" in inputs:
            raise InvalidInput("give at most one of source_prediction and model; got both")
        layout, price = self._layouts.read(
            request.reply, names[0], forms(inputs), denoising.model, seed is not None
        )
        count, first_index = layout.shape[0], request.first_index
        for name in _PREDICTIONS:
            if name in inputs:
                inputs[name] = rules.mean_channels(name, inputs[name], layout.shape)

        alpha_bar_t = fields.read_numbers(request, "alpha_bar_t", self.limits)
        timesteps = fields.read_timesteps(request, self.limits)
        seeds = None if seed is None else SampleSeeds(seed, fields.read_positions(request, count))
        if seeds and alpha_bar_t is None and timesteps is None:
            choices = fields.read_choices(request, denoising, self.limits)
            timesteps = denoising.required_schedule().times[sampling.timesteps(*seeds, choices)]
        elif "images" in inputs:
            rules.check_nothing_to_draw(
                timestep_weights=bool(request.timestep_weights),
                timestep_start=bool(request.timestep_start),
                timestep_stop=request.HasField("timestep_stop"),
            )
        levels = denoising.levels(count, alpha_bar_t, timesteps, first_index)
        given = _read_conditioning(request, denoising, count)
        padding = fields.read_padding(request, count, self.limits)
        return Job(layout, price, denoising, levels, inputs, given, seeds, first_index, padding)

    def _denoising(self, request: Any) -> Denoising:
        schedule = fields.read_schedule(request, self.limits)
        prediction_type = codec.read_prediction_type(request.prediction_type)
        if not request.HasField("model"):
            return Denoising.read(schedule, prediction_type)
        model = self._find_model(request.model, prediction_type)
        return Denoising.read(schedule, prediction_type or model.schedule.prediction_type, model)

    def _find_model(
        self, wanted: prep_pb2.ModelCall, prediction_type: str | None = None
    ) -> ModelInfo:
        """If the caller says which model it expects, any other is a mismatch, not bad input."""
        model = self.models.get(wanted.name)
        if not wanted.full_fingerprint:
            rules.check_model_name(wanted.name, self.models)
            return self.models[wanted.name]
        if model is None:
            raise ModelMismatch(f"it is not hosted on {self._server_name}")
        predicts = model.schedule.prediction_type
        is_same = wanted.full_fingerprint == model.full_fingerprint
        if not is_same or prediction_type not in (None, predicts):
            raise ModelMismatch(f"it has {describe_model(model)} on {self._server_name}")
        return model


def _read_conditioning(request: Any, denoising: Denoising, count: int) -> Conditioning:
    if not (request.conditions or request.prompts):
        return UNCONDITIONED
    if request.conditions and not denoising.model:
        raise InvalidInput("conditions were given without a model to pass them to")
    denoising.check_takes_prompts(bool(request.prompts))
    return Conditioning(
        fields.read_conditions("conditions", request.conditions, count, request.first_index),
        fields.read_prompts(request, "prompts", count, request.first_index),
    )
