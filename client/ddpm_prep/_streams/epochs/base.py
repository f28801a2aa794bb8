"""What the three ways of resuming share, and what each of them has to do."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from ddpm_prep._streams.epochs import random_states, workers
from ddpm_prep._streams.epochs.position import EpochStage, LoaderPosition, ResumesBy
from ddpm_prep._streams.epochs.samplers import length_of
from ddpm_prep._streams.ranks import Share

Opened = tuple[Iterator[Any], LoaderPosition]  # the remaining items, and the position before them


class Epochs(ABC):
    RESUMES_BY: ClassVar[ResumesBy]

    def __init__(self, loader: Any, share: Share) -> None:
        self.loader, self.share = loader, share
        self._iterated = loader  # the object that is iterated, and so owns any workers
        # Checksums of the loader's generators when the stream was made. States call them "first".
        self._first_states = random_states.fingerprints(loader)

    @abstractmethod
    def begin(self, position: LoaderPosition) -> Opened:
        """Start the epoch that `position` is before."""

    @abstractmethod
    def resume(self, saved: LoaderPosition) -> Opened:
        """Go on from inside an epoch. Another rank, or another kind of loader, may have saved."""

    @abstractmethod
    def reopen(self, position: LoaderPosition) -> Opened:
        """Go on after this process's iterator was interrupted. No other rank takes part."""

    def after_item(self, position: LoaderPosition, item: Any) -> LoaderPosition:
        """The position after an item that was just read. An error stands in for one that failed."""
        return replace(position, items=position.items + 1)

    def is_complete(self, position: LoaderPosition) -> bool:
        """Whether the epoch is known to have no item after `position`."""
        return position.length is not None and position.items >= position.length

    def finish(self) -> None:  # noqa: B027
        """Called once the epoch's iterator has ended."""

    def before_epoch(self, epoch: int) -> LoaderPosition:
        """The position before `epoch`, for the loader as it is now."""
        states = random_states.record(self.loader, self._iterated)
        return replace(
            self.empty_position(epoch), random_states=states | {"first": self._first_states}
        )

    def for_this_rank(self, saved: LoaderPosition) -> LoaderPosition:
        """Of another rank's generators, keep only those that began as this rank's did.

        The others were seeded for that rank alone, and would give this one the wrong shuffle.
        """
        states = saved.random_states
        if saved.rank == self.share.rank or not states or "first" not in states:
            return saved
        shared = {
            name: state
            for name, state in states["generators"].items()
            if states["first"].get(name) == self._first_states.get(name)
        }
        return replace(saved, random_states={**states, "generators": shared})

    def restore(self, saved: LoaderPosition) -> None:
        """Make the loader's next epoch the one that followed `saved`, which is between epochs."""
        if saved.random_states:
            random_states.restore(self.loader, saved.random_states)

    def stop_workers(self, iterator: Iterator[Any] | None) -> None:
        workers.stop(self._iterated, iterator)

    def empty_position(
        self, epoch: int, stage: EpochStage = EpochStage.BEFORE_EPOCH
    ) -> LoaderPosition:
        """A position that describes this rank and its loader, with nothing consumed."""
        size = getattr(getattr(self.loader, "batch_sampler", None), "batch_size", None)
        return LoaderPosition(
            rank=self.share.rank,
            world_size=self.share.world_size,
            length=length_of(self.loader),
            item_size=None if size is None else int(size),
            epoch=epoch,
            stage=stage,
            resumes_by=self.RESUMES_BY,
        )


def warn_of_repeats(saved: LoaderPosition, skipped: int, reason: str) -> None:
    if skipped < saved.items:
        warnings.warn(
            f"ddpm-prep cannot resume epoch {saved.epoch} exactly, because {reason}. So that no "
            f"sample is lost, it skips only {skipped} of the {saved.items} items that were "
            "consumed. Samples that come again get new noise",
            stacklevel=2,
        )
