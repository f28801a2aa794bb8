"""What an interrupted recording of a loader needs in order to go on, besides its parts."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from ddpm_prep._recordings import files
from ddpm_prep._streams.epochs import random_states


class Bookmark(NamedTuple):
    """A loader shuffles and crops by the global random generators, so their states are kept too."""

    first_generators: dict[str, Any]
    steps: int = 0  # before the last epoch that began; the next two are from that moment
    state: dict[str, Any] | None = None
    generators: dict[str, Any] | None = None

    @classmethod
    def read(cls, folder: Path) -> Bookmark | None:
        """None if the file is missing or damaged. All the steps are then compared."""
        try:
            with files.parsing(path := folder / files.BOOKMARK):
                fields = files.read_json(path)
                return cls(*(fields[name] for name in cls._fields))
        except files.Damaged:
            return None

    def write(self, folder: Path) -> None:
        files.write(folder, files.BOOKMARK, files.encode_json(self._asdict()))


def save_generators() -> dict[str, Any]:
    return random_states.record(loader=None, iterated=None)


def generators_set_to(saved: dict[str, Any]) -> AbstractContextManager[None]:
    """After the block the caller has its own again."""
    return random_states.replaying(loader=None, iterated=None, saved=saved)
