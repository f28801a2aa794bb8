"""Flux. Its dev models embed a guidance scale, and schnell does not."""

from typing import Any

from ddpm_prep_server.models.families.family import (
    VAE,
    VAE_PREFIXES,
    Family,
    clip,
    joint_attention_conditions,
    t5,
)
from ddpm_prep_server.models.fit import Condition, Fit


def _fit(transformer: Any) -> Fit:
    config = transformer.config
    conditions = joint_attention_conditions(config)
    if config.guidance_embeds:
        conditions["guidance"] = Condition(required=False, row_shape=())
    return Fit(config.in_channels // 4, None, 2, conditions, small_side=2)


def _prompt_options(config: Any) -> dict[str, Any]:
    # T5 gets no attention mask here, so the length that it is padded to moves every token.
    return {"prompt_2": None, "max_sequence_length": 512 if config.guidance_embeds else 256}


FLUX = Family(
    "flux",
    "FluxTransformer2DModel",
    _fit,
    look_ahead_area=2 * 128 * 128,
    pipeline="FluxPipeline",
    parts=VAE | clip() | t5("_2"),
    embeddings={"encoder_hidden_states": 0, "pooled_projections": 1},
    prompt_options=_prompt_options,
    single_file_prefixes={
        **VAE_PREFIXES,
        "text_encoder": ("text_encoders.clip_l.",),
        "text_encoder_2": ("text_encoders.t5xxl.",),
    },
)
