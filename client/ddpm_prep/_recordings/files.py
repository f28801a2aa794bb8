"""The files of a recording, each with its checksum: JSON, and safetensors named by their hash."""

import hashlib
import json
import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ddpm_prep._core import rules
from ddpm_prep._core.dtypes import BFLOAT16, BOOL, DType
from ddpm_prep._core.formulas import HostArray, Tensors
from ddpm_prep.errors import Error, InvalidInput

FORMAT_VERSION = 1
MANIFEST = "recording.json"
BOOKMARK = "recorder.json"
LOCK = "recorder.lock"
TEMPORARY = "recorder.tmp"
PART = re.compile(r"parts/([0-9]{9,18})-([0-9a-f]{64})\.safetensors")
SHARED = re.compile(r"shared/([0-9a-f]{64})\.safetensors")

# By safetensors' names for them.
DTYPES: dict[str, DType] = {"BF16": BFLOAT16, "BOOL": BOOL} | {
    f"{letter}{bits}": np.dtype(f"<{letter.lower()}{bits // 8}")
    for letter in "FIU"
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("F", 8)
}

_JSON_START = b'{"sha256":"'
_JSON_BODY = len(_JSON_START) + 64  # where the bytes that the checksum covers begin


class Damaged(InvalidInput):
    """A file of a recording is missing, or is not what was written."""


def damaged(path: Path, fault: str) -> Damaged:
    return Damaged(f"the recording is damaged: {path} {fault}")


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Name the file in any error about its content. Anyone can make a matching checksum."""
    try:
        yield
    except Damaged:
        raise
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError) as error:
        raise damaged(path, f"does not follow the format ({error!r:.200})") from None
    except ValueError as error:
        raise damaged(path, f"does not follow the format ({error})") from None


def folder_path(folder: object) -> Path:
    """An absolute path, since the caller may change directory while a stream reads."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder) or "\0" in str(folder):
        raise InvalidInput(f"folder is {rules.brief(folder)}; it must be a path")
    return Path(folder).expanduser().absolute()


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def part_name(first_step: int, content: bytes) -> str:
    return f"parts/{first_step:09d}-{checksum(content)}.safetensors"


def shared_name(its_checksum: str) -> str:
    name = f"shared/{its_checksum}.safetensors"
    if not SHARED.fullmatch(name):
        raise InvalidInput(f"{rules.brief(its_checksum)} is no SHA-256")
    return name


def size_of(path: Path) -> int:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        raise damaged(path, "is missing") from None
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    if not stat.S_ISREG(status.st_mode):  # A pipe or a device might never end.
        raise damaged(path, "is not a regular file")
    return status.st_size


def read(path: Path) -> bytes:
    size = size_of(path)
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


def write(folder: Path, name: str, content: bytes, *, sync: bool = False) -> None:
    """The file appears whole or not at all, wherever the process is killed."""
    temporary = folder / TEMPORARY
    try:
        temporary.unlink(missing_ok=True)
        with temporary.open("xb") as file:
            file.write(content)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        (folder / name).parent.mkdir(exist_ok=True)
        temporary.replace(folder / name)
    except OSError as error:
        with suppress(OSError):
            temporary.unlink()
        raise Error(
            f"cannot write to {folder}: {error.strerror}. What was recorded is kept, and the same "
            "call goes on from there"
        ) from error


def encode_json(fields: Mapping[str, Any]) -> bytes:
    """A JSON object whose first field is the checksum of all the bytes after it."""
    text = json.dumps({"format_version": FORMAT_VERSION, **fields}, separators=(",", ":"))
    body = b'",' + text.encode().removeprefix(b"{")
    return _JSON_START + checksum(body).encode() + body


def read_json(path: Path) -> dict[str, Any]:
    content = read(path)
    with parsing(path):
        fields: dict[str, Any] = json.loads(content)
        version = rules.integer("format_version", fields["format_version"], 1)
    if version > FORMAT_VERSION:
        raise InvalidInput(
            f"{path} has format_version {version}, but this release reads up to {FORMAT_VERSION}; "
            "upgrade ddpm-prep"
        )
    if content[:_JSON_BODY] != _JSON_START + checksum(content[_JSON_BODY:]).encode():
        raise damaged(path, "does not match its checksum")
    return fields


def encode_tensors(tensors: Mapping[str, HostArray], metadata: str | None = None) -> bytes:
    # safetensors takes an array's memory as it lies, whatever its strides.
    dense = {name: np.require(array, requirements="C") for name, array in tensors.items()}
    return safetensors.numpy.save(dense, None if metadata is None else {"steps": metadata})


def read_tensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    """Read-only views of a file's tensors, and its metadata.

    safetensors' own reader of bytes has no bfloat16 for NumPy, and it copies every tensor while it
    holds the GIL, which would stall the trainer.
    """
    content = read(path)
    if not path.stem.endswith(checksum(content)):
        raise damaged(path, "does not match its checksum")
    with parsing(path):
        start = 8 + int.from_bytes(content[:8], "little")
        header, data = json.loads(content[8:start]), memoryview(content)[start:]
        metadata = header.pop("__metadata__", {})
        tensors = {}
        for name, entry in header.items():
            begin, end = entry["data_offsets"]
            shape = [rules.integer("a size", size) for size in entry["shape"]]
            tensors[name] = np.frombuffer(data[begin:end], DTYPES[entry["dtype"]]).reshape(shape)
        if sum(array.nbytes for array in tensors.values()) != len(data):
            raise InvalidInput("its tensors do not add up to its size")
    return tensors, metadata
