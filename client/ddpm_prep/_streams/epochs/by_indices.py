"""The epochs of a map-style DataLoader, which resume from a saved list of indices.

When an epoch begins, the sampler is read to its end and its order is kept. The DataLoader then
gets its indices from that list. A resume gives it the same list, however the sampler shuffles.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any

from ddpm_prep._streams import ranks, under_accelerate
from ddpm_prep._streams.epochs import random_states, workers
from ddpm_prep._streams.epochs.base import Epochs, Opened, warn_of_repeats
from ddpm_prep._streams.epochs.position import EpochStage, LoaderPosition, ResumesBy
from ddpm_prep._streams.epochs.samplers import DistributedSplit, EpochOrder, Split
from ddpm_prep._streams.ranks import Share

_Choice = tuple[EpochOrder, int]  # an order to follow, and how many of its items to skip


class _StandInSampler:
    """Takes the sampler's place. Persistent workers keep one sampler, so this one is reused."""

    def __init__(self) -> None:
        self.start: Callable[[], Iterator[Any]] = lambda: iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.start()


class EpochsByIndices(Epochs):
    RESUMES_BY = ResumesBy.INDICES

    def __init__(self, loader: Any, share: Share) -> None:
        super().__init__(loader, share)
        self._base = under_accelerate.base_loader(loader)
        self._stand_in = _StandInSampler()
        self._iterator: Iterator[Any] | None = None
        # A private copy of the DataLoader is iterated, so that the user's own is not changed.
        self._iterated = object.__new__(sys.modules["torch.utils.data"].DataLoader)
        self._copy_settings()

    def begin(self, position: LoaderPosition) -> Opened:
        start = replace(self.before_epoch(position.epoch), stage=EpochStage.IN_EPOCH)
        under_accelerate.begin_epoch(self.loader)
        items, (order, _) = self._start_loader(lambda drawn: (drawn, 0))
        return items, replace(start, order=order)

    def resume(self, saved: LoaderPosition) -> Opened:
        if saved.random_states is None:
            warn_of_repeats(saved, 0, "the state is from another kind of loader")
            return self.begin(saved)
        expected = self._expected_checksum(saved)
        # Even when its order is not used, the sampler runs as it did, so that its generators end
        # up where they were and later epochs get the shuffles of an unbroken run.
        with self._replaying(saved):
            under_accelerate.begin_epoch(self.loader)
            items, (order, done) = self._start_loader(
                lambda drawn: self._choose(saved, drawn, expected)
            )
            _read_and_drop(items, done)
        here = self.empty_position(saved.epoch, EpochStage.IN_EPOCH)
        position = replace(here, items=done, order=order, random_states=saved.random_states)
        if not done and order.is_fully_listed:
            # No items were read again, so these workers would repeat the random crops of the
            # epoch's start. New workers get a new seed.
            self.stop_workers(None)
            return self.reopen(position)
        return items, position

    def reopen(self, position: LoaderPosition) -> Opened:
        order = position.order
        assert order is not None
        if order.is_fully_listed:
            self._stand_in.start = lambda: islice(self._split().deal(order), position.items, None)
            return self._iterate(), position

        # The order was too long to keep, so the sampler has to draw it again.
        def choose(drawn: EpochOrder) -> _Choice:
            return drawn, position.items if drawn.checksum == order.checksum else 0

        with self._replaying(position):
            items, (new_order, done) = self._start_loader(choose)
            _read_and_drop(items, done)
        warn_of_repeats(position, done, "the sampler did not repeat its order")
        return items, replace(position, items=done, order=new_order)

    def is_complete(self, position: LoaderPosition) -> bool:
        """With a listed order, an item's error cannot have ended the iterator early."""
        return bool(position.order and position.order.is_fully_listed) or super().is_complete(
            position
        )

    def finish(self) -> None:
        under_accelerate.count_epoch(self.loader)

    def stop_workers(self, iterator: Iterator[Any] | None) -> None:
        workers.stop(self._iterated, self._iterator)
        self._iterator = None

    def _choose(self, saved: LoaderPosition, drawn: EpochOrder, expected: int | None) -> _Choice:
        """Decide how to go on. `drawn` is what the sampler gave with its random states restored.

        The ranks must all decide alike, or some would run out of items before the others.
        """
        order, split = saved.order, self._split()
        if order is None:
            return self._choose_by_count(saved, drawn, drawn.checksum == expected)
        is_same_data = order.dataset_length == drawn.dataset_length
        if order.split != drawn.split:
            can_regroup = order.is_fully_listed and order.is_of_all_ranks and split.is_of_all_ranks
            if is_same_data and can_regroup:
                unseen = order.batches[saved.items * order.batches_per_step :]
                return split.regroup(unseen, order), 0
            warn_of_repeats(saved, 0, "the sampler now splits the epoch in another way")
            return drawn, 0

        if order.is_of_all_ranks:  # Every rank has the same facts, so there is no need to vote.
            has_its_order = is_same_data and order.is_fully_listed
            is_repeated = is_same_data and drawn.checksum == expected
        else:
            is_own = is_same_data and order.is_fully_listed and saved.rank == self.share.rank
            has_its_order = ranks.all_agree(self.share, is_own)
            is_repeated = ranks.all_agree(self.share, is_same_data and drawn.checksum == expected)
        if has_its_order:
            return order, saved.items
        if is_repeated:
            return drawn, saved.items
        reason = "the sampler did not repeat its order" if is_same_data else "the dataset changed"
        warn_of_repeats(saved, 0, reason)
        return drawn, 0

    def _choose_by_count(self, saved: LoaderPosition, drawn: EpochOrder, repeats: bool) -> _Choice:
        """For a state of format 2, which has no order. `repeats`: two runs gave the same one."""
        split, here = self._split(), self.empty_position(saved.epoch)
        if ranks.all_agree(self.share, repeats and saved.resumes_by is ResumesBy.COUNT):
            if saved.is_split_like(here) and saved.length == here.length:
                return drawn, saved.items
            is_same_shuffle = saved.world_size == here.world_size == 1
            can_count_samples = drawn.is_fully_listed and self._base.batch_sampler is not None
            if can_count_samples and (is_same_shuffle or isinstance(split, DistributedSplit)):
                unseen = _without_first_samples(drawn.batches, saved.samples or 0)
                return split.regroup(unseen, drawn), 0
        warn_of_repeats(saved, 0, "the state does not list the epoch's order")
        return drawn, 0

    def _expected_checksum(self, saved: LoaderPosition) -> int | None:
        """What the sampler must draw if it is to be trusted to have repeated its order.

        If the state does not describe this rank's order, the sampler gets a trial run. If it
        depends on something that was not restored, such as a list that it reshuffles, the trial and
        the real run then differ.
        """
        if saved.order and (saved.order.is_of_all_ranks or saved.rank == self.share.rank):
            return saved.order.checksum
        with self._replaying(saved):
            under_accelerate.begin_epoch(self.loader)
            _, (order, _) = self._start_loader(lambda drawn: (drawn, 0))
        return order.checksum

    def _start_loader(
        self, choose: Callable[[EpochOrder], _Choice]
    ) -> tuple[Iterator[Any], _Choice]:
        """Start the DataLoader, on the order that `choose` returns for the sampler's own.

        The sampler is started and read at the same moments as without a stream, because the
        DataLoader draws the workers' seed in between, perhaps from the same generator.
        """
        split = self._split()
        started: list[Iterator[Any]] = []

        @cache
        def choice() -> _Choice:
            return choose(split.list_order(started[-1]))

        def batches() -> Iterator[Any]:
            yield from split.deal(choice()[0])

        def start() -> Iterator[Any]:
            started.append(split.start_sampler())
            return batches()

        self._stand_in.start = start
        try:
            return self._iterate(), choice()
        finally:
            self._stand_in.start = lambda: iter(())

    def _iterate(self) -> Iterator[Any]:
        if not self._base.persistent_workers:
            self.stop_workers(None)  # those of an epoch that was left early
        self._copy_settings()
        self._iterator = iter(self._iterated)
        return under_accelerate.on_its_device(self.loader, self._iterator)

    def _copy_settings(self) -> None:
        """Update the private DataLoader. Items must come in order, to match their indices."""
        settings = vars(self._iterated)
        sampler = "sampler" if self._base.batch_sampler is None else "batch_sampler"
        own = {sampler: self._stand_in, "in_order": True, "_iterator": settings.get("_iterator")}
        settings.update(vars(self._base) | own)

    def _split(self) -> Split:
        return Split.of(self._base, self.share.world_size)

    def _replaying(self, saved: LoaderPosition) -> AbstractContextManager[None]:
        assert saved.random_states is not None
        return random_states.replaying(self.loader, self._iterated, saved.random_states)


def _read_and_drop(items: Iterator[Any], count: int) -> None:
    """Consumed items are loaded again, so that the dataset's own random draws do not repeat."""
    for _ in range(count):
        try:
            next(items, None)
        except Exception as error:  # The trainer went past an unreadable item the first time, too.
            if workers.have_died(error):
                raise


def _without_first_samples(batches: Iterable[Any], count: int) -> list[list[Any]]:
    unseen = []
    for batch in batches:
        if len(batch) > count:
            unseen.append(list(batch[count:]))
        count = max(0, count - len(batch))
    return unseen
