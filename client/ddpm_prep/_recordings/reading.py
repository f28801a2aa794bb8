"""Reads a recording's manifest and steps, and trusts nothing in them."""

from __future__ import annotations

import bisect
import json
import os
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ddpm_prep._core import rules
from ddpm_prep._core.formulas import HostArray, Tensors
from ddpm_prep._recordings import derived, files
from ddpm_prep._recordings.steps import RecordedStep
from ddpm_prep.errors import InvalidInput

MAX_SHARED_BYTES = 4 << 30  # that one step's shared rows may come to, repeats included
_CACHED_BYTES = 32 << 20  # ten pictures at 512 pixels, mirrored too, and their prompts


class Part(NamedTuple):
    """A file of successive steps."""

    file: str
    first: int
    steps: int
    bytes: int
    smallest_batch: int

    @property
    def stop(self) -> int:
        return self.first + self.steps


@dataclass(frozen=True)
class Manifest:
    """docs/recordings.md describes each field."""

    id: str
    library: str
    run: dict[str, Any]
    state: dict[str, Any] | None
    steps: int | None = None  # None until it is finished
    parts: list[Part] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        path = folder / files.MANIFEST
        if not (os.path.lexists(path) or os.path.isdir(folder / "parts")):
            raise InvalidInput(f"{folder} is not a recording: it has no {files.MANIFEST}")
        fields = files.read_json(path)
        with files.parsing(path):
            parts: list[Part] = []
            for entry in fields["parts"]:
                first = parts[-1].stop if parts else 0
                name = files.PART.fullmatch(entry["file"])
                if not name or not int(name[1]) == entry["first"] == first:
                    raise InvalidInput(f"{rules.brief(entry['file'])} is not the next part's name")
                sizes = (rules.integer(key, entry[key], 1) for key in Part._fields[2:])
                parts.append(Part(name[0], first, *sizes))
            steps, state = fields["steps"], fields["state"]
            if steps is not None:
                rules.integer("steps", steps, 1, parts[-1].stop if parts else 0)
            run, state = dict(fields["run"]), None if state is None else dict(state)
            return cls(str(fields["id"]), str(fields["library"]), run, state, steps, parts)

    def encode(self) -> bytes:
        return files.encode_json(vars(self) | {"parts": [part._asdict() for part in self.parts]})

    def check_finished(self, folder: Path) -> int:
        """Its steps, if it is finished and no part is missing or cut. The parts are not read."""
        if self.steps is None:
            raise InvalidInput(
                f"the recording in {folder} is unfinished; if nothing is recording it now, "
                "record the same stream again, which goes on from where it stopped"
            )
        for part in self.parts:
            if (size := files.size_of(folder / part.file)) != part.bytes:
                raise files.damaged(folder / part.file, f"has {size} bytes, not {part.bytes}")
        return self.steps


class PartReader:
    """Keeps one part in memory, and the shared rows that were used last. It is for one thread."""

    def __init__(self, folder: Path, parts: list[Part]) -> None:
        self._folder, self._parts = folder, parts
        self._firsts = [part.first for part in parts]
        self._open: tuple[Part, Tensors, list[Any]] | None = None
        self._rows: OrderedDict[str, HostArray] = OrderedDict()
        self._row_bytes = 0

    def read(self, index: int) -> RecordedStep:
        """A step with all its tensors. Those that lie in the part are read-only."""
        part = self._parts[bisect.bisect_right(self._firsts, index) - 1]
        path = self._folder / part.file
        with files.parsing(path):
            if self._open is None or self._open[0] is not part:
                self._open = None  # so that two are never in memory
                self._open = part, *_read_part(path)
            _, stored, entries = self._open
            fields = dict(entries[index - part.first])
            places, names = fields.pop("tensors"), fields.pop("derived")
            # The levels are always in the part, so its size limits the number of samples.
            count = len(
                stored[f"{index}.{'timesteps' if 'timesteps' in places else 'alpha_bar_t'}"]
            )
            tensors, budget = {}, MAX_SHARED_BYTES
            for name, checksums in places.items():
                if checksums is None:
                    tensors[name] = stored[f"{index}.{name}"]
                    continue
                if len(checksums) != (1 if name == "betas" else count):
                    raise InvalidInput(f"{name} has {len(checksums)} rows for {count} samples")
                rows = []
                for each in checksums:
                    rows.append(self._row(each))
                    if (budget := budget - rows[-1].nbytes) < 0:
                        raise InvalidInput(f"step {index} has over 4 GiB of shared rows")
                tensors[name] = np.stack(rows, casting="no")
            step = RecordedStep(fields, tensors)
            derived.add(step.check(), tensors, names)
            if len(entries) != part.steps or step.samples < part.smallest_batch:
                raise InvalidInput("its steps are not those that the manifest lists")
        return step

    def _row(self, checksum: str) -> HostArray:
        if checksum not in self._rows:
            row = files.read_tensors(self._folder / files.shared_name(checksum))[0]["row"]
            while self._rows and self._row_bytes + row.nbytes > _CACHED_BYTES:
                self._row_bytes -= self._rows.popitem(last=False)[1].nbytes
            self._rows[checksum] = row
            self._row_bytes += row.nbytes
        self._rows.move_to_end(checksum)
        return self._rows[checksum]


def find_parts(folder: Path) -> tuple[list[Part], list[Path]]:
    """The parts that are whole, from step 0 to the first gap, and the files that are of no use.

    It needs no manifest, and reads every file.
    """
    whole, useless, parts = set(), [], []
    for path in folder.glob("shared/*"):
        if files.SHARED.fullmatch(f"shared/{path.name}"):
            try:
                files.read_tensors(path)
                whole.add(path.stem)
            except files.Damaged:
                useless.append(path)
    stop = 0
    for path in sorted(folder.glob("parts/*")):
        if name := files.PART.fullmatch(f"parts/{path.name}"):
            try:
                with files.parsing(path):
                    entries = _read_part(path)[1] if int(name[1]) == stop else []
                    rows = (each or () for entry in entries for each in entry["tensors"].values())
                    smallest = min(rules.integer("a size", entry["shape"][0]) for entry in entries)
                    if not whole.issuperset(row for each in rows for row in each):
                        raise InvalidInput("a shared row is missing")
            except files.Damaged:
                useless.append(path)
            else:
                parts.append(Part(name[0], stop, len(entries), files.size_of(path), smallest))
                stop += len(entries)
    return parts, useless


def _read_part(path: Path) -> tuple[Tensors, list[Any]]:
    tensors, metadata = files.read_tensors(path)
    return tensors, json.loads(metadata["steps"])
