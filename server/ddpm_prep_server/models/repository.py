"""A folder or a hub repository in diffusers' layout, and the choice among its weight files.

Only the files that are read are downloaded. diffusers and transformers are then given a local
folder, so they never ask the hub themselves, and a cached model starts without it.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
from huggingface_hub.errors import LocalEntryNotFoundError, RepositoryNotFoundError

from ddpm_prep.errors import InvalidInput

INDEX = "model_index.json"
DENOISER_CONFIGS = ("unet/config.json", "transformer/config.json", "config.json")
SCHEDULER_CONFIGS = ("scheduler/scheduler_config.json", "scheduler_config.json")
_HUB_ID = r"\w[\w.-]*(/[\w.-]+)?"
_STEMS = ("diffusion_pytorch_model", "model", "pytorch_model")
_FORMATS = ("safetensors", "bin")
# These variants are the same model, rounded. Others, such as non_ema, must be asked for.
_ROUNDED_VARIANTS = ("fp16", "bf16")
_SAFETENSORS_TYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}


@dataclass(frozen=True)
class WeightFiles:
    """One part's weights, which are on this machine."""

    paths: tuple[Path, ...]
    variant: str | None
    is_safetensors: bool

    def stored_types(self) -> set[torch.dtype]:
        """The types of its floating tensors. Only the files' headers are read."""
        types = set()
        for path in self.paths:
            if path.suffix == ".safetensors":
                with safetensors.safe_open(path, "pt") as file:
                    names = {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
                types |= {_SAFETENSORS_TYPES.get(n, torch.float32) for n in names if "F" in n}
            elif path.suffix == ".bin":
                tensors = torch.load(path, map_location="meta", weights_only=True).values()
                types |= {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
        return types


class Repository:
    """`folder` holds the files that have been fetched, and `names` lists all that can be."""

    def __init__(self, location: str, revision: str | None = None) -> None:
        self.location, self.folder = location, Path(location).expanduser()
        self._hub_id = None
        if self.folder.is_dir():
            self.names = _names_in(self.folder)
        elif self.folder.is_file():
            raise InvalidInput(f"{location} is a file, and only a .safetensors file can be read")
        elif not re.fullmatch(_HUB_ID, location):
            raise InvalidInput(f"{location} is not a folder, a .safetensors file or a hub id")
        else:
            self._hub_id = location
            with _asking_for_access(location):
                self.folder, self.names = _open_on_hub(location, revision)

    def first_of(self, names: tuple[str, ...]) -> str:
        for name in names:
            if name in self.names:
                return name
        raise InvalidInput(f"it has neither {' nor '.join(names)}")

    def fetch(self, name: str) -> Path:
        if self._hub_id and not (self.folder / name).is_file():
            with _asking_for_access(self._hub_id):
                # The folder is named for a commit, so all parts come from the same one.
                huggingface_hub.hf_hub_download(self._hub_id, name, revision=self.folder.name)
        return self.folder / name

    def read(self, name: str) -> Any:
        return json.loads(self.fetch(name).read_bytes())

    def names_of(self, part: str) -> list[str]:
        """The files in a part's folder, which is "" for the top."""
        return sorted(name for name in self.names if name.rpartition("/")[0] == part)

    def has_variant(self, variant: str) -> bool:
        return any(found == variant for found, _ in _by_variant_and_format(self.names))

    def weights(self, part: str, variant: str | None) -> WeightFiles | None:
        """Fetches the variant if the part has it, else the plain files, else rounded ones."""
        groups = _by_variant_and_format(self.names_of(part))
        for choice in variant, None, *_ROUNDED_VARIANTS:
            for file_format in _FORMATS:
                if names := groups.get((choice, file_format)):
                    paths = tuple(map(self.fetch, names))
                    return WeightFiles(paths, choice, file_format == "safetensors")
        if groups:
            variants = ", ".join(sorted({str(found) for found, _ in groups}))
            raise InvalidInput(
                f"its {part or 'model'} has only the variants {variants}; choose one with variant="
            )
        return None


def find_file(location: str, revision: str | None = None) -> Path:
    """A file on this machine, or OWNER/REPOSITORY/PATH on the hub."""
    path = Path(location).expanduser()
    if path.is_file():
        return path
    on_hub = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)/(.+)", location)
    if not on_hub or Path(path.parts[0]).exists():
        raise InvalidInput(f"there is no file {location}")
    with _asking_for_access(on_hub[1]):
        return Path(huggingface_hub.hf_hub_download(on_hub[1], on_hub[2], revision=revision))


def _by_variant_and_format(names: Iterable[str]) -> dict[tuple[str | None, str], list[str]]:
    """Weight files, with their shards and index. Releases order the words of a name differently."""
    groups = defaultdict(list)
    for name in names:
        stem, *words = re.sub(r"-\d+-of-\d+", "", name.rpartition("/")[2]).split(".")
        formats = [word for word in words if word in _FORMATS]
        variants = [word for word in words if word not in (*_FORMATS, "index", "json")]
        if stem in _STEMS and formats and len(variants) <= 1:
            groups[variants[0] if variants else None, formats[0]].append(name)
    return groups


def _names_in(folder: Path) -> set[str]:
    paths = *folder.glob("*"), *folder.glob("*/*")
    return {path.relative_to(folder).as_posix() for path in paths if path.is_file()}


def _open_on_hub(hub_id: str, revision: str | None) -> tuple[Path, set[str]]:
    def snapshot(**options: Any) -> Path:
        return Path(huggingface_hub.snapshot_download(hub_id, revision=revision, **options))

    try:
        folder = snapshot(allow_patterns=[INDEX, *DENOISER_CONFIGS, *SCHEDULER_CONFIGS])
        return folder, set(huggingface_hub.list_repo_files(hub_id, revision=folder.name))
    except Exception as error:  # The hub is off, down or closed to us. The cache may do.
        try:
            folder = snapshot(allow_patterns=[], local_files_only=True)
        except LocalEntryNotFoundError:
            raise error from None
        if names := _names_in(folder):
            return folder, names
        raise


@contextmanager
def _asking_for_access(hub_id: str) -> Iterator[None]:
    try:
        yield
    except RepositoryNotFoundError as error:  # also raised for a gated one
        raise InvalidInput(
            f"{hub_id} is no folder here, and on the hub it is gated, private or absent "
            f"({type(error).__name__}); if it is gated, accept its terms on the hub and set "
            "HF_TOKEN to that account's token"
        ) from error
