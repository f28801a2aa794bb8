"""Where a `prepare_each` stream is in its loader, and how that is written in a saved state."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import Enum
from typing import Any

from ddpm_prep._core import rules
from ddpm_prep._streams.epochs import checksums
from ddpm_prep._streams.epochs.samplers import EpochOrder
from ddpm_prep.errors import InvalidInput


class EpochStage(str, Enum):
    BEFORE_EPOCH = "before_epoch"  # The loader has not drawn this epoch's shuffle yet.
    IN_EPOCH = "in_epoch"
    # The trainer has the last item, but its loop has not ended. After a resume from here the first
    # loop is empty, so that whatever the trainer does at the end of an epoch still happens once.
    AFTER_LAST_ITEM = "after_last_item"


class ResumesBy(str, Enum):
    """What a position holds in order to tell which of the epoch's samples have been consumed."""

    INDICES = "indices"  # `order`; see by_indices.py
    OWN_STATE = "own_state"  # `loader`; see by_own_state.py
    CHECKSUMS = "checksums"  # `checksums`; see by_checksums.py
    COUNT = "count"  # only `items` and `samples`, because the state was saved in format 2


@dataclass(frozen=True)
class LoaderPosition:
    """Each field is a key of the saved state. A new key also needs a value in migrations.py."""

    # Where the state was saved. Another rank may load it, with another loader.
    rank: int
    world_size: int
    length: int | None  # len(loader)
    item_size: int | None  # the loader's batch size

    epoch: int
    stage: EpochStage
    resumes_by: ResumesBy
    items: int = 0  # how many items of this epoch the rank has consumed
    samples: int | None = None  # with COUNT: the samples that all ranks have consumed

    # Within an epoch, these are from its start. Otherwise they are for the next epoch.
    random_states: Mapping[str, Any] | None = None

    order: EpochOrder | None = None
    loader: Any = None  # the result of the loader's own state_dict()
    # An epoch's positions share one growing list. The first `items` entries are this position's.
    checksums: list[int] | None = None

    def is_split_like(self, other: LoaderPosition) -> bool:
        """Whether both cut an epoch into items in the same way, so that `items` means the same."""
        return (self.world_size, self.item_size) == (other.world_size, other.item_size)

    def write(self) -> dict[str, Any]:
        marks = self.checksums
        converted = {
            "stage": self.stage.value,
            "resumes_by": self.resumes_by.value,
            "order": self.order.write() if self.order else None,
            "checksums": None if marks is None else checksums.write(marks[: self.items]),
        }
        return copy.deepcopy(vars(self) | converted)

    @classmethod
    def read(cls, state: Mapping[str, Any]) -> LoaderPosition:
        names = [field.name for field in fields(cls)]
        if missing := [name for name in names if name not in state]:
            raise InvalidInput(f"cannot resume: the state lacks {', '.join(missing)}")
        for name in "rank", "world_size", "epoch", "items":
            rules.integer(f"the state's {name}", state[name])
        values = {name: copy.deepcopy(state[name]) for name in names}
        readers: dict[str, Any] = {"stage": EpochStage, "resumes_by": ResumesBy}
        if state["stage"] == EpochStage.IN_EPOCH:
            if state["resumes_by"] == ResumesBy.INDICES:
                readers["order"] = EpochOrder.read
            if state["resumes_by"] == ResumesBy.CHECKSUMS:
                readers["checksums"] = lambda text: checksums.read(text, state["items"])
            if state["resumes_by"] == ResumesBy.COUNT:
                readers["samples"] = int
        for name, read in readers.items():
            try:
                values[name] = read(values[name])
            except (KeyError, TypeError, ValueError) as error:
                raise InvalidInput(f"cannot resume: the state's {name} is damaged") from error
        return cls(**values)
