"""A frozen source model on its device: a denoiser, and a pipeline's VAE and text encoders."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ddpm_prep._core import families, formulas
from ddpm_prep._core.conditioning import Conditioning
from ddpm_prep._core.formulas import HostArray, Tensors
from ddpm_prep._core.info import ModelInfo
from ddpm_prep_server.models import loading, tuning
from ddpm_prep_server.models.spec import ModelSpec
from ddpm_prep_server.models.stage import Stage

Outputs = dict[str, torch.Tensor]
_MICRO_BATCH = 16


class HostedModel:
    """Its stages give float32. Each is None where the model lacks that part."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        loaded = loading.load(spec, device)
        self._precision = loaded.precision
        self.module, self.parts = loaded.denoiser, loaded.parts
        self._vae, self._text, self._device = loaded.parts.get("vae"), loaded.text, device
        self.fit = replace(
            loaded.fit,
            channels=spec.channels or loaded.fit.channels,
            size=loaded.fit.size if spec.size is None else spec.size or None,
        )
        vae = None if self._vae is None else self._vae.config
        look_ahead, area = tuning.look_ahead(spec, loaded.family, self._precision.on_gpu)
        self.info = ModelInfo(
            name=spec.name,
            fingerprint=loaded.fingerprint,
            precision=self._precision.name(_weights_type(loaded)),
            schedule=loaded.schedule,
            channels=self.fit.channels,
            size=self.fit.size,
            required_conditions=tuple(n for n, c in self.fit.conditions.items() if c.required),
            micro_batch=spec.micro_batch or _MICRO_BATCH,
            full_fingerprint=loaded.full_fingerprint,
            family=loaded.family.name,
            parts=tuple(n for n, part in loaded.parts.items() if isinstance(part, torch.nn.Module)),
            pixel_channels=vae.in_channels if vae else None,
            pixels_per_latent=2 ** (len(vae.block_out_channels) - 1) if vae else None,
            takes_prompts=self._text is not None,
            size_multiple=self.fit.size_multiple,
            look_ahead=look_ahead,
            look_ahead_area=area,
            takes_latents=self.fit.takes_latents,
            lacks_denoiser=self.module is None,
        )

        if self.module is not None:
            self._forward = tuning.tuned(self.module, spec, device)
        if spec.offload:
            tuning.offload(self.parts, device)
        if self._vae is not None:
            tuning.tune_vae(self._vae, spec, device)
        torch.get_device_module(device).synchronize()  # The weights went up on the default stream.

        def stage(name: str, function: Any) -> Stage:
            return Stage(spec.name, name, function)

        self.predict = None if self.module is None else stage("denoiser", self._predict)
        self.encode = stage("encoder", self._encode) if vae else None
        self.decode = stage("decoder", self._decode) if vae else None
        self.embed = stage("text encoder", self._embed) if self._text else None
        self.embedding: Tensors = {}

    def learn_embedding(self, trial: Tensors) -> None:
        """Any prompt's embedding has the shapes of every other's, and of a trial's when padded."""
        assert self._text is not None
        padding = (0, 0), (0, self._text.tokens_left_out_of_trial), (0, 0)
        tokens = np.pad(trial["encoder_hidden_states"], padding, mode="edge")
        embedding = trial | {"encoder_hidden_states": tokens}
        self.embedding = embedding
        self.info = replace(self.info, embedding_bytes=sum(a.nbytes for a in embedding.values()))

    def check(self, shape: tuple[int, ...], given: Conditioning) -> None:
        """Refuse a batch that does not fit, before its prompts are embedded."""
        conditions = self.info.default_conditions(shape) | dict(given.arrays)
        for name, row in self.embedding.items() if given.prompts else ():
            conditions[name] = np.broadcast_to(row, (shape[0], *row.shape[1:]))
        self.fit.check(self.info.name, shape, conditions, needs_all=self.module is not None)

    def is_cut(self, prompt: str) -> bool:
        """Whether the pipeline drops the end of this prompt. Any thread may ask, at any time."""
        return self._text is not None and self._text.is_cut(prompt)

    def _predict(
        self, x_t: torch.Tensor, timesteps: torch.Tensor, /, **conditions: torch.Tensor
    ) -> Outputs:
        keywords = {name: self._as_argument(name, value) for name, value in conditions.items()}
        times = timesteps.float() if timesteps.is_floating_point() else timesteps
        with self._precision.applied("denoiser", self._device):
            prediction = families.predict(
                self._forward, x_t.float(), times, keywords, inner=self.module
            )
        return _float32(prediction=prediction)

    def _encode(self, pixels: torch.Tensor) -> Outputs:
        assert self._vae is not None
        if pixels.dtype == torch.uint8:  # As bytes they are quicker to hash and to upload.
            # The constants are tensors, or CUDA would multiply by a reciprocal.
            constants = torch.tensor([formulas.PIXEL_SCALE, 1.0], device=pixels.device)
            pixels = formulas.from_pixels(pixels.float(), *constants)
        with self._precision.applied("vae", self._device):
            posterior = self._vae.encode(pixels.float()).latent_dist
        mean, std = families.scale_posterior(posterior.mean, posterior.std, self._vae)
        return _float32(mean=mean, std=std)

    def _decode(self, latents: torch.Tensor) -> Outputs:
        with self._precision.applied("vae", self._device):
            return _float32(pixels=families.decode(latents.float(), self._vae))

    def _embed(self, prompts: HostArray, *, is_trial: bool = False) -> Outputs:
        assert self._text is not None
        with self._precision.applied("text encoder", self._device):
            return _float32(**self._text.embed(prompts.tolist(), self._device, is_trial=is_trial))

    def _as_argument(self, name: str, value: torch.Tensor) -> torch.Tensor:
        if value.is_floating_point():
            return value.float()
        condition = self.fit.conditions.get(name)
        return value.long() if condition and condition.classes else value


def _weights_type(loaded: loading.Loaded) -> torch.dtype:
    """The denoiser's, or without one the text encoder's."""
    module = loaded.parts.get("text_encoder") if loaded.denoiser is None else loaded.denoiser
    weights = () if module is None else module.parameters()
    return next((weight.dtype for weight in weights if weight.is_floating_point()), torch.float32)


def _float32(**outputs: torch.Tensor) -> Outputs:
    """Copies, because a compiled model may write its next output into the same memory."""
    layout = torch.contiguous_format
    return {n: t.to(torch.float32, memory_format=layout, copy=True) for n, t in outputs.items()}
