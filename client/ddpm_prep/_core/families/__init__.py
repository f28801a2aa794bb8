"""How each family of models is called, for the hosted source and the trainer's model alike.

Classes are known by name and torch is looked up in sys.modules, so nothing heavy is imported.
"""

from ddpm_prep._core.families.denoisers import (
    default_conditions,
    denoiser_class,
    predict,
    required_conditions,
)
from ddpm_prep._core.families.vae import decode, scale_posterior
from ddpm_prep._core.families.wrappers import unwrap_model

__all__ = [
    "decode",
    "default_conditions",
    "denoiser_class",
    "predict",
    "required_conditions",
    "scale_posterior",
    "unwrap_model",
]
