"""Loads a model from diffusers format or from the operator's factory.

Parts are loaded one by one, each by a class from a fixed list. So a repository's code never runs,
no other part is downloaded, and a weight that a part lacks is noticed.
"""

import logging
import pkgutil
import sys
from dataclasses import dataclass, replace
from typing import Any

import torch

from ddpm_prep._core.families import denoiser_class, unwrap_model
from ddpm_prep._core.schedules.schedule import Schedule
from ddpm_prep.errors import InvalidInput
from ddpm_prep_server.models import families, fingerprints, precision, reading, repository
from ddpm_prep_server.models.families.family import Family
from ddpm_prep_server.models.fit import Fit
from ddpm_prep_server.models.placing import Placer
from ddpm_prep_server.models.precision import Precision
from ddpm_prep_server.models.repository import Repository
from ddpm_prep_server.models.spec import ModelSpec
from ddpm_prep_server.models.text_encoders import TextEncoders
from ddpm_prep_server.telemetry import logs

_ALONE = "add the option encoders=false to host its denoiser alone"
_AUTOENCODERS = ("vae", "vqvae", "movq")  # their names in the index of diffusers' pipelines


@dataclass(frozen=True)
class Loaded:
    """A model whose parts are frozen and on their device."""

    family: Family
    precision: Precision
    schedule: Schedule
    fit: Fit
    denoiser: torch.nn.Module
    weights: torch.dtype  # the denoiser's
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
    dtype = getattr(torch, spec.weights or "float32")
    return Loaded(family, chosen, schedule, fit, module, dtype, fingerprint, full, parts)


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
    files = Repository(spec.location, spec.revision)
    if spec.variant and not files.has_variant(spec.variant):
        raise InvalidInput(f"none of its parts has the variant {spec.variant}")
    config_file = files.first_of(repository.DENOISER_CONFIGS)
    index = files.read(repository.INDEX) if repository.INDEX in files.names else {}
    family = families.of_config(files.read(config_file), str(index.get("_class_name")))
    schedule = Schedule.from_diffusers(files.read(files.first_of(repository.SCHEDULER_CONFIGS)))
    others = _other_parts(spec, files, index, family)

    chosen = _precision(spec, family, device)
    placer = Placer(chosen, device)
    stored = reading.from_folder(files, config_file.rpartition("/")[0], family.denoiser, spec)
    denoiser = placer.place(family.denoiser_part, "denoiser", stored)
    takes_latents = any(index.get(name, [None])[-1] for name in _AUTOENCODERS)
    fit = replace(family.fit(denoiser), takes_latents=takes_latents)
    parts = {}
    for name, class_name in others.items():
        try:
            if name.startswith("tokenizer"):
                parts[name] = reading.tokenizer(files, name, class_name)
            else:
                stored = reading.from_folder(files, name, class_name, spec)
                parts[name] = placer.place(name, "vae" if name == "vae" else "text encoder", stored)
        except (OSError, InvalidInput) as error:
            raise InvalidInput(f"{str(error).rstrip('.')}; mend its {name}, or {_ALONE}") from error
    parts[family.denoiser_part] = denoiser

    text = None
    if others:
        fit = _of_pipeline(fit, family)
    if others and family.embeddings:
        text = TextEncoders(family, parts)
    hashes = placer.hashes()
    fingerprint = hashes["denoiser"] = hashes.pop(family.denoiser_part)
    named = {"denoiser" if part is denoiser else name: part for name, part in parts.items()}
    full = fingerprints.full_fingerprint(named, hashes, {})
    return Loaded(
        family, chosen, schedule, fit, denoiser, denoiser.dtype, fingerprint, full, parts, text
    )


def _precision(spec: ModelSpec, family: Family, device: torch.device) -> Precision:
    return Precision(spec, precision.has_gpu_defaults(device), family.is_half_on_gpu)


def _of_pipeline(fit: Fit, family: Family) -> Fit:
    """A text-to-image pipeline takes any size, and gives some conditions in one shape only."""
    exact = {
        name: replace(condition, row_shape=condition.example)
        for name, condition in fit.conditions.items()
        if name in family.exact_conditions
    }
    size = fit.size if fit.square else None
    return replace(fit, size=size, conditions={**fit.conditions, **exact})


def _other_parts(
    spec: ModelSpec, files: Repository, index: dict[str, Any], family: Family
) -> dict[str, str]:
    """The class of each part beside the denoiser. There is none if that is hosted alone."""
    if not (index and spec.encoders):
        return {}
    try:
        return _listed_parts(files, index, family)
    except InvalidInput as cause:
        if family.denoiser_part != "unet":
            raise InvalidInput(f"{cause}; {_ALONE}") from None
        if any(name in index for name in (*_AUTOENCODERS, "text_encoder")):
            logs.log(logging.WARNING, "denoiser alone", model=spec.name, cause=str(cause))
        return {}


def _listed_parts(files: Repository, index: dict[str, Any], family: Family) -> dict[str, str]:
    pipeline = str(index.get("_class_name"))
    if family.pipeline != pipeline:
        whole = ", ".join(each.pipeline for each in families.FAMILIES if each.pipeline)
        raise InvalidInput(
            f"it is a {pipeline} with a {family.denoiser}, and only {whole} are hosted whole"
        )
    listed = {name: index.get(name, [None])[-1] for name in family.parts}
    found = {name: each for name, each in listed.items() if each and files.names_of(name)}
    if not found.keys() >= set(family.optional_parts):
        found = {name: each for name, each in found.items() if name not in family.optional_parts}
    for name, allowed in family.parts.items():
        if name not in found and name not in family.optional_parts:
            raise InvalidInput(f"it lacks its {name}")
        if name in found and found[name] not in allowed:
            raise InvalidInput(f"its {name} is a {found[name]}, not a {' or '.join(allowed)}")
    return found
