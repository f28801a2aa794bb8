"""A tiny random-weight diffusers pipeline of each family, and its own sampler as a reference.

Each takes 8x8 latents of 4 channels (DiT takes no other size). CLIP keeps 32 tokens, and a token
is mostly one letter.
"""

import string
from unittest import mock

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

FAMILIES = ("sd", "sd2", "sdxl", "sd3", "flux", "dit")
FLOW = ("sd3", "flux")
CLIP_TOKENS = 32
_BETAS = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}


def build(family):
    """Each call gives equal weights."""
    with torch.random.fork_rng():
        torch.manual_seed(FAMILIES.index(family))
        pipeline = _BUILDERS[family]()
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def build_for_single_file(family):
    """diffusers tells SDXL's text encoders apart by their widths, and knows one width of Flux."""
    pipeline = build(family)
    if family == "sdxl":
        pipeline.register_modules(**_clip("_2", projected=True, pad="!", width=16))
        config = {**pipeline.unet.config, "cross_attention_dim": 24}
        pipeline.unet = diffusers.UNet2DConditionModel.from_config(config)
    if family == "flux":
        config = {**pipeline.transformer.config, "num_attention_heads": 3072 // 12}
        pipeline.transformer = diffusers.FluxTransformer2DModel.from_config(config)
    return pipeline


def save(family, folder):
    build(family).save_pretrained(folder)
    return folder


def denoiser_of(pipeline):
    return pipeline.components.get("unet") or pipeline.transformer


def x0_hat(pipeline, x_t, timestep, prompt_or_label, **options):
    """Where the pipeline's own `__call__` lands in one step from `timestep` to no noise.

    `x_t` is one sample, [channels, height, width] or with a batch axis, and so is the result.
    `options` go to `__call__`.
    """
    if isinstance(pipeline, diffusers.DiTPipeline):
        return _dit_step(pipeline, x_t, timestep, prompt_or_label).reshape(x_t.shape)
    result = _step(pipeline, x_t, timestep, prompt_or_label, output_type="latent", **options)
    if isinstance(pipeline, diffusers.FluxPipeline):
        factor = pipeline.vae_scale_factor
        result = pipeline._unpack_latents(result, *(factor * n for n in x_t.shape[-2:]), factor)
    return result.reshape(x_t.shape)


def picture(pipeline, x_t, timestep, prompt, **options):
    """That x0_hat as the pipeline decodes it: [1, 3, height, width], clipped to 0..1."""
    return _step(pipeline, x_t, timestep, prompt, output_type="pt", **options)


def _step(pipeline, x_t, timestep, prompt, **options):
    latents = x_t.reshape(1, *x_t.shape[-3:]).clone()
    height, width = (side * pipeline.vae_scale_factor for side in latents.shape[2:])
    call = {"height": height, "width": width, "guidance_scale": 1.0, "num_inference_steps": 1}
    if isinstance(pipeline.scheduler, diffusers.FlowMatchEulerDiscreteScheduler):
        call["sigmas"] = [float(timestep) / 1000]
    if isinstance(pipeline, diffusers.FluxPipeline):
        latents = pipeline._pack_latents(latents, *latents.shape)
    with _one_step(pipeline, timestep):
        return pipeline(prompt, latents=latents, **call | options).images


def _dit_step(pipeline, x_t, timestep, label):
    """DiT's pipeline neither takes nor returns latents, so they are put in and taken out."""
    latents = x_t.reshape(1, *x_t.shape[-3:])
    with (
        _one_step(pipeline, timestep),
        mock.patch(f"{type(pipeline).__module__}.randn_tensor", return_value=latents),
        mock.patch.object(pipeline.vae, "decode", wraps=pipeline.vae.decode) as decode,
    ):
        pipeline([int(label)], guidance_scale=1.0, num_inference_steps=1, output_type="pt")
    return decode.call_args.args[0] * pipeline.vae.config.scaling_factor


def _one_step(pipeline, timestep):
    """For a block, gives the pipeline a sampler that goes from `timestep` straight to the end."""

    class OneStep(diffusers.DDIMScheduler):
        def set_timesteps(self, num_inference_steps, device=None):
            self.num_inference_steps, self.timesteps = 1, torch.tensor([int(timestep)])

    if isinstance(pipeline.scheduler, diffusers.FlowMatchEulerDiscreteScheduler):
        sampler = diffusers.FlowMatchEulerDiscreteScheduler()  # It leaves given sigmas as they are.
    else:
        kept = {key: pipeline.scheduler.config[key] for key in (*_BETAS, "prediction_type")}
        sampler = OneStep(clip_sample=False, set_alpha_to_one=True, **kept)
    return mock.patch.object(pipeline, "scheduler", sampler)


def _vae(factor, **config):
    blocks = factor.bit_length()
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * blocks,
        up_block_types=("UpDecoderBlock2D",) * blocks,
        block_out_channels=(8,) * blocks,
        norm_num_groups=4,
        **config,
    )


def _clip(suffix="", projected=False, pad="<|endoftext|>", width=8, **config):
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "ph", "of</w>"]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[("p", "h"), ("o", "f</w>")],
        pad_token=pad,
        model_max_length=CLIP_TOKENS,
    )
    config = transformers.CLIPTextConfig(
        vocab_size=len(tokens),
        hidden_size=width,
        intermediate_size=16,
        projection_dim=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=CLIP_TOKENS,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        **config,
    )
    model = transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel
    return {f"text_encoder{suffix}": model(config), f"tokenizer{suffix}": tokenizer}


def _t5(suffix):
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", *string.ascii_letters, *string.digits, *".,'"]
    tokenizer = transformers.T5Tokenizer(
        vocab=[(piece, -1.0) for piece in pieces], extra_ids=0, model_max_length=512
    )
    config = transformers.T5Config(
        vocab_size=len(pieces),
        d_model=24,
        d_kv=4,
        d_ff=16,
        num_layers=1,
        num_heads=2,
        feed_forward_proj="gated-gelu",
    )
    encoder = transformers.T5EncoderModel(config)
    return {f"text_encoder{suffix}": encoder, f"tokenizer{suffix}": tokenizer}


def _unet(**config):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        **config,
    )


def _stable_diffusion(**parts):
    return diffusers.StableDiffusionPipeline(
        safety_checker=None, feature_extractor=None, requires_safety_checker=False, **parts
    )


def _sd():
    return _stable_diffusion(
        vae=_vae(2),
        unet=_unet(cross_attention_dim=8),
        scheduler=diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1, **_BETAS),
        **_clip(),
    )


def _sd2():
    return _stable_diffusion(
        vae=_vae(4),
        unet=_unet(cross_attention_dim=8, use_linear_projection=True, upcast_attention=True),
        scheduler=diffusers.DPMSolverMultistepScheduler(
            prediction_type="v_prediction", steps_offset=1, **_BETAS
        ),
        **_clip(pad="!", hidden_act="gelu"),
    )


def _sdxl():
    statistics = {"latents_mean": [0.3, -0.2, 0.1, 0.5], "latents_std": [1.5, 0.8, 2.0, 1.1]}
    return diffusers.StableDiffusionXLPipeline(
        vae=_vae(2, scaling_factor=0.5, force_upcast=True, **statistics),
        unet=_unet(
            cross_attention_dim=16,
            addition_embed_type="text_time",
            addition_time_embed_dim=4,
            projection_class_embeddings_input_dim=6 * 4 + 8,
        ),
        scheduler=diffusers.EulerDiscreteScheduler(steps_offset=1, **_BETAS),
        add_watermarker=False,
        **_clip(),
        **_clip("_2", projected=True, pad="!"),
    )


def _sd3():
    no_convs = {"use_quant_conv": False, "use_post_quant_conv": False}
    return diffusers.StableDiffusion3Pipeline(
        vae=_vae(2, scaling_factor=1.5305, shift_factor=0.0609, **no_convs),
        transformer=diffusers.SD3Transformer2DModel(
            sample_size=8,
            in_channels=4,
            out_channels=4,
            num_layers=2,
            attention_head_dim=8,
            num_attention_heads=2,
            joint_attention_dim=24,
            caption_projection_dim=16,
            pooled_projection_dim=16,
            pos_embed_max_size=16,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        **_clip(projected=True),
        **_clip("_2", projected=True, pad="!"),
        **_t5("_3"),
    )


def _flux():
    return diffusers.FluxPipeline(
        vae=_vae(2, scaling_factor=0.3611, shift_factor=0.1159),
        transformer=diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=12,
            num_attention_heads=2,
            joint_attention_dim=24,
            pooled_projection_dim=8,
            guidance_embeds=True,
            axes_dims_rope=(4, 4, 4),
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        **_clip(),
        **_t5("_2"),
    )


def _dit():
    return diffusers.DiTPipeline(
        vae=_vae(2, force_upcast=False),
        transformer=diffusers.DiTTransformer2DModel(
            sample_size=8,
            out_channels=8,
            num_layers=2,
            attention_head_dim=8,
            num_attention_heads=2,
            num_embeds_ada_norm=10,
        ),
        scheduler=diffusers.DDIMScheduler(clip_sample=False),
    )


_BUILDERS = {"sd": _sd, "sd2": _sd2, "sdxl": _sdxl, "sd3": _sd3, "flux": _flux, "dit": _dit}
