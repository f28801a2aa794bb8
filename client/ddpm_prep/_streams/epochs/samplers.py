"""The order in which a DataLoader's sampler visits its dataset, and how ranks split that order.

Frameworks save only rank 0's state. So wherever it is known how the ranks split one shuffle, the
order of an epoch is that whole shuffle, and each rank takes its own part of it.
"""

from __future__ import annotations

import base64
import copy
import json
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any

_MOST_INDICES = 2**21  # A longer epoch is not listed, because its state would be too large.
_BATCHES_CHECKED = 256  # The checksum of an epoch's order covers this many of its first batches.


@dataclass(frozen=True)
class EpochOrder:
    """The batches of indices of one epoch. `rest` is None unless there are too many to list."""

    batches: list[Any]
    rest: Iterator[Any] | None
    checksum: int
    dataset_length: int | None
    split: list[Any]  # the `description` of the Split that it was drawn for
    batches_per_step: int  # how many of `batches` the ranks together consume at each step
    is_of_all_ranks: bool

    def __iter__(self) -> Iterator[Any]:
        return chain(self.batches, self.rest or ())

    @property
    def is_fully_listed(self) -> bool:
        return self.rest is None

    def write(self) -> dict[str, Any]:
        plain = {name: getattr(self, name) for name in _PLAIN_FIELDS}
        return plain | {"batches": self._packed_batches}

    @classmethod
    def read(cls, saved: Mapping[str, Any]) -> EpochOrder:
        plain = {name: saved[name] for name in _PLAIN_FIELDS}
        if saved["batches"] is None:
            return cls([], iter(()), **plain)
        try:
            text = zlib.decompress(base64.b64decode(saved["batches"]))
        except zlib.error as error:
            raise ValueError("the batches are not compressed JSON") from error
        return cls(json.loads(text, object_hook=lambda each: tuple(each["tuple"])), None, **plain)

    @cached_property
    def _packed_batches(self) -> str | None:
        """None if the batches are too many, or hold objects that JSON cannot."""
        try:
            text = json.dumps(_as_json(self.batches), separators=(",", ":"))
        except TypeError:
            return None
        return (
            base64.b64encode(zlib.compress(text.encode(), 1)).decode()
            if self.is_fully_listed
            else None
        )


_PLAIN_FIELDS = "checksum", "dataset_length", "split", "batches_per_step", "is_of_all_ranks"


class Split:
    """The base class is for a sampler of which nothing is known: its batches are this rank's."""

    def __init__(self, loader: Any, world_size: int) -> None:
        self._loader = loader
        self._sampler = sampler_of(loader)
        self.ranks = 1  # how many ranks `deal` splits an order among
        self.batches_per_step = 1
        self.is_of_all_ranks = world_size == 1
        self._world_size = world_size

    @staticmethod
    def of(loader: Any, world_size: int) -> Split:
        sampler = sampler_of(loader)
        if type(sampler).__name__ == "BatchSamplerShard":
            return _AccelerateSplit(loader, world_size)
        distributed = sys.modules["torch.utils.data"].DistributedSampler
        if _is_plain(sampler) and _iterates_like(sampler.sampler, distributed):
            return DistributedSplit(loader, world_size)
        return Split(loader, world_size)

    @property
    def description(self) -> list[Any]:
        """Two splits with the same description deal an order in the same way."""
        return [self._world_size, self.ranks, self.batches_per_step, self._batch_size]

    def start_sampler(self) -> Iterator[Any]:
        started: Iterator[Any] = iter(self._sampler)
        return started

    def deal(self, batches: Iterable[Any]) -> Iterator[Any]:
        """This rank's part of an order."""
        return iter(batches)

    def list_order(self, started: Iterator[Any]) -> EpochOrder:
        """Read the result of `start_sampler` to its end, unless it is very long or endless."""
        samples = length_of(self._loader.dataset)
        batches_at_most = _MOST_INDICES // (self._batch_size or 1)
        expected = length_of(self._sampler)
        if expected is None:  # An epoch with more batches than samples is taken to be endless.
            batches_at_most = min(batches_at_most, max(samples or 0, _BATCHES_CHECKED))
        elif expected > batches_at_most:
            batches_at_most = _BATCHES_CHECKED
        # A sampler may refill one list, hence the copies.
        batches = [copy.copy(batch) for batch in islice(started, batches_at_most + 1)]
        return self.order_of(batches, started if len(batches) > batches_at_most else None)

    def order_of(self, batches: list[Any], rest: Iterator[Any] | None = None) -> EpochOrder:
        return EpochOrder(
            batches,
            rest,
            zlib.crc32(ascii(batches[:_BATCHES_CHECKED]).encode()),
            length_of(self._loader.dataset),
            self.description,
            self.batches_per_step,
            self.is_of_all_ranks,
        )

    def regroup(self, batches: list[Any], whole: EpochOrder) -> EpochOrder:
        """An order of `batches`, which are the end of `whole`, in this loader's batch size."""
        size = self._batch_size
        if size and _is_plain(self._sampler):
            batches = list(_chunks(chain.from_iterable(batches), size, self._sampler.drop_last))
        elif size:  # The batches may be buckets, so they can be cut but not joined.
            batches = [part for batch in batches for part in _chunks(batch, size)]
        return self.order_of(batches)

    @property
    def _batch_size(self) -> int | None:
        """The size of an order's batches, if the sampler states it."""
        size = getattr(self._sampler, "batch_size", None)
        return None if size is None else int(size)


class _AccelerateSplit(Split):
    """Accelerate wraps the user's sampler, and gives each rank every n-th batch or part of each."""

    def __init__(self, loader: Any, world_size: int) -> None:
        super().__init__(loader, world_size)
        self._shard, self._sampler = self._sampler, self._sampler.batch_sampler
        self.ranks = self._shard.num_processes
        self.batches_per_step = 1 if self._shard.split_batches else self.ranks
        self.is_of_all_ranks = True

    def deal(self, batches: Iterable[Any]) -> Iterator[Any]:
        shard = copy.copy(self._shard)
        # It pads the last batch in place, so it gets copies.
        shard.batch_sampler = _GivenBatches(map(list, batches), self._batch_size)
        dealt: Iterator[Any] = iter(shard)
        return dealt


class DistributedSplit(Split):
    """torch's DistributedSampler gives each rank every n-th index. A batch here is a global one."""

    def __init__(self, loader: Any, world_size: int) -> None:
        super().__init__(loader, world_size)
        self._indices = self._sampler.sampler
        self.ranks = self._indices.num_replicas
        self.is_of_all_ranks = True

    def start_sampler(self) -> Iterator[Any]:
        alone = copy.copy(self._indices)
        alone.num_replicas, alone.rank, alone.num_samples = 1, 0, alone.total_size
        return _chunks(alone, self._batch_size, self._sampler.drop_last)

    def deal(self, batches: Iterable[Any]) -> Iterator[Any]:
        return (batch[self._indices.rank :: self.ranks] for batch in batches)

    def regroup(self, batches: list[Any], whole: EpochOrder) -> EpochOrder:
        """Like the sampler, make the ranks' parts equal: drop the end, or pad from the start."""
        batches = super().regroup(batches, whole).batches
        extra = len(batches[-1]) % self.ranks if batches else 0
        if extra and self._indices.drop_last:
            del batches[-1][-extra:]
        elif extra:
            padding = chain.from_iterable(whole.batches * self.ranks)
            batches[-1] += islice(padding, self.ranks - extra)
        return self.order_of([batch for batch in batches if batch])

    @property
    def _batch_size(self) -> int:
        return int(self._sampler.batch_size * self.ranks)


@dataclass
class _GivenBatches:
    """A batch sampler whose batches are given."""

    batches: Iterable[Any]
    batch_size: int | None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


def sampler_of(loader: Any) -> Any:
    """The sampler that yields once for each item of a DataLoader."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def length_of(collection: Any) -> int | None:
    try:
        return len(collection)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def _is_plain(sampler: Any) -> bool:
    """Whether it is torch's or torchdata's BatchSampler, which only cuts indices into batches."""
    return type(sampler).__name__ == "BatchSampler" and type(sampler).__module__.startswith("torch")


def _iterates_like(sampler: Any, base: Any) -> bool:
    return getattr(type(sampler), "__iter__", None) is base.__iter__


def _chunks(indices: Iterable[Any], size: int, drop_last: bool = False) -> Iterator[list[Any]]:
    rest = iter(indices)
    while (chunk := list(islice(rest, size))) and (len(chunk) == size or not drop_last):
        yield chunk


def _as_json(index: Any) -> Any:
    if type(index) in (int, str, float, bool, type(None)):
        return index
    if type(index) is list:
        return [_as_json(each) for each in index]
    if type(index) is tuple:
        return {"tuple": [_as_json(each) for each in index]}
    if hasattr(index, "tolist"):  # NumPy's and torch's numbers and arrays
        return index.tolist()
    raise TypeError(f"an index is a {type(index).__name__}")
