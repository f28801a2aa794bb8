"""Writes steps into a recording's parts, and holds the folder's lock."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ddpm_prep._core.formulas import HostArray, Tensors
from ddpm_prep._recordings import derived, files
from ddpm_prep._recordings.reading import MAX_SHARED_BYTES, Part
from ddpm_prep._recordings.steps import CONDITION, ITEM, PICTURES, RecordedStep, same_bits
from ddpm_prep.errors import Error

# A part ends at whichever comes first. A reader holds one in memory, and a kill loses one.
_PART_BYTES = 4 << 20
_PART_STEPS = 256
_PART_SECONDS = 10.0

_SMALL_ROW_BYTES = 1 << 10  # A smaller row takes less room than a file of its own.
_LARGE_ROW_BYTES = 64 << 10  # A larger row gets a file at once, and any other when it repeats.
_REMEMBERED_ROWS = 1 << 14
_KNOWN_BYTES = 64 << 20
_SAMPLE_STRIDE = 1009  # a prime, so that the values come from all columns

_recorders: dict[str, object] = {}  # in this process, by folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other recorders out. The lock ends with the process, however that ends.

    It is a POSIX lock, because a DataLoader's workers would inherit one from flock and outlive us.
    A POSIX lock does not keep out other threads, which `_recorders` does.
    """
    import fcntl  # Windows has none, and can still replay.

    taken = Error(f"another recorder is writing to {folder}; wait for it, or use another folder")
    key, this_call = os.path.realpath(folder), object()
    try:
        if _recorders.setdefault(key, this_call) is not this_call:
            raise taken
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = (folder / files.LOCK).open("ab")
        except OSError as error:
            raise Error(f"cannot write to {folder}: {error.strerror}") from None
        with file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise taken from None
            yield
    finally:
        if _recorders.get(key) is this_call:
            del _recorders[key]


class PartWriter:
    """Adds steps after the parts that are there."""

    def __init__(self, folder: Path, parts: list[Part]) -> None:
        self._folder, self.parts = folder, list(parts)
        self._waiting: list[tuple[str, Tensors, int]] = []  # each step's entry, tensors and samples
        self._waiting_bytes, self._flushed_at = 0, time.monotonic()
        self._shared = _SharedRows(folder)

    @property
    def steps_on_disk(self) -> int:
        return self.parts[-1].stop if self.parts else 0

    def add(self, step: RecordedStep) -> bool:
        """Returns whether that ended a part. Shared rows are written at once."""
        index, left_out = self.steps_on_disk + len(self._waiting), derived.find(step)
        places: dict[str, list[str] | None] = {}
        stored, budget = {}, MAX_SHARED_BYTES
        for name, array in step.tensors.items():
            if name in left_out:
                continue
            shares = may_repeat(step, name) and array.nbytes <= budget
            places[name] = self._shared.store(array) if shares else None
            if places[name] is None:
                stored[f"{index}.{name}"] = array
            else:
                budget -= array.nbytes
        fields = step.fields | {"tensors": places, "derived": left_out}
        entry = json.dumps(fields, separators=(",", ":"))
        self._waiting.append((entry, stored, step.samples))
        self._waiting_bytes += len(entry) + sum(array.nbytes for array in stored.values())
        is_full = self._waiting_bytes >= _PART_BYTES or len(self._waiting) >= _PART_STEPS
        if is_full or time.monotonic() - self._flushed_at >= _PART_SECONDS:
            self.flush()
        return not self._waiting

    def flush(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if waiting:
            entries, stored, counts = zip(*waiting, strict=True)
            tensors = {name: array for each in stored for name, array in each.items()}
            content = files.encode_tensors(tensors, f"[{','.join(entries)}]")
            name = files.part_name(self.steps_on_disk, content)
            files.write(self._folder, name, content)
            part = Part(name, self.steps_on_disk, len(entries), len(content), min(counts))
            self.parts.append(part)
        self._flushed_at = time.monotonic()


class _SharedRows:
    """Gives rows files of their own, which are named by their content."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: set[str] = set()  # the checksums of small rows
        # Large rows that have come twice. Comparing with one is ten times as fast as a checksum.
        self._known: dict[bytes, tuple[HostArray, str]] = {}  # by a few of their values

    def store(self, array: HostArray) -> list[str] | None:
        """The checksums of the rows, or None if the array is better left in the part."""
        if array[0].nbytes >= _LARGE_ROW_BYTES:
            return [self._store_large(row) for row in array]
        contents = [files.encode_tensors({"row": row}) for row in array]
        checksums = [files.checksum(content) for content in contents]
        are_new = self._seen.isdisjoint(checksums) and len(set(checksums)) == len(checksums)
        if len(self._seen) >= _REMEMBERED_ROWS:
            self._seen.clear()
        self._seen.update(checksums)
        if are_new:
            return None
        for checksum, content in zip(checksums, contents, strict=True):
            self._write_if_new(checksum, content)
        return checksums

    def _store_large(self, row: HostArray) -> str:
        key = row.ravel()[::_SAMPLE_STRIDE].tobytes()
        if key in self._known and same_bits(self._known[key][0], row):
            return self._known[key][1]
        content = files.encode_tensors({"row": row})
        checksum = files.checksum(content)
        is_new = self._write_if_new(checksum, content)
        if not is_new and sum(known.nbytes for known, _ in self._known.values()) < _KNOWN_BYTES:
            self._known[key] = row.copy(), checksum
        return checksum

    def _write_if_new(self, checksum: str, content: bytes) -> bool:
        name = files.shared_name(checksum)
        if is_new := not (self._folder / name).exists():
            files.write(self._folder, name, content)
        return is_new


def may_repeat(step: RecordedStep, name: str) -> bool:
    """Whether a tensor's rows may come again in other steps, and are worth storing once."""
    array = step.tensors[name]
    if name == "images" and step.fields["encodes"]:  # Each of these latents is a new draw.
        return False
    is_input = name in PICTURES or name.startswith((CONDITION, ITEM))
    has_rows = name == "betas" or (is_input and array.shape[:1] == (step.samples,))
    return has_rows and array.ndim > 1 and array[0].nbytes >= _SMALL_ROW_BYTES
