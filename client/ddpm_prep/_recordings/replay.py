"""`ddpm_prep.replay`: a stream whose batches come from a recording."""

from __future__ import annotations

import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ddpm_prep._batches.batch import Batch
from ddpm_prep._core import arrays
from ddpm_prep._recordings import files
from ddpm_prep._recordings.reading import Manifest, PartReader
from ddpm_prep._recordings.steps import RecordedStep
from ddpm_prep._streams.numbered import NumberedStream
from ddpm_prep._streams.ranks import Share, find_share
from ddpm_prep._wire.channel import PathLike
from ddpm_prep.errors import Error, InvalidInput

_STEPS_AHEAD = 2


def replay(
    folder: PathLike, *, device: Any = None, rank: int | None = None, world_size: int | None = None
) -> ReplayStream:
    """Stream the batches that `record` wrote to `folder`. It needs no server.

    Args:
        device: Yield torch tensors there. The default is the kind of array that was recorded, or
            NumPy's if that library has not been imported.
        rank, world_size: Ranks split the rows of each batch. The default is torch.distributed's,
            else RANK and WORLD_SIZE.
    """
    path = files.folder_path(folder)
    manifest = Manifest.read(path)
    steps = manifest.check_finished(path)
    share = find_share(1, rank, world_size)
    _check_split(manifest, share.world_size)
    kind = _recorded_kind(manifest.library) if device is None else arrays.kind_on(device)
    ahead = _StepsAhead(partial(_read_share, PartReader(path, manifest.parts), share), steps)
    return ReplayStream(ahead, share, manifest.id, steps, kind)


class ReplayStream(NumberedStream):
    """An iterator over this rank's rows of a recording's batches, read ahead in the background.

    Its state is JSON-safe, equal on every rank, and loads on any number of ranks.
    """

    _KIND = "replay"
    _ahead: _StepsAhead

    def __init__(
        self, ahead: _StepsAhead, share: Share, recording: str, steps: int, kind: arrays.Kind
    ) -> None:
        super().__init__(ahead, share, 0, steps)
        self._recording, self._array_kind = recording, kind

    def _batch_at(self, step: int) -> Batch:
        return self._ahead.take(step).batch(self._array_kind)

    def _identity(self) -> dict[str, Any]:
        return {"recording": self._recording}

    def _load(self, state: Mapping[str, Any]) -> None:
        self._check_identity(state)


class _Slot:
    """Where the reading thread leaves one step. A plain lock is safe from Ctrl-C."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.result: RecordedStep | Exception = Error("the stream is closed")
        self.pending = threading.Lock()
        self.pending.acquire()


class _StepsAhead:
    """Its thread holds no reference to it, so dropping it ends the thread."""

    def __init__(self, read: Callable[[int], RecordedStep], steps: int) -> None:
        self._read, self._steps = read, steps
        self._slots: dict[int, _Slot] = {}
        self._wanted: queue.SimpleQueue[_Slot | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self.seconds_waiting = 0.0
        self.close = weakref.finalize(self, self._wanted.put, None)

    def take(self, index: int) -> RecordedStep:
        """After any error or interrupt, the same call tries again."""
        if not (self._thread and self._thread.is_alive()):  # A fork leaves the thread behind.
            self.clear()
            self._thread = threading.Thread(
                target=_fill, args=(self._wanted, self._read), name="ddpm-prep replay", daemon=True
            )
            self._thread.start()
        for later in range(index, min(index + 1 + _STEPS_AHEAD, self._steps)):
            if later not in self._slots:
                self._wanted.put(slot := _Slot(later))
                self._slots[later] = slot
        slot, began = self._slots.pop(index), time.perf_counter()
        while not slot.pending.acquire(timeout=1):
            if not self._thread.is_alive():  # Another thread closed the stream.
                break
        self.seconds_waiting += time.perf_counter() - began
        if isinstance(slot.result, Exception):
            self.clear()  # The coming steps may have met the same fault, which may pass.
            raise slot.result
        return slot.result

    def clear(self) -> None:
        self._slots = {}


def _fill(wanted: queue.SimpleQueue[_Slot | None], read: Callable[[int], RecordedStep]) -> None:
    while slot := wanted.get():
        try:
            slot.result = read(slot.index)
        except Exception as error:
            slot.result = error
        slot.pending.release()


def _read_share(reader: PartReader, share: Share, index: int) -> RecordedStep:
    """This rank's rows, in arrays of their own."""
    step = reader.read(index)
    if share.world_size > 1:
        start, stop = (step.samples * r // share.world_size for r in (share.rank, share.rank + 1))
        step = step.rows(slice(start, stop))
    own = {name: np.require(array, None, ["W", "A"]) for name, array in step.tensors.items()}
    return RecordedStep(step.fields, own)


def _check_split(manifest: Manifest, world_size: int) -> None:
    if world_size > 1 and manifest.run.get("world_size") not in (None, 1):
        raise InvalidInput(
            f"the recording holds only the share of rank {manifest.run.get('rank')} of "
            f"{manifest.run['world_size']}, so it cannot be split again; replay it with "
            "world_size=1, or record a stream that has world_size=1 and the whole batch size"
        )
    if (smallest := min(part.smallest_batch for part in manifest.parts)) < world_size:
        raise InvalidInput(
            f"the recording has a batch of {smallest} samples, which {world_size} ranks cannot "
            "split; record larger batches, and give a loader drop_last=True"
        )


def _recorded_kind(library: str) -> arrays.Kind:
    if library == "torch" and sys.modules.get("torch"):
        return arrays.kind_on("cpu")
    return arrays.JaxKind() if library == "jax" and sys.modules.get("jax") else arrays.NUMPY
