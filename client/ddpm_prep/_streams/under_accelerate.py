"""What a stream has to do for a DataLoader that `accelerator.prepare` has wrapped.

Each function does nothing, or returns its argument, for any other loader.
"""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any


def base_loader(loader: Any) -> Any:
    """The DataLoader inside the wrapper."""
    return getattr(loader, "base_dataloader", loader)


def note_item(loader: Any, is_last: bool) -> None:
    """Tell Accelerate whether the trainer's item is the epoch's last, which ends an accumulation.

    Left alone, it would go by the last item that was read ahead.
    """
    if _is_prepared(loader):
        remainder = loader.remainder
        loader.end()
        loader.begin()
        loader.remainder, loader.end_of_dataloader = remainder, is_last


def note_end_of_epoch(loader: Any) -> None:
    if _is_prepared(loader):
        loader.end()


def only_splits_indices(loader: Any) -> bool:
    """Whether each rank loads its own batches, so that a stream may iterate the base loader.

    It then has to do the wrapper's small jobs itself, which are the three functions below. The
    wrapper's own iterator is of no use to it: after one unreadable file, it ends the epoch.
    """
    return type(loader).__name__ == "DataLoaderShard" and not loader.skip_batches


def begin_epoch(loader: Any) -> None:
    """Give every rank the same shuffle."""
    if _is_prepared(loader):
        if loader.rng_types is not None:
            utils = sys.modules["accelerate.utils"]
            utils.synchronize_rng_states(loader.rng_types, loader.synchronized_generator)
        loader.end()
        loader.begin()
        loader.set_epoch(loader.iteration)


def on_its_device(loader: Any, items: Iterator[Any]) -> Iterator[Any]:
    if not _is_prepared(loader) or loader.device is None:
        return items
    send = sys.modules["accelerate.utils"].send_to_device
    return map(partial(send, device=loader.device, non_blocking=loader._non_blocking), items)


def count_epoch(loader: Any) -> None:
    if _is_prepared(loader):
        loader.iteration += 1


def _is_prepared(loader: Any) -> bool:
    return hasattr(loader, "end_of_dataloader")
