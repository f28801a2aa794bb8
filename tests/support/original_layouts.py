"""Writes a diffusers pipeline as one file, with the names and layout of its original code."""

import re

import diffusers
import safetensors.torch
import torch

_UNET_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_FLUX_DOUBLE = {
    r"norm1\.linear": "img_mod.lin",
    r"norm1_context\.linear": "txt_mod.lin",
    r"attn\.norm_q\.weight": "img_attn.norm.query_norm.scale",
    r"attn\.norm_k\.weight": "img_attn.norm.key_norm.scale",
    r"attn\.norm_added_q\.weight": "txt_attn.norm.query_norm.scale",
    r"attn\.norm_added_k\.weight": "txt_attn.norm.key_norm.scale",
    r"attn\.to_[qkv]": "img_attn.qkv",
    r"attn\.add_[qkv]_proj": "txt_attn.qkv",
    r"attn\.to_out\.0": "img_attn.proj",
    r"attn\.to_add_out": "txt_attn.proj",
    r"ff\.net\.(\d)(\.proj)?": r"img_mlp.\2",
    r"ff_context\.net\.(\d)(\.proj)?": r"txt_mlp.\2",
}
_FLUX_SINGLE = {
    r"norm\.linear": "modulation.lin",
    r"attn\.norm_q\.weight": "norm.query_norm.scale",
    r"attn\.norm_k\.weight": "norm.key_norm.scale",
    r"(attn\.to_[qkv]|proj_mlp)": "linear1",
    "proj_out": "linear2",
}


def tensors_of(pipeline):
    if isinstance(pipeline, diffusers.FluxPipeline):
        parts = {
            "model.diffusion_model.": flux(pipeline.transformer),
            "vae.": vae(pipeline.vae),
            "text_encoders.clip_l.transformer.": _clip(pipeline.text_encoder),
            "text_encoders.t5xxl.transformer.": pipeline.text_encoder_2.state_dict(),
        }
    else:
        parts = {
            "model.diffusion_model.": _unet(pipeline.unet),
            "first_stage_model.": vae(pipeline.vae),
        }
        if isinstance(pipeline, diffusers.StableDiffusionXLPipeline):
            parts["conditioner.embedders.0.transformer."] = _clip(pipeline.text_encoder)
            parts["conditioner.embedders.1.model."] = _open_clip(pipeline.text_encoder_2)
        else:
            parts["cond_stage_model.transformer."] = _clip(pipeline.text_encoder)
    return {prefix + key: value for prefix, part in parts.items() for key, value in part.items()}


def save(tensors, path, **metadata):
    copies = {key: tensor.clone().contiguous() for key, tensor in tensors.items()}
    safetensors.torch.save_file(copies, path, metadata)
    return path


def _renamed(state, rules):
    """Applies each rule in turn. Tensors that end with one name are joined: q, k, v, the rest."""
    joined = {}
    for key in sorted(state, key=_place_in_join):
        name = key
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        joined.setdefault(name, []).append(state[key])
    return {name: torch.cat(tensors) for name, tensors in joined.items()}


def _place_in_join(key):
    letter = re.search(r"[._]([qkv])[._]", key)
    return "qkv".index(letter[1]) if letter else 3


def _unet(unet):
    per_level = unet.config.layers_per_block + 1

    def block(side, first):
        return lambda m: (
            f"{side}_blocks.{first + per_level * int(m[1]) + int(m[3])}.{int(m[2] != 'resnets')}"
        )

    def upsampler(m):
        has_attention = hasattr(unet.up_blocks[int(m[1])], "attentions")
        return f"output_blocks.{per_level * (int(m[1]) + 1) - 1}.{1 + has_attention}"

    rules = {rf"(resnets\.\d)\.{ours}": rf"\1.{theirs}" for ours, theirs in _UNET_RESNET.items()}
    rules |= {
        r"down_blocks\.(\d)\.(resnets|attentions)\.(\d)": block("input", 1),
        r"up_blocks\.(\d)\.(resnets|attentions)\.(\d)": block("output", 0),
        r"down_blocks\.(\d)\.downsamplers\.0\.conv": lambda m: (
            f"input_blocks.{per_level * (int(m[1]) + 1)}.0.op"
        ),
        r"up_blocks\.(\d)\.upsamplers\.0": upsampler,
        r"mid_block\.resnets\.(\d)": lambda m: f"middle_block.{2 * int(m[1])}",
        r"mid_block\.attentions\.0": "middle_block.1",
        r"time_embedding\.linear_(\d)": lambda m: f"time_embed.{2 * int(m[1]) - 2}",
        r"add_embedding\.linear_(\d)": lambda m: f"label_emb.0.{2 * int(m[1]) - 2}",
        "^conv_in": "input_blocks.0.0",
        "^conv_norm_out": "out.0",
        "^conv_out": "out.2",
    }
    return _renamed(unet.state_dict(), rules)


def vae(module):
    last = len(module.config.block_out_channels) - 1
    rules = {
        r"down_blocks\.": "down.",
        r"up_blocks\.(\d)": lambda m: f"up.{last - int(m[1])}",
        r"(up|down)samplers\.0": r"\1sample",
        r"mid_block\.resnets\.(\d)": lambda m: f"mid.block_{int(m[1]) + 1}",
        r"mid_block\.attentions\.0": "mid.attn_1",
        "resnets": "block",
        "conv_shortcut": "nin_shortcut",
        "conv_norm_out": "norm_out",
        "group_norm": "norm",
        r"to_out\.0": "proj_out",
        "to_([qkv])": r"\1",
    }
    state = _renamed(module.state_dict(), rules)  # Its attention was made of 1x1 convolutions.
    return {key: t[..., None, None] if t.ndim == 2 else t for key, t in state.items()}


def _clip(encoder):
    return _renamed(encoder.state_dict(), {r"^(text_model\.)?": "text_model."})


def _open_clip(encoder):
    rules = {
        r"^text_model\.": "",
        r"embeddings\.position_embedding\.weight": "positional_embedding",
        r"embeddings\.": "",
        "final_layer_norm": "ln_final",
        r"encoder\.layers": "transformer.resblocks",
        "layer_norm": "ln_",
        "fc1": "c_fc",
        "fc2": "c_proj",
        "self_attn": "attn",
        r"\.[qkv]_proj\.": ".in_proj_",
    }
    state = _renamed(encoder.state_dict(), rules)
    state["text_projection"] = state.pop("text_projection.weight").T
    return state


def flux(transformer):
    rules = {rf"^(transformer_blocks\.\d+)\.{a}": rf"\1.{b}" for a, b in _FLUX_DOUBLE.items()}
    rules |= {rf"^(single_\w+\.\d+)\.{a}": rf"\1.{b}" for a, b in _FLUX_SINGLE.items()}
    rules |= {
        "^transformer_blocks": "double_blocks",
        "^single_transformer_blocks": "single_blocks",
        r"time_text_embed\.timestep_embedder": "time_in",
        r"time_text_embed\.text_embedder": "vector_in",
        r"time_text_embed\.guidance_embedder": "guidance_in",
        "linear_1": "in_layer",
        "linear_2": "out_layer",
        "context_embedder": "txt_in",
        "x_embedder": "img_in",
        "^proj_out": "final_layer.linear",
        r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
    }
    state = _renamed(transformer.state_dict(), rules)
    for key in [key for key in state if "adaLN" in key]:  # The shift comes before the scale.
        state[key] = state[key].roll(len(state[key]) // 2, 0)
    return state
