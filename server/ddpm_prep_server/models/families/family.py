"""What the server knows of one family of models, and the parts that several families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ddpm_prep_server.models.fit import Condition, Fit

# A pipeline's folders, and the classes that are allowed in each.
Parts = Mapping[str, tuple[str, ...]]

VAE: dict[str, tuple[str, ...]] = {"vae": ("AutoencoderKL",)}
VAE_PREFIXES: dict[str, tuple[str, ...]] = {"vae": ("first_stage_model.", "vae.")}
WITHOUT_GUIDANCE = {"do_classifier_free_guidance": False}


@dataclass(frozen=True)
class Family:
    name: str
    denoiser: str  # its class in diffusers
    fit: Callable[[Any], Fit]  # reads from a denoiser which batches it takes
    look_ahead_area: int  # the samples times height times width of a block that fills a GPU
    is_half_on_gpu: bool = True  # whether its users run the denoiser in half precision

    # The rest is for a family that is hosted whole.
    pipeline: str | None = None  # its class in diffusers
    pipeline_options: Mapping[str, Any] = field(default_factory=dict)  # of that class's constructor
    parts: Parts = field(default_factory=dict)  # beside the denoiser
    optional_parts: tuple[str, ...] = ()  # that it can go without, all together
    embeddings: Mapping[str, int] = field(default_factory=dict)  # places in encode_prompt's result
    # The arguments of encode_prompt, given the denoiser's config.
    prompt_options: Callable[[Any], Mapping[str, Any]] = lambda config: WITHOUT_GUIDANCE
    # How the keys of each part beside the denoiser begin, in a checkpoint that is a single file.
    single_file_prefixes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    exact_conditions: tuple[str, ...] = ()  # whose example shape is the pipeline's only one

    @property
    def denoiser_part(self) -> str:
        return "unet" if self.denoiser.startswith("UNet") else "transformer"


def clip(suffix: str = "") -> dict[str, tuple[str, ...]]:
    return {
        f"text_encoder{suffix}": ("CLIPTextModel", "CLIPTextModelWithProjection"),
        f"tokenizer{suffix}": ("CLIPTokenizer", "CLIPTokenizerFast"),
    }


def t5(suffix: str) -> dict[str, tuple[str, ...]]:
    return {
        f"text_encoder{suffix}": ("T5EncoderModel",),
        f"tokenizer{suffix}": ("T5Tokenizer", "T5TokenizerFast"),
    }


def joint_attention_conditions(config: Any) -> dict[str, Condition]:
    """Of a transformer that attends to text and picture together."""
    width = config.joint_attention_dim
    return {
        "encoder_hidden_states": Condition(row_shape=(None, width), example=(2, width)),
        "pooled_projections": Condition(row_shape=(config.pooled_projection_dim,)),
    }


def sides(size: Any) -> tuple[int, ...] | None:
    return (size, size) if isinstance(size, int) else tuple(size or ()) or None
