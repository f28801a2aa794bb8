"""What a stream has to know about Lightning's Trainer, in order to save and resume under it.

Lightning saves the state of a loader in its checkpoints, but:

- it does not load that state if the checkpoint is from the end of an epoch, or if the loop has
  already begun, as it has once `configure_optimizers` reads `estimated_stepping_batches`;
- it keeps a batch in reserve if the loader has no length, and saves as if it had trained on it;
- it ends an epoch after `len()` batches, and does not ask for another.

It has no public way to ask about these, so this module finds its objects on the call stack and
reads their private attributes. If those change, the result is an error, never a silent restart.
"""

from __future__ import annotations

import inspect
import traceback
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ddpm_prep._streams.epochs.random_states import has_state
from ddpm_prep.errors import Error

_PACKAGES = "lightning.pytorch", "pytorch_lightning"
_DECIDE_THE_NOISE = "seed", "image_set", "recording"  # keys of a stream's identity


@dataclass
class _TrainedOn:
    """The stream that a Trainer last trained on, in one slot of its `train_dataloader`."""

    identity: Mapping[str, Any]
    used_state: object  # the checkpoint's state for that slot, which is now out of date
    progress: dict[str, Any] = field(default_factory=dict)


# By Trainer, then by slot. It outlives a stream, because `train_dataloader` may return a new one.
_HISTORY: weakref.WeakKeyDictionary[Any, dict[int, _TrainedOn]] = weakref.WeakKeyDictionary()


class Lightning:
    """One loop of a Trainer over one stream. The fetcher is the object that calls `next`."""

    def __init__(self, trainer: Any, fetcher: Any, slot: int) -> None:
        self._trainer, self._fetcher = trainer, fetcher
        self._slot = slot  # the stream's index among the loaders that have a state
        self._is_for_training = fetcher is _read(trainer, "fit_loop._data_fetcher")
        self._history = _HISTORY.setdefault(trainer, {}) if self._is_for_training else {}
        self.has_trained = False

    @classmethod
    def find(cls, stream: object) -> Lightning | None:
        """None unless a Trainer is calling, and `stream` is one of its loaders."""
        fetcher = _find_caller("loops.fetchers")
        trainer = _find_caller("trainer.trainer")
        if trainer is None:
            return None
        if fetcher is None:  # Either a hook of the user's is calling, or the fetchers have moved.
            current = _read(trainer, "fit_loop._data_fetcher")
            if current is not None and not type(current).__module__.endswith(".loops.fetchers"):
                raise _unknown_version("loops.fetchers")
            return None
        loaders = [each for each in _read(fetcher, "combined_loader.flattened") if has_state(each)]
        slots = [slot for slot, loader in enumerate(loaders) if loader is stream]
        return cls(trainer, fetcher, slots[0]) if slots else None

    @property
    def keeps_a_reserve(self) -> bool:
        has_length = _read(self._fetcher, "length") is not None
        return not has_length and bool(getattr(self._fetcher, "prefetch_batches", 0))

    @property
    def is_asking_for_its_last_batch(self) -> bool:
        length = _read(self._fetcher, "length")
        return length is not None and _read(self._fetcher, "fetched") + 1 >= length

    @property
    def is_about_to_train_first_batch(self) -> bool:
        """Whether this `next` starts the loop's training, rather than only filling the reserve."""
        if self.has_trained or not self._is_for_training:
            return False
        return not self.keeps_a_reserve or _read(self._fetcher, "fetched") > 0

    def state_to_load(self) -> Mapping[str, Any] | None:
        """The stream's state in the checkpoint, if Lightning has not loaded it and it is unused."""
        state, earlier = self._state_in_checkpoint(), self._history.get(self._slot)
        return None if earlier and earlier.used_state is state else state

    def progress_of_replaced_stream(self, identity: Mapping[str, Any]) -> dict[str, Any] | None:
        """How far the last stream in this slot got, if it drew the same noise as `identity` does.

        `reload_dataloaders_every_n_epochs` makes `train_dataloader` run again in the same fit.
        """
        earlier = self._history.get(self._slot)
        if not earlier or all(identity.get(name) is None for name in _DECIDE_THE_NOISE):
            return None
        is_same = all(earlier.identity.get(n) == identity.get(n) for n in _DECIDE_THE_NOISE)
        return earlier.progress if is_same else None

    def note_training(self, identity: Mapping[str, Any]) -> None:
        self._history[self._slot] = _TrainedOn(identity, self._state_in_checkpoint())
        self.has_trained = True

    def note_progress(self, progress: dict[str, Any]) -> None:
        if self.has_trained:
            self._history[self._slot].progress = progress

    def check_has_no_reserve(self) -> None:
        if self.keeps_a_reserve:
            raise Error(
                "cannot resume: Lightning took a batch from this stream before it read the "
                "checkpoint. Give the stream a length, or set limit_train_batches, or do not read "
                "trainer.estimated_stepping_batches"
            )

    def check_is_not_resuming(self) -> None:
        """For a stream that is still at its start, and has loaded no state."""
        is_resuming = self._trainer.ckpt_path is not None and self._trainer.global_step > 0
        if is_resuming and self._slot not in self._history:
            raise Error(
                "cannot resume: Lightning is resuming, but no state for this stream was found in "
                "its checkpoint, and starting again at step 0 would repeat noise. If the earlier "
                "run did not use this stream, call stream.load_state_dict(stream.state_dict())"
            )

    def _state_in_checkpoint(self) -> Mapping[str, Any] | None:
        if not self._is_for_training:
            return None
        states = _read(self._trainer, "fit_loop._combined_loader_states_to_load")
        if not states:  # The checkpoint may have been read, but not yet given to the loop.
            checkpoint = _read(self._trainer, "_checkpoint_connector._loaded_checkpoint")
            loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
            states = loop.get("combined_loader", [])
        return states[self._slot] if self._slot < len(states) else None


def _find_caller(module: str) -> Any:
    """The nearest object on the call stack whose method is in that module of Lightning."""
    names = [f"{package}.{module}" for package in _PACKAGES]
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") in names and "self" in frame.f_locals:
            return frame.f_locals["self"]
    return None


def _read(owner: Any, path: str) -> Any:
    try:
        for name in path.split("."):
            owner = getattr(owner, name)
    except AttributeError as error:
        raise _unknown_version(path) from error
    return owner


def _unknown_version(missing: str) -> Error:
    return Error(
        f"this version of Lightning has no {missing}, which a stream needs in order to save and "
        "resume; upgrade ddpm-prep, or use Lightning 2.6"
    )
