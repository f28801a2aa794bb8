"""A piece of frozen work, as the scheduler and the cache see it: rows in, rows out."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ddpm_prep._core.formulas import HostArray, Tensors


@dataclass(frozen=True, eq=False)
class Stage:
    """`function` takes an `Inputs` as tensors on the device, and returns named tensors."""

    model: str
    name: str
    function: Callable[..., Mapping[str, Any]]


@dataclass(frozen=True)
class Inputs:
    """A stage's arguments, with one row per sample in every array."""

    arguments: tuple[HostArray, ...]
    keywords: Mapping[str, HostArray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.arguments[0])

    def __getitem__(self, rows: slice | list[int]) -> Inputs:
        keywords = {name: array[rows] for name, array in self.keywords.items()}
        return Inputs(tuple(array[rows] for array in self.arguments), keywords)

    def copy(self) -> Inputs:
        keywords = {name: array.copy() for name, array in self.keywords.items()}
        return Inputs(tuple(array.copy() for array in self.arguments), keywords)

    def digest(self) -> bytes:
        """Equal only for equal inputs."""
        digest = hashlib.sha256()
        for name, array in *enumerate(self.arguments), *sorted(self.keywords.items()):
            digest.update(repr((name, array.dtype, array.shape)).encode())
            if array.dtype == object:  # prompts
                digest.update(repr(array.tolist()).encode())
            else:
                digest.update(array.ravel().view(np.uint8).data)
        return digest.digest()

    @staticmethod
    def stack(parts: Sequence[Inputs]) -> Inputs:
        """New arrays, so that a model may write into them."""
        columns = zip(*(part.arguments for part in parts), strict=True)
        return Inputs(tuple(map(np.concatenate, columns)), stack([p.keywords for p in parts]))


def stack(parts: Sequence[Mapping[str, HostArray]]) -> Tensors:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
