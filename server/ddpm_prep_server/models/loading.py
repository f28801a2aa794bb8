"""Loads a model from diffusers' formats or from the operator's factory.

Parts are loaded one by one, each by a class from a fixed list. So a repository's code never runs,
no other part is downloaded, and a weight that a part lacks is noticed.
"""

import hashlib
import pkgutil
import sys
from dataclasses import dataclass, replace
from typing import Any

import torch

from ddpm_prep._core.families import denoiser_class, unwrap_model
from ddpm_prep._core.schedules.schedule import Schedule
from ddpm_prep.errors import InvalidInput
from ddpm_prep_server.models import families, fingerprints, precision
from ddpm_prep_server.models.checkpoint import ALONE, Checkpoint
from ddpm_prep_server.models.families.family import Family
from ddpm_prep_server.models.fit import Fit
from ddpm_prep_server.models.lora import Lora
from ddpm_prep_server.models.placing import Placer
from ddpm_prep_server.models.precision import Precision
from ddpm_prep_server.models.spec import ModelSpec
from ddpm_prep_server.models.text_encoders import TextEncoders


@dataclass(frozen=True)
class Loaded:
    """A model whose parts are frozen and on their device."""

    family: Family
    precision: Precision
    schedule: Schedule
    fit: Fit
    denoiser: torch.nn.Module | None
    fingerprint: str
    full_fingerprint: str
    parts: dict[str, Any]  # modules and tokenizers, by pipeline name
    text: TextEncoders | None = None


def load(spec: ModelSpec, device: torch.device) -> Loaded:
    return _from_factory(spec, device) if spec.is_factory else _from_diffusers(spec, device)


def _from_factory(spec: ModelSpec, device: torch.device) -> Loaded:
    sys.path.append("")  # A console script does not look in the current folder by itself.
    module, schedule = _check_made(pkgutil.resolve_name(spec.location)())
    bare = unwrap_model(module)
    if not spec.weights:
        torch.nn.Module.float(module)
    elif denoiser_class(bare):
        torch.nn.Module.to(module, getattr(torch, spec.weights))
    else:
        raise InvalidInput(f"weights= is for diffusers' denoisers; use autocast={spec.weights}")
    family, parts = families.of_factory(bare), {"denoiser": module}
    fingerprint = weights = fingerprints.fingerprint(module)
    if (state := fingerprints.bare_state(module)).keys() != module.state_dict().keys():
        weights = fingerprints.hash_weights(state)
    full = fingerprints.full_fingerprint(parts, {"denoiser": weights}, {})
    fit = family.fit(bare)
    module.eval().requires_grad_(False).to(device)
    chosen = _precision(spec, family, device)
    return Loaded(family, chosen, schedule, fit, module, fingerprint, full, parts)


def _check_made(made: Any) -> tuple[torch.nn.Module, Schedule]:
    if not isinstance(made, tuple):
        fault = f"a {type(made).__name__}"
    elif len(made) != 2:
        fault = f"{len(made)} values"
    elif not isinstance(made[0], torch.nn.Module):
        fault = f"a {type(made[0]).__name__} as its first value"
    elif not isinstance(made[1], Schedule):
        fault = f"a {type(made[1]).__name__} as its second value"
    else:
        return made
    raise InvalidInput(
        f"the factory returned {fault}; it must return (torch.nn.Module, ddpm_prep.Schedule)"
    )


def _from_diffusers(spec: ModelSpec, device: torch.device) -> Loaded:
    checkpoint = Checkpoint(spec)
    family, classes = checkpoint.family, checkpoint.other_parts()
    for option in {"lora", "max_sequence_length", "clip_skip"} & set(spec.pipeline_options):
        if not family.embeddings:
            raise InvalidInput(f"a {family.pipeline} takes no {option}")
    own_schedule, schedule = checkpoint.schedules()
    lora = Lora(spec.lora, spec.lora_scale) if spec.lora else None

    chosen = _precision(spec, family, device)
    placer = Placer(chosen, device)
    if spec.denoiser:  # It comes first, since it takes the longest to hash.
        denoiser = placer.place(family.denoiser_part, "denoiser", checkpoint.denoiser())
    else:
        denoiser = checkpoint.denoiser_without_weights()
    parts = {name: _load_part(checkpoint, placer, name, classes[name], spec) for name in classes}
    fit = replace(family.fit(denoiser), takes_latents=checkpoint.takes_latents)
    if parts:
        fit = _of_pipeline(fit, family, parts["vae"])
    text = None
    if parts and family.embeddings:
        text = TextEncoders(family, parts | {family.denoiser_part: denoiser}, spec)

    options: dict[str, Any] = dict(text.changed_options) if text else {}
    if schedule != own_schedule:
        options["schedule"] = schedule.fingerprint, schedule.prediction_type
    hashes = placer.hashes()
    fingerprint = hashes.pop(family.denoiser_part, "")
    # A LoRA is named by its file, because the merged weights depend on the device's precision.
    if lora:
        options["lora"] = lora.identity
    if lora and fingerprint:
        fingerprint = hashlib.sha256(f"{fingerprint} + {lora.identity}".encode()).hexdigest()
    hashes["denoiser"] = fingerprint
    full = fingerprints.full_fingerprint(parts | {"denoiser": denoiser}, hashes, options)
    if lora and text:
        lora.merge_into(text.pipeline)

    if not spec.denoiser:
        return Loaded(family, chosen, schedule, fit, None, "", full, parts, text)
    parts[family.denoiser_part] = denoiser
    return Loaded(family, chosen, schedule, fit, denoiser, fingerprint, full, parts, text)


def _load_part(
    checkpoint: Checkpoint, placer: Placer, name: str, class_name: str, spec: ModelSpec
) -> Any:
    try:
        if name.startswith("tokenizer"):
            return checkpoint.tokenizer(name, class_name)
        stored = checkpoint.module(name, class_name)
        return placer.place(name, "vae" if name == "vae" else "text encoder", stored)
    except (OSError, ValueError) as error:
        cause = str(error).rstrip(".")
        if name == "vae" and spec.vae:
            raise InvalidInput(f"cannot use vae={spec.vae}: {cause}") from error
        raise InvalidInput(f"{cause}; mend its {name}, or {ALONE}") from error


def _precision(spec: ModelSpec, family: Family, device: torch.device) -> Precision:
    return Precision(spec, precision.has_gpu_defaults(device), family.is_half_on_gpu)


def _of_pipeline(fit: Fit, family: Family, vae: Any) -> Fit:
    """A text-to-image pipeline takes any size, and gives some conditions in one shape only."""
    if vae.config.latent_channels != fit.channels:
        raise InvalidInput(
            f"its VAE makes latents of {vae.config.latent_channels} channels but its denoiser "
            f"takes {fit.channels}"
        )
    exact = {
        name: replace(condition, row_shape=condition.example)
        for name, condition in fit.conditions.items()
        if name in family.exact_conditions
    }
    size = fit.size if fit.square else None
    return replace(fit, size=size, conditions={**fit.conditions, **exact}, takes_latents=True)
