"""The worker processes of torch's DataLoader. torch has no public way to ask about them.

Ctrl-C in a terminal or a notebook reaches the workers too, and ends them. A DataLoader does not
recover from that, so a stream stops what is left of them and lets the loader start new ones.
"""

import traceback
from typing import Any

from ddpm_prep._streams.under_accelerate import base_loader


def count(loader: Any) -> int:
    number = getattr(loader, "num_workers", 0)
    return number if isinstance(number, int) else 0


def are_kept(loader: Any) -> bool:
    """Whether persistent workers are left from an earlier epoch."""
    persists = getattr(loader, "persistent_workers", False)
    return bool(persists) and getattr(loader, "_iterator", None) is not None


def start(loader: Any) -> None:
    if getattr(loader, "persistent_workers", False):
        iter(base_loader(loader))


def stop(loader: Any, iterator: Any = None) -> None:
    """Stop the loader's persistent workers, and those of `iterator`."""
    iterators = [iterator]
    if are_kept(loader):
        iterators.append(loader._iterator)
        base_loader(loader)._iterator = None
    for each in iterators:
        # Its __del__ would do this too, but Python swallows a Ctrl-C that comes during __del__.
        if hasattr(each, "_shutdown_workers"):
            each._shutdown_workers()


def have_died(error: BaseException) -> bool:
    """Whether `error` comes from a dead worker, which is no fault of any item."""
    if isinstance(error, OSError | EOFError):  # A worker died while its item was being fetched.
        frames = traceback.walk_tb(error.__traceback__)
        return "_try_get_data" in [frame.f_code.co_name for frame, _ in frames]
    return isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker (pid")
