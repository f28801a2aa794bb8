"""The call of each of diffusers' denoisers. A new family is a class here, listed in `_CALLS`.

Conditions are flat, and named as the denoiser's keywords. A flow model's timesteps are the floats
1000 * sigma.
"""

import sys
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from ddpm_prep._core import arrays, rules
from ddpm_prep._core.families.wrappers import unwrap_model
from ddpm_prep._core.formulas import Array, Tensors
from ddpm_prep.errors import InvalidInput


class _Call:
    """`denoiser` is the bare module, and the `model` that is called may be a wrapper around it."""

    def __init__(self, denoiser: Any) -> None:
        self.denoiser, self.config = denoiser, denoiser.config

    def required_conditions(self) -> tuple[str, ...]:
        raise NotImplementedError

    def run(self, model: Any, x_t: Array, timesteps: Array, keywords: dict[str, Any]) -> Any:
        return model(x_t, timesteps, **keywords)


class _UNet(_Call):
    def required_conditions(self) -> tuple[str, ...]:
        return () if self.denoiser.class_embedding is None else ("class_labels",)


class _ConditionalUNet(_UNet):
    # What it takes inside `added_cond_kwargs`, by its addition_embed_type or encoder_hid_dim_type.
    _ADDED: ClassVar = {
        "text_time": ("text_embeds", "time_ids"),  # SDXL
        "text_image": ("text_embeds", "image_embeds"),  # Kandinsky 2.1
        "text_image_proj": ("image_embeds",),
        "image": ("image_embeds",),  # Kandinsky 2.2
        "image_proj": ("image_embeds",),
    }

    def required_conditions(self) -> tuple[str, ...]:
        takes_text = self.config.encoder_hid_dim_type != "image_proj"
        text = ["encoder_hidden_states"] if takes_text else []
        return *super().required_conditions(), *text, *self._added_conditions()

    def run(self, model: Any, x_t: Array, timesteps: Array, keywords: dict[str, Any]) -> Any:
        if added := {name: keywords.pop(name) for name in self._added_conditions()}:
            keywords["added_cond_kwargs"] = added
        keywords.setdefault("encoder_hidden_states", None)
        return model(x_t, timesteps, **keywords)

    def _added_conditions(self) -> tuple[str, ...]:
        kinds = self.config.get("addition_embed_type"), self.config.get("encoder_hid_dim_type")
        return tuple(dict.fromkeys(name for kind in kinds for name in self._ADDED.get(kind, ())))


def default_conditions(family: str, count: int, picture_size: list[int]) -> Tensors:
    """SDXL's UNet is told the size of each picture, where it was cropped, and the size again."""
    if family != "sdxl":
        return {}
    time_ids = np.array([*picture_size, 0, 0, *picture_size], np.float32)
    return {"time_ids": np.tile(time_ids, (count, 1))}


class _SD3(_Call):
    def required_conditions(self) -> tuple[str, ...]:
        return "encoder_hidden_states", "pooled_projections"

    def run(self, model: Any, x_t: Array, timesteps: Array, keywords: dict[str, Any]) -> Any:
        return model(x_t, timestep=timesteps, **keywords)


class _Flux(_SD3):
    def run(self, model: Any, x_t: Array, timesteps: Array, keywords: dict[str, Any]) -> Any:
        """Flux takes sigma, and 2x2 patches as a sequence whose ids are (0, row, column)."""
        torch = sys.modules["torch"]
        count, _, height, width = x_t.shape
        if height % 2 or width % 2:
            raise InvalidInput(f"x_t has size {height}x{width} but Flux takes only multiples of 2")
        grid = 1, height // 2, width // 2
        image_ids = torch.cartesian_prod(
            *(torch.arange(n, device=x_t.device) for n in grid)
        ).float()
        text_ids = image_ids.new_zeros(keywords["encoder_hidden_states"].shape[1], 3)
        guidance = keywords.pop("guidance", x_t.new_ones(count))
        output = model(
            torch.pixel_unshuffle(x_t, 2).flatten(2).transpose(1, 2),
            timestep=timesteps.to(x_t.dtype) / 1000,
            guidance=guidance if self.config.guidance_embeds else None,
            img_ids=image_ids,
            txt_ids=text_ids,
            **keywords,
        )
        return torch.pixel_shuffle(arrays.unwrap(output).transpose(1, 2).unflatten(2, grid[1:]), 2)


class _DiT(_Call):
    def required_conditions(self) -> tuple[str, ...]:
        return ("class_labels",)


_CALLS: dict[str, type[_Call]] = {
    "UNet2DModel": _UNet,
    "UNet2DConditionModel": _ConditionalUNet,
    "SD3Transformer2DModel": _SD3,
    "FluxTransformer2DModel": _Flux,
    "DiTTransformer2DModel": _DiT,
}


def predict(
    model: Any, x_t: Array, timesteps: Array, conditions: Mapping[str, Array], *, inner: Any = None
) -> Array:
    """The prediction of `model` in x_t's shape, with its gradient.

    `inner` is the module that `model` passes its arguments to, where `model` is a function.
    """
    denoiser = unwrap_model(model if inner is None else inner)
    kind = denoiser_class(denoiser)
    if kind is None:
        output = arrays.unwrap(model(x_t, timesteps, **conditions))
        return rules.mean_channels("the model's output", output, x_t.shape)

    call = _CALLS[kind](denoiser)
    for name in call.required_conditions():
        if name not in conditions:
            raise InvalidInput(f"conditions lacks {name!r}, which this {kind} needs")
    dtype = _input_type(denoiser, x_t)
    keywords = {name: _as_argument(name, value, dtype) for name, value in conditions.items()}
    output = arrays.unwrap(call.run(model, x_t.to(dtype), timesteps, keywords))
    output = rules.mean_channels("the model's output", output, x_t.shape)
    # A half-precision model's output is made as wide as the input that it is compared with.
    return output.to(sys.modules["torch"].promote_types(output.dtype, x_t.dtype))


def denoiser_class(module: Any) -> str | None:
    """Which of diffusers' denoisers a bare module is, or inherits from."""
    return next((base.__name__ for base in type(module).__mro__ if base.__name__ in _CALLS), None)


def required_conditions(denoiser: Any) -> tuple[str, ...]:
    """The conditions that a bare diffusers denoiser cannot do without."""
    return _CALLS[str(denoiser_class(denoiser))](denoiser).required_conditions()


def _input_type(denoiser: Any, x_t: Array) -> Any:
    """The type of the weights, unless that is float8, which only stores them."""
    torch, dtype = sys.modules["torch"], denoiser.dtype
    if dtype is None or dtype.itemsize > 1:
        return dtype
    if torch.is_autocast_enabled(x_t.device.type):
        return torch.get_autocast_dtype(x_t.device.type)
    wider = (w.dtype for w in denoiser.parameters() if w.is_floating_point() and w.itemsize > 1)
    return next(wider, x_t.dtype)


def _as_argument(name: str, value: Array, dtype: Any) -> Array:
    # The UNet makes sines of time_ids in float32. bfloat16 would first turn a crop at 341 into 340.
    if value.is_floating_point() and name != "time_ids":
        return value.to(dtype)
    return value.long() if name == "class_labels" else value
