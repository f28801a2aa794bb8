"""How much noise each sample gets: two scales, and the time that a model is told."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ddpm_prep._core import arrays, formulas
from ddpm_prep._core.dtypes import BOOL, FLOAT64, DType
from ddpm_prep._core.formulas import HostArray
from ddpm_prep.errors import InvalidInput


class Levels:
    """One row per sample. The scales follow from `alpha_bar_t` or from a flow's `sigma`."""

    def __init__(
        self,
        timesteps: HostArray | None,
        alpha_bar_t: HostArray | None,
        sigma: HostArray | None = None,
    ) -> None:
        self.timesteps, self.alpha_bar_t, self._sigma = timesteps, alpha_bar_t, sigma

    @classmethod
    def concatenate(cls, parts: Sequence[Levels]) -> Levels:
        joined = [
            None if any(rows is None for rows in column) else np.concatenate(column)
            for column in zip(*(part._columns() for part in parts), strict=True)
        ]
        return cls(*joined)

    @property
    def signal_scale(self) -> HostArray:
        return self.scales(FLOAT64)[0]

    @property
    def noise_scale(self) -> HostArray:
        return self.scales(FLOAT64)[1]

    def scales(self, dtype: DType) -> tuple[HostArray, HostArray]:
        """Each shaped [batch, 1, 1, 1]."""
        if self.alpha_bar_t is not None:
            return formulas.scales(self.alpha_bar_t, dtype)
        assert self._sigma is not None
        sigma = self._sigma.reshape(-1, 1, 1, 1)
        return (1 - sigma).astype(dtype), sigma.astype(dtype)

    def describe(self, row: int) -> str:
        if self.timesteps is not None:
            return f"timestep {self.timesteps[row]}"
        return f"alpha_bar_t {self.signal_scale[row].item() ** 2:g}"

    def __getitem__(self, rows: slice) -> Levels:
        return Levels(*[None if column is None else column[rows] for column in self._columns()])

    def _columns(self) -> tuple[Any, ...]:
        return self.timesteps, self.alpha_bar_t, self._sigma


class PerSample:
    """A caller's number for each sample, which errors count from `first_index`."""

    def __init__(self, name: str, given: object, count: int, first_index: int = 0) -> None:
        values = arrays.to_host(name, given)
        if values.dtype == BOOL:
            raise InvalidInput(f"{name} holds booleans; it must hold numbers")
        if values.shape != (count,):
            if values.shape not in ((), (1,)):
                raise InvalidInput(
                    f"{name} has shape {list(values.shape)} for {count} samples; "
                    "it must be one value, or one per sample"
                )
            values = values.repeat(count)
        self._name, self._first_index = name, first_index
        self.quoted = values  # what an error shows
        self.values = values.astype(FLOAT64)

    def require(self, valid: Callable[[Any], Any], rule: str) -> None:
        """Refuse the first value for which `valid`, given all of them, is false."""
        with np.errstate(invalid="ignore"):
            are_valid = valid(self.values)
        if not are_valid.all():
            self.refuse(int(are_valid.argmin()), rule)

    def refuse(self, row: int, rule: str) -> None:
        value, sample = self.quoted[row].item(), self._first_index + row
        raise InvalidInput(f"{self._name} is {value} for sample {sample}; {rule}")
