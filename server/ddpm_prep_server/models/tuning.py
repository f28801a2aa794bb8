"""How a frozen module is run: its layout, compiling, offloading and look-ahead."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ddpm_prep_server.models.families.family import Family
from ddpm_prep_server.models.spec import ModelSpec

# The CPU's channels-last group norm rounds more, and the more so the larger the image.
_MAX_CPU_CHANNELS_LAST_SIDE = 64
_GPU_LOOK_AHEAD = 64  # samples, where they are small
_OFFLOADED_AREA = 8 * 128 * 128  # A block must also outlast the copying of the weights.


def tuned(denoiser: torch.nn.Module, spec: ModelSpec, device: torch.device) -> Callable[..., Any]:
    """What to call in place of `denoiser`."""
    side = getattr(getattr(denoiser, "config", None), "sample_size", None)
    is_small = isinstance(side, int) and side <= _MAX_CPU_CHANNELS_LAST_SIDE
    # On CUDA only compiled code gains. A factory's code may assume a layout, as `view` does.
    if not spec.is_factory and (spec.compile if device.type == "cuda" else is_small):
        _to_channels_last(denoiser)
    return torch.compile(denoiser) if spec.compile else denoiser


def tune_vae(vae: Any, spec: ModelSpec, device: torch.device) -> None:
    if spec.compile:
        if device.type == "cuda":
            _to_channels_last(vae)
        vae.encoder.compile()
        vae.decoder.compile()


def offload(parts: Mapping[str, Any], device: torch.device) -> None:
    """The denoiser and text encoders stay on the host, and visit the device a piece at a time."""
    from diffusers.hooks import apply_group_offloading

    # Without low_cpu_mem_usage every weight stays pinned, and torch rounds pinned memory up to a
    # power of two. Flux's matrices would then take 1.8 times their size on the host.
    options = {
        "onload_device": device,
        "use_stream": device.type == "cuda",
        "low_cpu_mem_usage": True,
    }
    for name, part in parts.items():
        if name.startswith("text_encoder"):  # Its blocks lie too deep for diffusers to find.
            apply_group_offloading(part, offload_type="leaf_level", **options)
        elif name in ("unet", "transformer"):
            part.enable_group_offload(offload_type="block_level", num_blocks_per_group=1, **options)


def look_ahead(spec: ModelSpec, family: Family, on_gpu: bool) -> tuple[int, int]:
    """The most samples in a block, and the most area that they may have, which is 0 for any."""
    if spec.look_ahead is not None:
        samples, area = spec.look_ahead, 0
    elif on_gpu:
        samples = _GPU_LOOK_AHEAD
        area = max(family.look_ahead_area, _OFFLOADED_AREA if spec.offload else 0)
    else:
        samples, area = 0, 0
    return min(samples, spec.micro_batch or samples), area


def _to_channels_last(module: Any) -> None:
    module.to(memory_format=torch.channels_last)
