"""UNets: for pixels, for text, and inside the pipelines of Stable Diffusion 1, 2 and XL."""

from dataclasses import replace
from typing import Any

import torch

from ddpm_prep._core import families
from ddpm_prep_server.models.families.family import VAE, VAE_PREFIXES, Family, clip, sides
from ddpm_prep_server.models.fit import Condition, Fit

# The up blocks that resize to their skip connection, and so take sides that do not halve evenly.
_RESIZING = {"UpBlock2D", "CrossAttnUpBlock2D"}


def _fit(unet: Any) -> Fit:
    config = unet.config
    known = {"class_labels": _class_labels(unet)}
    optional = {}
    stride = multiple = 2 ** (len(config.block_out_channels) - 1)
    if families.denoiser_class(unet) == "UNet2DConditionModel":
        known |= _embeddings(config)
        optional["encoder_attention_mask"] = Condition(required=False, row_shape=(None,))
        if config.time_cond_proj_dim:
            optional["timestep_cond"] = Condition(False, (config.time_cond_proj_dim,))
        if _RESIZING.issuperset(config.up_block_types[:-1]):
            multiple = 1
    conditions = {name: known[name] for name in families.required_conditions(unet)} | optional
    size = sides(config.sample_size)
    return Fit(config.in_channels, size, multiple, conditions, small_side=2 * stride)


def _class_labels(unet: Any) -> Condition:
    if isinstance(unet.class_embedding, torch.nn.Embedding):
        return Condition(row_shape=(), classes=unet.class_embedding.num_embeddings)
    if unet.config.class_embed_type == "timestep":
        return Condition(row_shape=())
    if unet.config.class_embed_type == "identity":
        return Condition(row_shape=(unet.time_embedding.linear_2.out_features,))
    return Condition(row_shape=(unet.config.get("projection_class_embeddings_input_dim"),))


def _embeddings(config: Any) -> dict[str, Condition]:
    attended = config.cross_attention_dim
    attended = attended if isinstance(attended, int) else attended[-1]
    width = config.encoder_hid_dim or attended
    pooled = attended if config.encoder_hid_dim_type == "text_image_proj" else width
    conditions = {
        "encoder_hidden_states": Condition(row_shape=(None, width), example=(2, width)),
        "text_embeds": Condition(row_shape=(pooled,)),
        "image_embeds": Condition(row_shape=(pooled,)),
    }
    if config.addition_embed_type == "text_time":
        # The two share one projection. SDXL has six time ids, and its refiner five.
        total, each = config.projection_class_embeddings_input_dim, config.addition_time_embed_dim
        count = min(6, (total - 1) // each)
        conditions["text_embeds"] = Condition(row_shape=(None,), example=(total - count * each,))
        conditions["time_ids"] = Condition(row_shape=(None,), example=(count,))
    return conditions


PIXEL_UNET = Family(
    "unet", "UNet2DModel", _fit, look_ahead_area=24 * 256 * 256, is_half_on_gpu=False
)
CONDITIONAL_UNET = Family("unet", "UNet2DConditionModel", _fit, look_ahead_area=16 * 64 * 64)
STABLE_DIFFUSION = replace(
    CONDITIONAL_UNET,
    name="stable-diffusion",
    pipeline="StableDiffusionPipeline",
    pipeline_options={
        "safety_checker": None,
        "feature_extractor": None,
        "requires_safety_checker": False,
    },
    parts=VAE | clip(),
    embeddings={"encoder_hidden_states": 0},
    single_file_prefixes={**VAE_PREFIXES, "text_encoder": ("cond_stage_model.",)},
)
SDXL = replace(
    CONDITIONAL_UNET,
    name="sdxl",
    look_ahead_area=8 * 128 * 128,
    pipeline="StableDiffusionXLPipeline",
    pipeline_options={"add_watermarker": False},
    parts=VAE | clip() | clip("_2"),
    embeddings={"encoder_hidden_states": 0, "text_embeds": 2},
    single_file_prefixes={
        **VAE_PREFIXES,
        "text_encoder": ("conditioner.embedders.0.",),
        "text_encoder_2": ("conditioner.embedders.1.",),
    },
    exact_conditions=("text_embeds", "time_ids"),
)
