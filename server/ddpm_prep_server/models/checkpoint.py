"""Finds each piece of a model: in its repository, in a single file, or where an option says."""

import logging
import math
from typing import Any

import torch

from ddpm_prep._core.schedules.diffusers_config import flow_shift
from ddpm_prep._core.schedules.schedule import Schedule
from ddpm_prep.errors import InvalidInput
from ddpm_prep_server.models import families, reading, repository
from ddpm_prep_server.models.placing import StoredPart
from ddpm_prep_server.models.repository import Repository
from ddpm_prep_server.models.single_file import SingleFile
from ddpm_prep_server.models.spec import ModelSpec, is_single_file
from ddpm_prep_server.telemetry import logs

ALONE = "add the option encoders=false to host its denoiser alone"
_AUTOENCODERS = ("vae", "vqvae", "movq")  # their names in the index of diffusers' pipelines


class Checkpoint:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._single = spec, None
        if is_single_file(spec.location):
            self._single = SingleFile(repository.find_file(spec.location, spec.revision))
            self._files = _configs_of(self._single, spec)
        else:
            self._files = Repository(spec.location, spec.revision)
        files = self._files
        if spec.variant and not files.has_variant(spec.variant):
            raise InvalidInput(f"none of its parts has the variant {spec.variant}")
        config_file = files.first_of(repository.DENOISER_CONFIGS)
        self._denoiser_folder = config_file.rpartition("/")[0]
        self._denoiser_config = files.read(config_file)
        self._index = files.read(repository.INDEX) if repository.INDEX in files.names else {}
        self._pipeline = str(self._index.get("_class_name"))
        self.family = families.of_config(self._denoiser_config, self._pipeline)
        self.takes_latents = any(map(self._listed_class, _AUTOENCODERS))

    def schedules(self) -> tuple[Schedule, Schedule]:
        """The scheduler's own, and that with a file's markers and the operator's options."""
        spec, files = self._spec, self._files
        config = files.read(files.first_of(repository.SCHEDULER_CONFIGS))
        own, changes = Schedule.from_diffusers(config), {}
        if self._single:
            changes = self._single.markers()
        if spec.prediction_type:
            changes["prediction_type"] = spec.prediction_type
        if spec.zero_terminal_snr is not None:
            changes["rescale_betas_zero_snr"] = spec.zero_terminal_snr
        if changes and flow_shift(config):
            raise InvalidInput("it is a flow, which takes no prediction_type or zero_terminal_snr")
        if "prediction_type" in changes:
            changes["predict_epsilon"] = None  # Old configs say it this way.
        return own, Schedule.from_diffusers(config | changes)

    def other_parts(self) -> dict[str, str]:
        """The class of each part beside the denoiser. There is none if that is hosted alone."""
        spec = self._spec
        if not (spec.encoders and (self._index or spec.pipeline_options)):
            return {}
        try:
            return self._parts_of_pipeline()
        except InvalidInput as cause:
            if spec.pipeline_options:
                option = spec.pipeline_options[0]
                raise InvalidInput(f"the option {option} needs a pipeline, but {cause}") from None
            if self.family.denoiser_part != "unet":
                raise InvalidInput(f"{cause}; {ALONE}") from None
            if self.takes_latents or "text_encoder" in self._index:
                logs.log(logging.WARNING, "denoiser alone", model=spec.name, cause=str(cause))
            return {}

    def denoiser(self) -> StoredPart:
        return self._find(self.family.denoiser_part, self._denoiser_folder, self.family.denoiser)

    def denoiser_without_weights(self) -> Any:
        """It still tells which batches the model takes."""
        with torch.device("meta"):
            model_class = reading.part_class(self.family.denoiser_part, self.family.denoiser)
            return model_class.from_config(self._denoiser_config)

    def module(self, name: str, class_name: str) -> StoredPart:
        if name == "vae" and self._spec.vae:
            return self._other_vae(self._spec.vae, class_name)
        return self._find(name, name, class_name)

    def tokenizer(self, name: str, class_name: str) -> Any:
        return reading.tokenizer(self._files, name, class_name)

    def _find(self, name: str, folder: str, class_name: str) -> StoredPart:
        if self._single and (keys := self._single.keys_of(name, self.family)):
            return self._single.part(self._files, folder, class_name, keys)
        if self._single and name == self.family.denoiser_part:
            raise InvalidInput(f"the file has no weights of a {name}")
        return reading.from_folder(self._files, folder, class_name, self._spec.variant)

    def _other_vae(self, location: str, class_name: str) -> StoredPart:
        if is_single_file(location):  # It has no config, so it takes the pipeline's.
            return SingleFile(repository.find_file(location)).part(self._files, "vae", class_name)
        files = Repository(location)
        config_file = files.first_of(("vae/config.json", "config.json"))
        config = files.read(config_file)
        if config.get("_class_name") != class_name:
            raise InvalidInput(f"{location} is a {config.get('_class_name')}, not a {class_name}")
        if "vae/config.json" in self._files.names:
            _check_same_latents(config, self._files.read("vae/config.json"))
        return reading.from_folder(files, config_file.rpartition("/")[0], class_name, None)

    def _listed_class(self, part: str) -> str | None:
        class_name: str | None = self._index.get(part, [None])[-1]
        return class_name

    def _parts_of_pipeline(self) -> dict[str, str]:
        family = self.family
        if not self._index:
            raise InvalidInput(f"it has no {repository.INDEX}")
        if family.pipeline != self._pipeline:
            whole = ", ".join(each.pipeline for each in families.FAMILIES if each.pipeline)
            raise InvalidInput(
                f"it is a {self._pipeline} with a {family.denoiser}, and only {whole} are hosted "
                "whole"
            )
        found = {}
        for name, allowed in family.parts.items():
            if name == "vae" and self._spec.vae:
                found[name] = allowed[0]
            elif (class_name := self._listed_class(name)) and self._files.names_of(name):
                found[name] = class_name
        if not found.keys() >= set(family.optional_parts):
            found = {name: found[name] for name in found if name not in family.optional_parts}
        for name, allowed in family.parts.items():
            if name not in found and name not in family.optional_parts:
                raise InvalidInput(f"it lacks its {name}")
            if name in found and found[name] not in allowed:
                raise InvalidInput(f"its {name} is a {found[name]}, not a {' or '.join(allowed)}")
        return found


def _configs_of(file: SingleFile, spec: ModelSpec) -> Repository:
    if spec.config:
        return Repository(spec.config)
    is_told = spec.prediction_type or "prediction_type" in file.markers()
    if file.is_stable_diffusion_2() and not is_told:
        raise InvalidInput(
            "a file of Stable Diffusion 2 does not say what it predicts; add prediction_type="
            "epsilon for a model of 512 pixels, or prediction_type=v_prediction for one of 768"
        )
    inferred = file.infer_config()
    logs.log(logging.INFO, "config inferred", model=spec.name, config=inferred)
    try:
        return Repository(inferred)
    except Exception as error:  # The hub's client raises many kinds.
        raise InvalidInput(
            f"its configs and tokenizers should be those of {inferred}, but: {error}. "
            "Name a folder or a hub id that has them with config="
        ) from error


def _check_same_latents(given: dict[str, Any], own: dict[str, Any]) -> None:
    """SDXL's VAE has the shapes of Stable Diffusion's. Only their scaling tells them apart."""
    for setting, default in ("scaling_factor", 0.18215), ("shift_factor", 0):  # AutoencoderKL's
        found, expected = given.get(setting) or default, own.get(setting) or default
        if not math.isclose(found, expected, rel_tol=1e-3):
            raise InvalidInput(
                f"that VAE has {setting} {found} but the denoiser was trained on latents with "
                f"{expected}, so it is for another model"
            )
