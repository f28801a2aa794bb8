"""Reads Prepare, Reconstruct and Draw requests into jobs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ddpm_prep._core import rules
from ddpm_prep._core.conditioning import UNCONDITIONED, Conditioning, Prompts
from ddpm_prep._core.denoising import Denoising, Seed
from ddpm_prep._core.image_set import ImageSet
from ddpm_prep._core.info import Limits, ModelInfo
from ddpm_prep._core.layout import forms
from ddpm_prep._wire import codec, framing
from ddpm_prep.errors import InvalidInput
from ddpm_prep.v1 import prep_pb2
from ddpm_prep_server.compute import sampling
from ddpm_prep_server.compute.job import Drawn, Job
from ddpm_prep_server.rpc import fields
from ddpm_prep_server.rpc.layouts import Layouts
from ddpm_prep_server.sharing.admission import Ticket

_PREDICTIONS = ("source_prediction", "adapted_prediction")


class JobReader:
    def __init__(self, models: Mapping[str, ModelInfo], limits: Limits) -> None:
        self.models, self.limits = models, limits
        self._layouts = Layouts(models, limits)

    def prepare(self, request: prep_pb2.PrepareRequest, payloads: framing.Payloads) -> Job:
        seed = Seed(request.seed, request.first_position) if request.HasField("seed") else None
        rules.check_noise_or_seed(request.HasField("noise"), seed is not None)
        return self._from_tensors(request, payloads, ("images", "noise", *_PREDICTIONS), seed)

    def reconstruct(self, request: prep_pb2.ReconstructRequest, payloads: framing.Payloads) -> Job:
        branches: tuple[Any, ...] = (*_PREDICTIONS, "model")
        rules.check_some_branch(any(map(request.HasField, branches)))
        return self._from_tensors(request, payloads, ("x_t", *_PREDICTIONS), None)

    def draw(self, request: prep_pb2.DrawRequest, image_set: ImageSet, ticket: Ticket) -> Job:
        """The job holds copies of its images, so that it keeps no evicted set alive."""
        first, count = request.first_position, rules.integer("count", request.count, 1)
        batch_size = rules.integer("global_batch_size", request.global_batch_size, 1, 2**62)
        rules.check_positions(first, count)
        denoising = self._denoising(request)
        stop = request.timestep_stop if request.HasField("timestep_stop") else None
        weights = fields.read_weights(request, self.limits)
        choices = denoising.choices(request.timestep_start, stop, weights)
        given = UNCONDITIONED
        if denoising.model:
            its_own = image_set.source_conditions, image_set.source_prompts
            given = denoising.for_source(image_set.for_trainer, *its_own)
        images = "images", (count, *image_set.shape[1:]), image_set.images.dtype
        layout, price = self._layouts.read(
            request.reply, "images", (images,), denoising.model, True
        )
        row_bytes = sum(rows[0].nbytes for rows in (image_set.images, *given.arrays.values()))
        row_bytes += image_set.prompt_bytes if given.prompts else 0
        ticket.expect_request(ticket.nbytes + 2 * count * row_bytes)

        key = sampling.stream_key(request.seed, image_set.id)
        positions = sampling.positions(first, count)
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
            Seed(key, first),
            first,
            Drawn(image_set.id, batch_size, indices, flipped),
        )

    def embed(self, request: prep_pb2.EmbedRequest) -> tuple[ModelInfo, Prompts]:
        rules.check_model_name(request.model.name, self.models)
        model, count = self.models[request.model.name], len(request.prompts)
        Denoising.read(None, None, model).check_takes_prompts(True)
        self.limits.check("max_piece_samples", "the number of prompts", count)
        size = count * model.embedding_bytes + 1024
        self.limits.check("max_message_bytes", "the reply's size in bytes", size)
        prompts = fields.read_prompts(request, "prompts", count)
        if not prompts:
            raise InvalidInput("prompts is empty; give at least one")
        return model, prompts

    def _from_tensors(
        self, request: Any, payloads: framing.Payloads, names: tuple[str, ...], seed: Seed | None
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
        draws = seed is not None and alpha_bar_t is None and timesteps is None
        weights = fields.read_weights(request, self.limits) if "images" in inputs else None
        rules.check_weights_are_used(weights is not None, draws)
        if seed:
            rules.check_positions(seed.first_position, count)
        if seed and draws:
            positions = sampling.positions(seed.first_position, count)
            entries = sampling.timesteps(seed.key, positions, denoising.choices(weights=weights))
            timesteps = denoising.required_schedule().times[entries]
        levels = denoising.levels(count, alpha_bar_t, timesteps, first_index)
        given = _read_conditioning(request, denoising, count)
        return Job(layout, price, denoising, levels, inputs, given, seed, first_index)

    def _denoising(self, request: Any) -> Denoising:
        schedule = fields.read_schedule(request, self.limits)
        prediction_type = codec.read_prediction_type(request.prediction_type)
        if not request.HasField("model"):
            return Denoising.read(schedule, prediction_type)
        rules.check_model_name(request.model.name, self.models)
        model = self.models[request.model.name]
        return Denoising.read(schedule, prediction_type or model.schedule.prediction_type, model)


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
