"""Text-to-image pipelines in the published shapes, with random weights."""

import diffusers
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tests.support import models


def stable_diffusion(widths=(320, 640, 1280, 1280), vae=None):
    """Version 1.5."""
    return diffusers.StableDiffusionPipeline(
        vae=vae or _vae(),
        text_encoder=_text_encoder(transformers.CLIPTextModel, width=768, layers=12),
        tokenizer=_tokenizer(),
        unet=diffusers.UNet2DConditionModel(
            sample_size=64, block_out_channels=widths, cross_attention_dim=768
        ),
        scheduler=_scheduler(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def narrow_stable_diffusion():
    """With the real VAE, and a UNet that is equally wide at every level.

    Four of its trainers fit in 24 GiB, and a step outlasts its frozen work, as with the real one.
    """
    return stable_diffusion((384,) * 4, diffusers.AutoencoderKL.from_pretrained(models.VAE))


def sdxl():
    second_encoder = transformers.CLIPTextModelWithProjection
    return diffusers.StableDiffusionXLPipeline(
        vae=_vae(),
        text_encoder=_text_encoder(transformers.CLIPTextModel, width=768, layers=12),
        text_encoder_2=_text_encoder(second_encoder, width=1280, layers=32),
        tokenizer=_tokenizer(),
        tokenizer_2=_tokenizer(),
        unet=diffusers.UNet2DConditionModel(
            sample_size=128,
            block_out_channels=(320, 640, 1280),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            transformer_layers_per_block=(1, 2, 10),
            attention_head_dim=(5, 10, 20),
            cross_attention_dim=2048,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=2816,
        ),
        scheduler=_scheduler(),
        add_watermarker=False,
    )


def _vae():
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )


def _text_encoder(kind, width, layers):
    config = transformers.CLIPTextConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=width // 64,
        num_hidden_layers=layers,
        projection_dim=width,
    )
    return kind(config).eval()


def _tokenizer():
    size = transformers.CLIPTextConfig().vocab_size
    tokens = [letter + end for end in ("", "</w>") for letter in sorted(ByteLevel.alphabet())]
    tokens += [f"unused{index}" for index in range(size - len(tokens) - 2)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)


def _scheduler():
    return diffusers.DDIMScheduler(
        1000, 0.00085, 0.012, "scaled_linear", clip_sample=False, steps_offset=1
    )
