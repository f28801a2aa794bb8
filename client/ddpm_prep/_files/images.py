"""The public functions, apart from their readers so that importing ddpm_prep needs no Pillow."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from ddpm_prep._core import rules
from ddpm_prep._core.formulas import HostArray
from ddpm_prep._files import captions
from ddpm_prep.errors import InvalidInput, needs_extra

PathName = str | os.PathLike[str]


def find_images(path: PathName) -> list[Path]:
    """The image files in a folder and its subfolders, sorted by name as `load_images` reads them.

    Hidden files, thumbnails, masks and files that are no pictures are passed over.
    """
    with needs_extra("images", "find_images"):
        from ddpm_prep._files import finding
    return finding.find(_path("path", path))


def load_images(
    path: PathName | Iterable[PathName],
    *,
    size: int | tuple[int, ...] | None = None,
    channels: int | None = None,
) -> HostArray:
    """Read image files as uint8 [N, C, H, W].

    Pictures come out as a viewer shows them: upright, in sRGB, and on white where transparent.
    One that cannot be read is an error.

    Args:
        path: A file, a list of files, or a folder, which stands for `find_images(folder)`.
        size: A side, or (height, width). Each picture is scaled to cover it, then centre cropped.
        channels: 1 or 3. The default is 1 if every picture is greyscale, else 3.
    """
    with needs_extra("images", "load_images"):
        from ddpm_prep._files import image_files
    if channels not in (None, 1, 3):
        raise InvalidInput(f"channels is {channels!r}; it must be 1 or 3")
    sides = None
    if size is not None:
        height, width = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
        sides = rules.integer("size", height, 1), rules.integer("size", width, 1)
    return image_files.load(_files("path", path), sides, channels)


def load_captions(paths: PathName | Iterable[PathName], *, column: str | None = None) -> list[str]:
    """The caption of each picture that `load_images(paths)` reads, in its order.

    It comes from NAME.txt or NAME.caption beside the picture, or else from the nearest
    metadata.jsonl or metadata.csv that lists it, in its folder or one above. A picture without
    one is an error.

    Args:
        column: Read this column of the metadata, and no text file. The default is whichever of
            `text`, `caption` and `prompt` the metadata has.
    """
    if not isinstance(column, str | None):
        raise InvalidInput(f"column is {rules.brief(column)}; it must be a string")
    return captions.load(_files("paths", paths), column)


def read_pictures(images: object) -> object:
    """A list of Pillow's images as a batch. NumPy would take their height for channels."""
    pillow = sys.modules.get("PIL.Image")
    if (
        pillow
        and isinstance(images, list | tuple)
        and images
        and isinstance(images[0], pillow.Image)
    ):
        with needs_extra("images", "a list of pictures"):
            from ddpm_prep._files import image_files
        return image_files.from_pillow(images)
    return images


def _files(name: str, paths: PathName | Iterable[PathName]) -> list[Path]:
    if isinstance(paths, str | os.PathLike):
        return find_images(paths)
    # A set is iterated in another order in each process.
    if not isinstance(paths, Iterable) or isinstance(paths, bytes | set | frozenset):
        raise InvalidInput(
            f"{name} is {rules.brief(paths)}; it must be a file, a folder or a list of files"
        )
    files = [_path(f"{name}[{index}]", path) for index, path in enumerate(paths)]
    if not files:
        raise InvalidInput(f"{name} is empty; it must name at least one file")
    for file in files:
        if os.path.isdir(file):
            raise InvalidInput(f"{file} is a folder; find_images lists the files in it")
        if not os.path.isfile(file):
            raise InvalidInput(f"cannot read {file}: No such file")
    return files


def _path(name: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise InvalidInput(f"{name} is {rules.brief(path)}; it must be a path")
    return Path(os.path.expanduser(os.fsdecode(path)))
