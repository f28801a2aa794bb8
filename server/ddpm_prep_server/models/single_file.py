"""A checkpoint in one file, in the layout of the model's original code. diffusers converts it."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ddpm_prep.errors import InvalidInput
from ddpm_prep_server.models.families.family import Family
from ddpm_prep_server.models.placing import StoredPart
from ddpm_prep_server.models.reading import part_class
from ddpm_prep_server.models.repository import Repository

_DENOISER = "model.diffusion_model."
# diffusers would read such weights and leave their scales out.
_QUANTIZED = (".scale_weight", ".weight_scale", "scaled_fp8", ".absmax")


class SingleFile:
    def __init__(self, path: Path) -> None:
        self._name = path.name
        self._tensors = safetensors.torch.load_file(path)  # mapped, and not yet read
        if scale := next((key for key in self._tensors if key.endswith(_QUANTIZED)), None):
            raise InvalidInput(f"{path.name} is quantized ({scale}); use the unquantized file")

    def infer_config(self) -> str:
        """The hub id of the pipeline that diffusers takes this for."""
        from diffusers.loaders.single_file_utils import fetch_diffusers_config

        return str(fetch_diffusers_config(self._tensors)["pretrained_model_name_or_path"])

    def is_stable_diffusion_2(self) -> bool:
        from diffusers.loaders.single_file_utils import infer_diffusers_model_type

        return bool(infer_diffusers_model_type(self._tensors) == "v2")

    def markers(self) -> dict[str, Any]:
        """The scheduler settings that the file's empty marker tensors stand for."""
        settings: dict[str, Any] = {}
        if "v_pred" in self._tensors:
            settings["prediction_type"] = "v_prediction"
        if "ztsnr" in self._tensors:
            settings["rescale_betas_zero_snr"] = True
        return settings

    def keys_of(self, part: str, family: Family) -> list[str]:
        """Empty if the file lacks the whole part."""
        prefixes = family.single_file_prefixes
        if part in prefixes:
            return [key for key in self._tensors if key.startswith(prefixes[part])]
        if part != family.denoiser_part:
            return []
        others = tuple(prefix for each in prefixes.values() for prefix in each)
        prefixed = [key for key in self._tensors if key.startswith(_DENOISER)]
        return prefixed or [key for key in self._tensors if not key.startswith(others)]

    def part(
        self, configs: Repository, folder: str, class_name: str, keys: list[str] | None = None
    ) -> StoredPart:
        """The part that these keys, or all, make up. Its config is in that folder of `configs`."""
        tensors = {key: self._tensors[key] for key in keys or self._tensors}
        config = configs.read(f"{folder}/config.json".lstrip("/"))
        # bfloat16 holds every float8 exactly.
        floating = (tensor for tensor in tensors.values() if tensor.is_floating_point())
        types = {torch.bfloat16 if tensor.itemsize == 1 else tensor.dtype for tensor in floating}
        lacks = f"{self._name} lacks weights of its {folder or 'model'}"

        def read(dtype: torch.dtype) -> Any:
            place = {"config": str(configs.folder), "subfolder": folder, "torch_dtype": dtype}
            model_class = part_class(folder, class_name)
            try:
                if folder.startswith("text_encoder"):
                    module = _text_encoder(model_class, tensors, config, place)
                else:
                    module = model_class.from_single_file(tensors, **place)
            except KeyError as error:
                raise InvalidInput(f"{lacks}: {error}") from None
            except NotImplementedError:  # from moving a weight that was never filled in
                raise InvalidInput(lacks) from None
            if missing := [name for name, weight in module.named_parameters() if weight.is_meta]:
                raise InvalidInput(f"{lacks}: {missing[:3]}")
            return module

        return StoredPart(types, read, self._name)


def _text_encoder(
    model_class: Any, tensors: dict[str, Any], config: dict[str, Any], place: dict[str, Any]
) -> Any:
    """transformers has no `from_single_file`, so this calls what diffusers' pipelines call."""
    from diffusers.loaders import single_file_utils

    for setting, value in config.items():
        if setting.endswith("_implementation") and value not in (None, "eager", "sdpa"):
            raise InvalidInput(f"its config has {setting}={value!r}, which may download code")
    if model_class.__name__ == "T5EncoderModel":
        create = single_file_utils.create_diffusers_t5_model_from_checkpoint
    else:
        create = single_file_utils.create_diffusers_clip_model_from_ldm
    module = create(model_class, tensors, **place)
    module.tie_weights()  # A file holds T5's token table under one of its two names.
    module.set_attn_implementation("eager")  # as when it is read from a folder
    return module
