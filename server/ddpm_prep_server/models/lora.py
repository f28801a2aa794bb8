"""Merges a LoRA into a pipeline. diffusers passes over layers that it cannot place; we refuse."""

import hashlib
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ddpm_prep.errors import InvalidInput, needs_extra
from ddpm_prep_server.models import repository
from ddpm_prep_server.models.repository import Repository
from ddpm_prep_server.models.spec import is_single_file

_USUAL_NAME = "pytorch_lora_weights.safetensors"
# A LoRA adds up @ down to a layer's weight. These are the two matrices' names in all formats.
_UP = re.compile(r"(lora_B|[._]up)(\.\w+)?\.weight$")
_DOWN = re.compile(r"(lora_A|[._]down)(\.\w+)?\.weight$")


class Lora:
    """Opened before the model loads, so that a wrong path or format fails at once."""

    def __init__(self, location: str, scale: float) -> None:
        self._path, self._scale = _find(location), scale
        contents = self._path.read_bytes()
        self.identity = f"{hashlib.sha256(contents).hexdigest()} * {scale}"
        tensors = safetensors.torch.load(contents)
        self._ups = {key: tensor for key, tensor in tensors.items() if _UP.search(key)}
        downs = [key for key in tensors if _DOWN.search(key)]
        alphas = [key for key in tensors if key.endswith(".alpha")]
        if others := sorted(tensors.keys() - {*self._ups, *downs, *alphas}):
            raise InvalidInput(
                f"its LoRA has the key {others[0]}; only a plain LoRA can be merged, and not DoRA, "
                "LoHa, LoKr or whole weights"
            )
        if not downs or len(downs) != len(self._ups):
            raise InvalidInput(f"its LoRA has {len(downs)} down and {len(self._ups)} up matrices")

    def merge_into(self, pipeline: Any) -> None:
        with needs_extra("models", "merging a LoRA"):
            import peft  # noqa: F401
        try:
            pipeline.load_lora_weights(str(self._path.parent), weight_name=self._path.name)
        except (LookupError, RuntimeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            cause = " ".join(str(error).split())[:400]
            raise InvalidInput(f"its LoRA does not fit this model: {cause}") from error
        parts = {n: m for n, m in pipeline.components.items() if isinstance(m, torch.nn.Module)}
        placed = {name: _ups_in(part) for name, part in parts.items()}
        self._check_all_are_placed([up for ups in placed.values() for up in ups])
        # They are named because Flux's default leaves its text encoder out.
        pipeline.fuse_lora([name for name in parts if placed[name]], lora_scale=self._scale)
        pipeline.unload_lora_weights()
        for part in parts.values():
            part.eval().requires_grad_(False)

    def _check_all_are_placed(self, placed: list[torch.Tensor]) -> None:
        """diffusers renames, rescales and splits the up matrices, but it keeps all their rows."""
        if sum(map(len, placed)) == sum(map(len, self._ups.values())):
            return
        known = {_first_signs(up) for up in placed if not up.is_meta}
        lost = [key for key, up in self._ups.items() if _first_signs(up) not in known]
        example = f", such as {lost[0]}" if lost else ""
        raise InvalidInput(f"its LoRA has keys that match no layer of this model{example}")


def _ups_in(module: torch.nn.Module) -> list[torch.Tensor]:
    return [weight for name, weight in module.named_parameters() if ".lora_B." in name]


def _first_signs(matrix: torch.Tensor) -> tuple[bool, ...]:
    """Enough to know a matrix again after it was scaled, rounded or split by rows."""
    return tuple(matrix.flatten()[:32].float().signbit().tolist())


def _find(location: str) -> Path:
    if is_single_file(location):
        return repository.find_file(location)
    files = Repository(location)
    names = [name for name in files.names_of("") if name.endswith(".safetensors")]
    if _USUAL_NAME not in names and len(names) != 1:
        raise InvalidInput(
            f"{location} has {len(names)} .safetensors files; name the LoRA's, as in "
            f"lora={location}/{names[0] if names else 'FILE.safetensors'}"
        )
    return files.fetch(_USUAL_NAME if _USUAL_NAME in names else names[0])
