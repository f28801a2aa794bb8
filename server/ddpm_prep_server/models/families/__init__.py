"""The model families, a file for each. A new one is such a file, and an entry in `FAMILIES`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ddpm_prep._core.families import denoiser_class
from ddpm_prep.errors import InvalidInput
from ddpm_prep_server.models.families import dit, flux, plain, sd3, unet
from ddpm_prep_server.models.families.family import Family

# The first with a denoiser's class is its family, unless its pipeline names another.
FAMILIES = (
    unet.PIXEL_UNET,
    unet.CONDITIONAL_UNET,
    unet.STABLE_DIFFUSION,
    unet.SDXL,
    sd3.SD3,
    flux.FLUX,
    dit.DIT,
)


def of_config(config: Mapping[str, Any], pipeline: str) -> Family:
    """The family of the denoiser that has this config, in the pipeline of that class."""
    name = str(config.get("_class_name"))
    if name == "Transformer2DModel" and config.get("norm_type") == "ada_norm_zero":
        name = dit.DIT.denoiser  # The published DiTs are older than their class.
    candidates = [family for family in FAMILIES if family.denoiser == name]
    if not candidates:
        known = ", ".join(dict.fromkeys(family.denoiser for family in FAMILIES))
        raise InvalidInput(f"its denoiser is a {name}; use {known}, or a factory")
    _check_channels(config)
    return next((family for family in candidates if family.pipeline == pipeline), candidates[0])


def of_factory(denoiser: Any) -> Family:
    """The family of a bare module that the operator made, which runs in the precision it has."""
    family = plain.PLAIN
    if name := denoiser_class(denoiser):
        family = of_config({**denoiser.config, "_class_name": name}, pipeline="")
    return replace(family, name="factory", is_half_on_gpu=False)


def _check_channels(config: Mapping[str, Any]) -> None:
    taken, given = config.get("in_channels"), config.get("out_channels")
    if taken and given and given not in (taken, 2 * taken):
        raise InvalidInput(
            f"it maps {taken} channels to {given}, as models for inpainting, editing or upscaling "
            "do; a denoiser gives as many as it takes, or twice as many"
        )
