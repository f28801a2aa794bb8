"""Picks the most exact way to resume that a loader allows."""

import sys
from typing import Any

from ddpm_prep._streams import under_accelerate
from ddpm_prep._streams.epochs import random_states
from ddpm_prep._streams.epochs.base import Epochs
from ddpm_prep._streams.epochs.by_checksums import EpochsByChecksums
from ddpm_prep._streams.epochs.by_indices import EpochsByIndices
from ddpm_prep._streams.epochs.by_own_state import EpochsByOwnState
from ddpm_prep._streams.ranks import Share

_LOADER_MODULES = "torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader"


def epochs_for(loader: Any, share: Share) -> Epochs:
    if _is_map_style(loader) and not _saves_its_order(loader):
        return EpochsByIndices(loader, share)
    return (EpochsByOwnState if is_stateful(loader) else EpochsByChecksums)(loader, share)


def is_stateful(loader: Any) -> bool:
    # Accelerate's wrapper has a state_dict, whether or not the loader inside it has one.
    return random_states.has_state(under_accelerate.base_loader(loader))


def _is_map_style(loader: Any) -> bool:
    """Whether it loads its items by index, and in torch's own way."""
    data = sys.modules.get("torch.utils.data")
    if under_accelerate.only_splits_indices(loader):
        loader = under_accelerate.base_loader(loader)
    if data is None or not issubclass(type(loader), data.DataLoader):
        return False
    methods = type(loader).__iter__, type(loader)._get_iterator
    is_overridden = any(method.__module__ not in _LOADER_MODULES for method in methods)
    return not is_overridden and not isinstance(loader.dataset, data.IterableDataset)


def _saves_its_order(loader: Any) -> bool:
    """torchdata's loader has a state in any case, but for most samplers that is only a count."""
    if not is_stateful(loader):
        return False
    base = under_accelerate.base_loader(loader)
    if type(base).state_dict.__module__ not in _LOADER_MODULES:
        return True
    if any(random_states.has_state(part) for _, part in list(random_states.parts_of(base))[1:]):
        return True
    batches, indices = type(base.batch_sampler), type(base.sampler)
    is_known = indices.__module__.startswith("torchdata") or indices.__name__ == "SequentialSampler"
    return batches.__module__.startswith("torchdata") and base.batch_size is not None and is_known
