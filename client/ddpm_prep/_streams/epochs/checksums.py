"""A small checksum of a loader's item, by which a resume can tell that it has seen it before."""

import base64
import numbers
import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

FAILED = 0  # stands for an item that the loader could not read; no real item has this checksum

_ELEMENTS = 4096  # Of a larger array, only about this many evenly spaced elements are read.
_DEPTH = 6  # of containers within containers


def of_item(item: Any) -> int:
    return _add(item, 0, _DEPTH) or FAILED + 1


def write(checksums: Sequence[int]) -> str:
    return base64.b64encode(np.array(checksums, "<u4").tobytes()).decode()


def read(text: str, count: int) -> list[int]:
    checksums: list[int] = np.frombuffer(base64.b64decode(text), "<u4", count).tolist()
    return checksums


def _add(value: Any, checksum: int, depth: int) -> int:
    """Update a CRC-32 with `value`. Only contents count, so another process gets the same."""
    if isinstance(value, bytes):
        return zlib.crc32(value, checksum)
    if isinstance(value, str | numbers.Number | os.PathLike):
        return zlib.crc32(ascii(str(value)).encode(), checksum)
    if hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):
        with suppress(Exception):  # A sparse tensor, say, adds nothing.
            return zlib.crc32(_some_elements(value), checksum)
        return checksum
    if isinstance(value, Mapping):
        parts = [value[key] for key in sorted(value, key=str)]
    elif isinstance(value, list | tuple):
        parts = list(value)
    else:
        slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
        parts = [*getattr(value, "__dict__", {}).values(), *slots]
    for part in parts if depth else ():
        checksum = _add(part, checksum, depth - 1)
    return checksum


def _some_elements(array: Any) -> bytes:
    flat = (array if hasattr(array, "reshape") else np.asarray(array)).reshape(-1)
    some = flat[:: len(flat) // _ELEMENTS | 1]  # An odd stride does not keep to one column.
    if hasattr(some, "detach"):
        some = some.detach().cpu().double()
    some = np.asarray(some)
    return ascii(some.tolist()).encode() if some.dtype == object else some.tobytes()
