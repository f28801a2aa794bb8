"""What a denoiser is given besides x_t and the time: arrays and prompts, one row per sample."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ddpm_prep._core import arrays, rules
from ddpm_prep._core.formulas import HostArray, Tensors
from ddpm_prep.errors import InvalidInput, TooLarge

MAX_PROMPT_BYTES = 8192  # T5's 512 tokens, the most that any family reads, are a quarter of this
_PROMPT_OVERHEAD = 96  # a str's own size, and the pointers to it

Prompts = tuple[str, ...]


@dataclass(frozen=True)
class Conditioning:
    arrays: Mapping[str, HostArray] = field(default_factory=dict)
    prompts: Prompts | None = None

    @classmethod
    def concatenate(cls, parts: Sequence[Conditioning]) -> Conditioning:
        """The parts must have the same names, and either all have prompts or none."""
        joined = {n: np.concatenate([part.arrays[n] for part in parts]) for n in parts[0].arrays}
        return cls(joined, tuple(text for part in parts for text in part.prompts or ()) or None)

    def __getitem__(self, rows: slice | HostArray) -> Conditioning:
        prompts = self.prompts
        if prompts and isinstance(rows, slice):
            prompts = prompts[rows]
        elif prompts:
            prompts = tuple(prompts[row] for row in np.asarray(rows).tolist())
        return Conditioning({name: array[rows] for name, array in self.arrays.items()}, prompts)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values()) + text_bytes(self.prompts)


UNCONDITIONED = Conditioning()


def text_bytes(prompts: Prompts | None) -> int:
    """The most that they take, in memory or on the wire."""
    return sum(len(p) * (1 if p.isascii() else 4) + _PROMPT_OVERHEAD for p in prompts or ())


def read_conditions(name: str, conditions: Mapping[str, Any] | None, count: int) -> Tensors:
    """Checked host arrays, which may share the caller's memory."""
    if conditions is None:
        return {}
    if not isinstance(conditions, Mapping):
        raise InvalidInput(
            f"{name} is a {type(conditions).__name__}; it must map keyword names to arrays"
        )
    values: Tensors = {}
    for key, rows in conditions.items():
        if isinstance(rows, int | float | np.number):  # the same for every sample
            rows = np.full(count, rows, np.float32 if type(rows) is float else None)
        values[key] = arrays.to_host(f"{name}[{key!r}]", rows)
    rules.check_conditions(name, values, count)
    return values


def read_prompts(name: str, prompts: Any, count: int, first_index: int = 0) -> Prompts | None:
    """One for each sample. No error quotes a prompt, since errors reach the server's log."""
    if prompts is None:
        return None
    if isinstance(prompts, str):
        prompts = [prompts]
    if not isinstance(prompts, Iterable) or isinstance(prompts, bytes | Mapping | set | frozenset):
        raise InvalidInput(f"{name} is a {type(prompts).__name__}; it must be a str or a list")
    texts = prompts if isinstance(prompts, Sized) else list(prompts)
    if len(texts) not in (1, count):
        raise InvalidInput(
            f"{name} has {len(texts)} entries for {count} samples; "
            "it must be one string, or one per sample"
        )
    for index, text in enumerate(texts, first_index):
        if not isinstance(text, str):
            raise InvalidInput(f"{name}[{index}] is a {type(text).__name__}; it must be a str")
        try:
            size = len(text.encode())
        except UnicodeEncodeError:
            raise InvalidInput(f"{name}[{index}] has a lone surrogate, which is no text") from None
        if size > MAX_PROMPT_BYTES:
            raise TooLarge(f"{name}[{index}] has {size} bytes; the most is {MAX_PROMPT_BYTES}")
    return tuple(map(str, texts)) * (count // len(texts))
