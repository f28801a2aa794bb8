"""What an interrupted recording of a loader needs in order to go on, besides its parts."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ddpm_prep._recordings import files


class Progress(NamedTuple):
    """A loader shuffles and crops by the global random generators, so their states are kept too."""

    first_generators: dict[str, Any]
    steps: int = 0  # that were on disk when the next two were saved
    state: dict[str, Any] | None = None
    generators: dict[str, Any] | None = None

    @classmethod
    def read(cls, folder: Path) -> Progress | None:
        """None if the file is missing or damaged. All the steps are then compared."""
        try:
            with files.parsing(path := folder / files.PROGRESS):
                fields = files.read_json(path)
                return cls(*(fields[name] for name in cls._fields))
        except files.Damaged:
            return None

    def write(self, folder: Path) -> None:
        files.write(folder, files.PROGRESS, files.encode_json(self._asdict()))


def save_generators() -> dict[str, Any]:
    """The states of Python's, NumPy's and torch's, in a form that survives JSON."""
    name, key, *rest = np.random.get_state()
    states = {"python": random.getstate(), "numpy": [name, np.asarray(key).tolist(), *rest]}
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().tolist()
    return states


def load_generators(states: Mapping[str, Any]) -> None:
    version, key, gaussian = states["python"]
    random.setstate((version, tuple(key), gaussian))
    np.random.set_state(tuple(states["numpy"]))
    if (torch := sys.modules.get("torch")) and "torch" in states:
        torch.set_rng_state(torch.ByteTensor(states["torch"]))


@contextmanager
def generators_set_to(states: Mapping[str, Any]) -> Iterator[None]:
    """After the block the caller has its own again."""
    own = save_generators()
    try:
        load_generators(states)
        yield
    finally:
        load_generators(own)
