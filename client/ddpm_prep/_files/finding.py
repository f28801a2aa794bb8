"""Which files of a folder are its pictures, and in what order."""

import os
import unicodedata
from pathlib import Path

import pillow_heif
from PIL import Image

from ddpm_prep.errors import InvalidInput

# Pictures that Pillow cannot read, or of which it would read only the thumbnail.
UNREADABLE = {
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".exr", ".iiq", ".jxl", ".nef", ".nrw"),
    *(".orf", ".pef", ".raf", ".rw2", ".rwl", ".sr2", ".srw", ".x3f"),
}
_NO_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}  # Pillow knows them too
_SUFFIXES = {".avif", ".heic", ".heics", ".heif", ".heifs", ".hif", ".mpo", *UNREADABLE} | {
    suffix
    for suffix, name in Image.registered_extensions().items()
    if name in Image.OPEN and name not in _NO_PICTURES
}

# Thumbnails, deleted files, snapshots and caches. All names below are compared in lower case.
_SYSTEM_FOLDERS = {
    "_controls",  # ai-toolkit's depth maps, poses and masks
    *("@eadir", "#recycle", "#snapshot"),  # Synology
    *("@__thumb", "@recycle", "@recently-snapshot"),  # QNAP
    *("$recycle.bin", "system volume information", "__macosx", "lost+found"),
}
_LABELS = ("-masklabel", "-condlabel")  # OneTrainer's masks and conditioning images
# A camera's video thumbnails, editors' backups and unfinished downloads: pictures by content only.
_LEFTOVERS = (".thm", "~", ".bak", ".orig", "_original", ".tmp", ".part", ".crdownload")


def find(path: Path) -> list[Path]:
    """The image files at or below `path`, in an order that no file system or locale changes."""
    if os.path.isfile(path):
        return [path]

    def refuse(error: OSError) -> None:
        raise InvalidInput(f"cannot read {error.filename}: {error.strerror}")

    files, seen = [], set()
    for folder, subfolders, names in os.walk(path, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # by way of a symbolic link
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(
            name for name in subfolders if name[0] != "." and name.lower() not in _SYSTEM_FOLDERS
        )
        files += [Path(folder, name) for name in names if _is_picture(Path(folder, name))]
    if not files:
        raise InvalidInput(f"{path} holds no image files")

    def order(file: Path) -> tuple[str, str]:
        name = unicodedata.normalize("NFC", file.relative_to(path).as_posix())
        return name.casefold(), name

    return sorted(files, key=order)


def _is_picture(file: Path) -> bool:
    name = file.name.lower()
    if name.startswith(".") or name.endswith(_LEFTOVERS) or file.stem.lower().endswith(_LABELS):
        return False
    return file.suffix.lower() in _SUFFIXES or _starts_as_a_web_image(file)


def _starts_as_a_web_image(file: Path) -> bool:
    """A download often lacks its suffix."""
    if not os.path.isfile(file) or not os.access(file, os.R_OK):  # Opening a pipe would hang.
        return False
    with file.open("rb") as stream:
        start = stream.read(16)
    return (
        start.startswith((b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"))
        or start[8:15] == b"WEBPVP8"
        or pillow_heif.is_supported(start)  # HEIC and AVIF
    )
