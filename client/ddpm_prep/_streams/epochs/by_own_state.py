"""The epochs of a loader that has `state_dict` and `load_state_dict`, which it resumes by."""

import copy
from dataclasses import replace
from typing import Any

from ddpm_prep._streams.epochs.base import Epochs, Opened, warn_of_repeats
from ddpm_prep._streams.epochs.position import EpochStage, LoaderPosition, ResumesBy
from ddpm_prep._streams.ranks import Share

_FINISHED = "_iterator_finished"  # in torchdata's state: the next loop is a new epoch


class EpochsByOwnState(Epochs):
    RESUMES_BY = ResumesBy.OWN_STATE

    def __init__(self, loader: Any, share: Share) -> None:
        super().__init__(loader, share)
        self._has_begun = False

    def begin(self, position: LoaderPosition) -> Opened:
        self._has_begun = True
        items = iter(self.loader)
        if position.loader is not None and self._counts_per_rank():
            # This sampler applies a loaded count to the next epoch that reads from it. The count
            # is from an epoch that is over, and would make this one empty.
            self.loader.sampler.next_yielded = None
        here = self.empty_position(position.epoch, EpochStage.IN_EPOCH)
        return items, replace(here, loader=self._own_state())

    def resume(self, saved: LoaderPosition) -> Opened:
        if saved.resumes_by is not self.RESUMES_BY:
            warn_of_repeats(saved, 0, "the state is from another kind of loader")
            return self.begin(saved)
        if saved.world_size != self.share.world_size and self._counts_per_rank():
            warn_of_repeats(saved, 0, "the sampler's state is for another number of ranks")
            return self.begin(saved)
        return self.reopen(saved)

    def reopen(self, position: LoaderPosition) -> Opened:
        self._has_begun = True
        self.loader.load_state_dict(copy.deepcopy(position.loader))
        here = self.empty_position(position.epoch, EpochStage.IN_EPOCH)
        return iter(self.loader), replace(here, items=position.items, loader=position.loader)

    def after_item(self, position: LoaderPosition, item: Any) -> LoaderPosition:
        return replace(position, items=position.items + 1, loader=self._own_state())

    def before_epoch(self, epoch: int) -> LoaderPosition:
        # torchdata starts its workers if it is asked for a state before its first loop.
        return replace(
            self.empty_position(epoch), loader=self._own_state() if self._has_begun else None
        )

    def restore(self, saved: LoaderPosition) -> None:
        if saved.loader is None:
            return
        state = copy.deepcopy(saved.loader)
        if isinstance(state, dict) and _FINISHED in state:
            state[_FINISHED] = True  # It is False if the trainer left the epoch with `break`.
        self.loader.load_state_dict(state)
        self._has_begun = True

    def _own_state(self) -> Any:
        return copy.deepcopy(self.loader.state_dict())

    def _counts_per_rank(self) -> bool:
        """Whether the loader has torchdata's StatefulDistributedSampler."""
        return hasattr(getattr(self.loader, "sampler", None), "next_yielded")
