"""Which batches a model takes, so that others are refused by name before it runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ddpm_prep._core import rules
from ddpm_prep._core.dtypes import INT64, UINT8
from ddpm_prep._core.formulas import HostArray
from ddpm_prep.errors import InvalidInput


@dataclass(frozen=True)
class Condition:
    required: bool = True
    row_shape: tuple[int | None, ...] | None = None  # None for an axis, or for all, means any
    classes: int | None = None  # of integer labels
    example: tuple[int, ...] | None = None  # a row shape that works, where several do


@dataclass(frozen=True)
class Fit:
    channels: int | None
    size: tuple[int, ...] | None
    size_multiple: int = 1
    conditions: Mapping[str, Condition] = field(default_factory=dict)
    takes_other_conditions: bool = False
    max_side: int | None = None
    square: bool = False
    small_side: int | None = None  # one that is known to work, for a quick trial
    takes_latents: bool = False

    def check(
        self,
        model: str,
        shape: tuple[int, ...],
        conditions: Mapping[str, HostArray],
        *,
        needs_all: bool = True,
    ) -> None:
        """Without `needs_all` a required condition may be absent, as when no denoiser runs."""
        _, channels, height, width = shape
        if self.channels not in (None, channels):
            raise InvalidInput(
                f"the batch has {channels} channels but model {model!r} takes {self.channels}"
            )
        if self.size and self.size != (height, width):
            remedy = "send latents of that size" if self.takes_latents else "resize the images"
            raise InvalidInput(
                f"the batch has size {height}x{width} but model {model!r} takes "
                f"{self.size[0]}x{self.size[1]}; {remedy}, or host it with size=any"
            )
        if height % self.size_multiple or width % self.size_multiple:
            raise InvalidInput(
                f"the batch has size {height}x{width} but model {model!r} takes only multiples "
                f"of {self.size_multiple}"
            )
        if self.max_side and max(height, width) > self.max_side:
            raise InvalidInput(
                f"the batch has size {height}x{width} but model {model!r} has positions for "
                f"sides of at most {self.max_side}"
            )
        if self.square and height != width:
            raise InvalidInput(
                f"the batch has size {height}x{width} but model {model!r} takes only squares"
            )
        for name, condition in self.conditions.items():
            if name in conditions:
                _check_condition(model, name, condition, conditions[name])
            elif condition.required and needs_all:
                raise InvalidInput(f"conditions lacks {name!r}, which model {model!r} needs")
        for name in conditions:
            if name not in self.conditions and not self.takes_other_conditions:
                raise InvalidInput(
                    f"conditions has {rules.brief(name)} but model {model!r} takes "
                    f"{', '.join(self.conditions) or 'none'}"
                )


def _check_condition(model: str, name: str, condition: Condition, rows: HostArray) -> None:
    expected, found = condition.row_shape, rows.shape[1:]
    if expected is not None and (
        len(expected) != len(found)
        or any(size not in (None, got) for size, got in zip(expected, found, strict=True))
    ):
        wanted = ", ".join(["batch", *(str(size or "any") for size in expected)])
        raise InvalidInput(
            f"conditions[{name!r}] has shape {list(rows.shape)} but model {model!r} "
            f"takes [{wanted}]"
        )
    # On CUDA a label out of range would not fail one call but ruin the whole process.
    if condition.classes:
        bad = (rows < 0) | (rows >= condition.classes) | (rows.dtype not in (INT64, UINT8))
        if bad.any():
            raise InvalidInput(
                f"conditions[{name!r}] has {rows[bad][0]} ({rows.dtype}) but model {model!r} "
                f"takes integers from 0 to {condition.classes - 1}"
            )
