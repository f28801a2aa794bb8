"""The epochs of any other iterable, whose order can only be known by looking at its items.

A resume restores the random states that the epoch began with, and reads the loader from its start.
It drops items for as long as they have the checksums of those that were consumed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from ddpm_prep._streams import ranks
from ddpm_prep._streams.epochs import checksums, random_states, workers
from ddpm_prep._streams.epochs.base import Epochs, Opened, warn_of_repeats
from ddpm_prep._streams.epochs.position import EpochStage, LoaderPosition, ResumesBy
from ddpm_prep.errors import InvalidInput


class EpochsByChecksums(Epochs):
    RESUMES_BY = ResumesBy.CHECKSUMS

    def begin(self, position: LoaderPosition) -> Opened:
        start = self.before_epoch(position.epoch)
        return iter(self.loader), replace(start, stage=EpochStage.IN_EPOCH, checksums=[])

    def resume(self, saved: LoaderPosition) -> Opened:
        expected, is_own = self._expected(saved), saved.rank == self.share.rank
        can_run_twice = not isinstance(self.loader, Iterator | Sequence)
        if can_run_twice and saved.random_states and not ranks.all_agree(self.share, is_own):
            # A rank with another's state can at least check that its own first item comes twice.
            # All ranks make this trial, since a loader may talk to the others as it reads.
            with random_states.replaying(self.loader, self.loader, saved.random_states):
                first = _checksum(_read(iter(self.loader), saved, 0))
            if expected and not is_own:
                expected[0] = first
        return self._skip_consumed(saved, expected, votes=True)

    def reopen(self, position: LoaderPosition) -> Opened:
        return self._skip_consumed(position, self._expected(position), votes=False)

    def after_item(self, position: LoaderPosition, item: Any) -> LoaderPosition:
        assert position.checksums is not None
        position.checksums[position.items :] = [_checksum(item)]
        return super().after_item(position, item)

    def _expected(self, saved: LoaderPosition) -> list[int | None]:
        """The checksum of each item that may be dropped. None accepts any item."""
        is_split_alike = saved.is_split_like(self.empty_position(saved.epoch))
        if saved.checksums is not None and saved.rank == self.share.rank and is_split_alike:
            return [*saved.checksums[: saved.items]]
        if saved.resumes_by is ResumesBy.COUNT:
            # Persistent workers carry their random states from one epoch into the next.
            can_trust = not (saved.random_states or {}).get("has_workers")
        else:  # The checksums are another rank's. It checks its own items, and votes.
            can_trust = ranks.can_vote(self.share) or isinstance(self.loader, Sequence)
        return [None] * saved.items if can_trust and is_split_alike else []

    def _skip_consumed(
        self, saved: LoaderPosition, expected: Sequence[int | None], votes: bool
    ) -> Opened:
        """With `votes`, all ranks stop dropping at the same item, so that they stay in step."""

        def all_agree(vote: bool) -> bool:
            return ranks.all_agree(self.share, vote) if votes else vote

        states = saved.random_states or random_states.record(self.loader, self.loader)
        # Each earlier resume in this epoch changed the global random states partway. `switches[n]`
        # holds those that took effect after n items, so that this replay changes at the same point.
        switches = states.get("switches", {})
        trainers_states = random_states.global_states()
        dropped: list[int] = []
        unseen: list[Any] = []
        with random_states.replaying(self.loader, self.loader, states):
            items = iter(self.loader)
            at_start = random_states.global_states()
            while not unseen and all_agree(len(dropped) < len(expected)):
                random_states.set_global_states(switches.get(str(len(dropped)), {}))
                item = _read(items, saved, len(dropped))
                found = _checksum(item)
                if all_agree(expected[len(dropped)] in (found, None, checksums.FAILED)):
                    dropped.append(found)
                else:
                    unseen.append(item)
            at_end = random_states.global_states()
        warn_of_repeats(saved, len(dropped), "the loader is not known to repeat its order")

        count = len(dropped) + len(unseen)
        switches = {key: value for key, value in switches.items() if int(key) < count}
        if in_use := [name for name in trainers_states if at_start[name] != at_end[name]]:
            switches[str(count)] = {name: trainers_states[name] for name in in_use}
        position = replace(
            self.empty_position(saved.epoch, EpochStage.IN_EPOCH),
            items=len(dropped),
            checksums=dropped,
            random_states={**states, "switches": switches},
        )
        return chain(map(_raise_if_error, unseen), items) if unseen else items, position


def _checksum(item: Any) -> int:
    return checksums.FAILED if isinstance(item, Exception) else checksums.of_item(item)


def _read(items: Iterator[Any], saved: LoaderPosition, count: int) -> Any:
    """The next item, or the error in its place."""
    try:
        return next(items)
    except StopIteration:
        raise InvalidInput(
            f"cannot resume: the state is {saved.items} items into its epoch, "
            f"but the loader ended after {count}"
        ) from None
    except Exception as error:
        if workers.have_died(error):
            raise
        return error


def _raise_if_error(item: Any) -> Any:
    if isinstance(item, Exception):
        raise item
    return item
