"""Between a VAE's latents and the scaled ones that a denoiser takes."""

import copy
import re
import sys
from contextlib import nullcontext
from typing import Any

from ddpm_prep._core import arrays
from ddpm_prep._core.families.wrappers import unwrap_model
from ddpm_prep._core.formulas import Array
from ddpm_prep.errors import InvalidInput

# The buffers in which some VAEs keep their latents' statistics, each to be used in its own way.
_STATISTICS = re.compile(r"_?latents_(mean|std)|bn\.running_(mean|var)")


def scale_posterior(mean: Array, std: Array, vae: Any) -> tuple[Array, Array]:
    """A VAE's posterior in the denoiser's units, where x0 = (z - shift) * scale."""
    shift, scale = _shift_and_scale(vae.config, mean)
    return (mean - shift) * scale, std * scale


def decode(latents: Array, vae: Any) -> Array:
    """The pixels that scaled latents stand for, not clipped, with their gradient."""
    torch, vae = sys.modules["torch"], unwrap_model(vae)
    if not (hasattr(vae, "decode") and hasattr(vae, "config")):
        raise InvalidInput(f"vae is a {type(vae).__name__}; it must be a diffusers autoencoder")
    _check_scaling_is_known(vae)
    wide = latents.to(torch.promote_types(latents.dtype, torch.float32))
    shift, scale = _shift_and_scale(vae.config, wide)

    # force_upcast marks a VAE whose activations overflow float16. bfloat16 has float32's range.
    device, precision = latents.device.type, nullcontext()
    if vae.config.get("force_upcast"):
        if vae.dtype == torch.float16:
            vae = _float32_twin(vae)
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16:
            precision = torch.autocast(device, enabled=False)
    with precision:
        pixels = arrays.unwrap(vae.decode((wide / scale + shift).to(vae.dtype)))
    return pixels.to(torch.promote_types(pixels.dtype, latents.dtype))


def _check_scaling_is_known(vae: Any) -> None:
    in_config = vae.config.get("scaling_factor") or vae.config.get("latents_std") is not None
    if not in_config or any(_STATISTICS.fullmatch(name) for name, _ in vae.named_buffers()):
        raise InvalidInput(
            f"the config of this {type(vae).__name__} does not say how its latents are scaled; "
            "undo the scaling as its pipeline does, and call vae.decode yourself"
        )


def _shift_and_scale(config: Any, like: Array) -> tuple[Any, Any]:
    shift, scale = config.get("shift_factor") or 0.0, config.get("scaling_factor") or 1.0
    if config.get("latents_mean") is not None:
        shift = shift + like.new_tensor(config["latents_mean"]).view(-1, 1, 1)
    if config.get("latents_std") is not None:
        scale = scale / like.new_tensor(config["latents_std"]).view(-1, 1, 1)
    return shift, scale


def _float32_twin(module: Any) -> Any:
    """A copy whose weights are widened from the module's, so gradients still reach those."""
    tensors = (*module.parameters(), *module.buffers())
    return copy.deepcopy(module, {id(t): t.float() for t in tensors if t.is_floating_point()})
