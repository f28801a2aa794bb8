"""Reads one part out of a repository, through diffusers or transformers."""

from pathlib import Path
from typing import Any

import torch

from ddpm_prep.errors import InvalidInput, needs_extra
from ddpm_prep_server.models.placing import StoredPart
from ddpm_prep_server.models.repository import Repository


def from_folder(files: Repository, folder: str, class_name: str, variant: str | None) -> StoredPart:
    files.fetch(f"{folder}/config.json".lstrip("/"))
    weights = files.weights(folder, variant)
    if weights is None:
        raise InvalidInput(f"{files.location} has no weights for its {folder or 'model'}")

    def read(dtype: torch.dtype) -> Any:
        options: dict[str, Any] = {"torch_dtype": dtype}
        if folder.startswith("text_encoder"):
            # Attention is named, because a config may name a kernel to download and run.
            options = {"dtype": dtype, "attn_implementation": "eager"}
        # Both libraries read a .bin file with weights_only=True.
        module, report = part_class(folder, class_name).from_pretrained(
            files.folder / folder,
            variant=weights.variant,
            use_safetensors=weights.is_safetensors,
            output_loading_info=True,
            **options,
        )
        if missing := sorted(report["missing_keys"]):
            raise InvalidInput(f"the weights of its {folder or 'model'} lack {missing[:3]}")
        return module

    origin = Path(files.location, folder, weights.paths[0].name)
    return StoredPart(weights.stored_types(), read, str(origin))


def tokenizer(files: Repository, folder: str, class_name: str) -> Any:
    for name in files.names_of(folder):
        files.fetch(name)
    return part_class(folder, class_name).from_pretrained(files.folder / folder)


def part_class(part: str, class_name: str) -> Any:
    if not part.startswith(("text_encoder", "tokenizer")):
        import diffusers

        return getattr(diffusers, class_name)
    with needs_extra("models", "hosting text encoders"):
        import transformers
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return getattr(transformers, class_name.removesuffix("Fast"))
