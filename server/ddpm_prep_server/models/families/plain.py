"""Any other torch module, from a factory. What it takes is read from its `forward`."""

import inspect
from dataclasses import replace
from typing import Any

from ddpm_prep_server.models.families.family import sides
from ddpm_prep_server.models.families.unet import PIXEL_UNET
from ddpm_prep_server.models.fit import Condition, Fit


def _fit(module: Any) -> Fit:
    """The attribute names and the label `y` are guided-diffusion's."""
    parameters = list(inspect.signature(module.forward).parameters.values())[2:]
    conditions = {
        parameter.name: Condition(required=parameter.default is parameter.empty)
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    if "y" in conditions and getattr(module, "num_classes", None):
        conditions["y"] = Condition(row_shape=(), classes=module.num_classes)
    return Fit(
        channels=getattr(module, "in_channels", None),
        size=sides(getattr(module, "image_size", None)),
        conditions=conditions,
        takes_other_conditions=any(p.kind is p.VAR_KEYWORD for p in parameters),
    )


PLAIN = replace(PIXEL_UNET, denoiser="Module", fit=_fit)
