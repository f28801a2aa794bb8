"""Stable Diffusion 3 and 3.5."""

from typing import Any

from ddpm_prep_server.models.families.family import (
    VAE,
    VAE_PREFIXES,
    WITHOUT_GUIDANCE,
    Family,
    clip,
    joint_attention_conditions,
    t5,
)
from ddpm_prep_server.models.fit import Fit


def _fit(transformer: Any) -> Fit:
    config, patch = transformer.config, transformer.config.patch_size
    largest = config.pos_embed_max_size and config.pos_embed_max_size * patch
    conditions = joint_attention_conditions(config)
    return Fit(config.in_channels, None, patch, conditions, max_side=largest, small_side=patch)


SD3 = Family(
    "sd3",
    "SD3Transformer2DModel",
    _fit,
    look_ahead_area=4 * 128 * 128,
    pipeline="StableDiffusion3Pipeline",
    parts=VAE | clip() | clip("_2") | t5("_3"),
    optional_parts=tuple(t5("_3")),
    embeddings={"encoder_hidden_states": 0, "pooled_projections": 2},
    prompt_options=lambda config: WITHOUT_GUIDANCE | {"prompt_2": None, "prompt_3": None},
    single_file_prefixes={
        **VAE_PREFIXES,
        "text_encoder": ("text_encoders.clip_l.",),
        "text_encoder_2": ("text_encoders.clip_g.",),
        "text_encoder_3": ("text_encoders.t5xxl.",),
    },
)
