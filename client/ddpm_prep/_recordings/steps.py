"""A batch as plain host data, in both directions."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ddpm_prep._batches.batch import Batch, Held, take_apart
from ddpm_prep._batches.noising import Noising
from ddpm_prep._core import arrays, dtypes, formulas, rules
from ddpm_prep._core.denoising import Denoising
from ddpm_prep._core.dtypes import FLOAT32, FLOAT64, INT64, UINT8, DType
from ddpm_prep._core.formulas import Array, HostArray, Tensors
from ddpm_prep._core.layout import Layout
from ddpm_prep._core.schedules.levels import Levels
from ddpm_prep._core.schedules.schedule import FlowSchedule, Schedule
from ddpm_prep._recordings import files
from ddpm_prep.errors import InvalidInput

CONDITION, ITEM = "conditions.", "item."  # what their tensors' names begin with
PICTURES = ("images", "pixels")  # These may be stored as uint8.
_LIKE_X_T = (
    *("images", "noise", "target", "x_t"),
    *("source_prediction", "source_x0_hat", "adapted_prediction", "adapted_x0_hat"),
)
_LIKE_PIXELS = ("pixels", "source_pixels")
_PER_SAMPLE = {"timesteps": (INT64, FLOAT64), "alpha_bar_t": (FLOAT64,), "image_indices": (INT64,)}
_NOT_IN_A_BATCH = ("timesteps", "alpha_bar_t", "betas")
_DTYPE_NAMES = {dtype.name: dtype for dtype in files.DTYPES.values()}


class RecordedStep(NamedTuple):
    """docs/recordings.md describes the fields, which are JSON, and the tensors."""

    fields: dict[str, Any]
    tensors: Tensors

    @classmethod
    def of(cls, batch: Batch) -> RecordedStep:
        """A copy, which nothing that is done to the batch can change. Its item is left out."""
        noising, made = take_apart(batch)
        layout, levels, schedule = noising.layout, noising.levels, batch.schedule
        # A loader's crops are four times the size of all the rest, and most losses never read them.
        if "image_indices" not in made and layout.outputs.isdisjoint(_LIKE_PIXELS):
            made.pop("pixels", None)
        tensors = {name: _on_host(name, tensor, layout) for name, tensor in made.items()}
        for name, rows in batch.conditions.items():
            tensors[CONDITION + name] = _copy(CONDITION + name, rows)
        for name, column in ("timesteps", levels.timesteps), ("alpha_bar_t", levels.alpha_bar_t):
            if column is not None:
                tensors[name] = column.copy()

        described: dict[str, Any] | None = None
        if isinstance(schedule, FlowSchedule):
            described = {"steps": schedule.steps, "shift": schedule.shift}
        elif schedule is not None:
            described = {"prediction_type": schedule.prediction_type}
            tensors["betas"] = schedule.betas[np.newaxis]
        fields = {
            "step": None if batch.step is None else int(batch.step),
            "shape": list(layout.shape),
            "pixel_shape": list(layout.pixel_shape) if layout.pixel_shape else None,
            "encodes": layout.encodes,
            "working_dtype": layout.working.name,
            "dtype": None if layout.asked is None else layout.asked.name,
            "outputs": sorted(layout.outputs),
            "prediction_type": batch.prediction_type,
            "schedule": described,
            "item": None,
        }
        return cls(fields, tensors)

    def with_item(self, kept: object) -> RecordedStep:
        """The step with what `keep` returned."""
        if not (isinstance(kept, Mapping) and all(isinstance(name, str) for name in kept)):
            raise InvalidInput(
                f"keep returned {rules.brief(kept)}; it must return a dict whose keys are strings"
            )
        item: dict[str, Any] = {}
        tensors = dict(self.tensors)
        for name, value in kept.items():
            is_numpy = isinstance(value, np.ndarray)
            if is_numpy or arrays.kind_of(value) is not arrays.NUMPY:
                tensors[ITEM + name] = _copy(f"keep's {name!r}", value)
                item[name] = {"kind": "array" if is_numpy else "tensor"}
            else:
                item[name] = {"kind": "value", "value": _as_json(name, value)}
        return RecordedStep(self.fields | {"item": item}, tensors)

    @property
    def samples(self) -> int:
        return int(self.fields["shape"][0])

    def noising(self, kind: arrays.Kind = arrays.NUMPY) -> Noising:
        fields, tensors = self
        schedule: Schedule | None = None
        if "betas" in tensors:
            schedule = _schedule(tensors["betas"].tobytes(), fields["schedule"]["prediction_type"])
        elif fields["schedule"] is not None:
            schedule = _flow(fields["schedule"]["steps"], fields["schedule"]["shift"])
        timesteps, alpha_bar_t = tensors.get("timesteps"), tensors.get("alpha_bar_t")
        sigma = tensors["timesteps"] / FlowSchedule.SPAN if alpha_bar_t is None else None
        layout = Layout(
            _shape(fields["shape"], 4),
            dtypes.FLOATS[fields["working_dtype"]],
            None if fields["dtype"] is None else dtypes.FLOATS[fields["dtype"]],
            None if fields["pixel_shape"] is None else _shape(fields["pixel_shape"], 3),
            bool(fields["encodes"]),
            frozenset(fields["outputs"]),
        )
        denoising = Denoising(schedule, rules.prediction_type(fields["prediction_type"]))
        return Noising(denoising, Levels(timesteps, alpha_bar_t, sigma), layout, kind)

    def check(self) -> Noising:
        """Refuse a tensor or a field that does not fit the others."""
        noising, count = self.noising(), self.samples
        layout, floats = noising.layout, tuple(dtypes.FLOATS.values())
        for name, array in self.tensors.items():
            types: tuple[DType, ...] = (*floats, UINT8) if name in PICTURES else floats
            if name in _LIKE_X_T:
                shape = layout.shape
            elif name in _LIKE_PIXELS and layout.pixel_shape:
                shape = count, *layout.pixel_shape
            elif name in _PER_SAMPLE:
                shape, types = (count,), _PER_SAMPLE[name]
            elif name == "betas":
                shape, types = (1, array.size), (FLOAT64,)
            elif name.startswith(CONDITION):
                shape, types = (count, *array.shape[1:]), (array.dtype,)
            elif name.startswith(ITEM):
                continue
            else:
                raise InvalidInput(f"a batch has no tensor {rules.brief(name)}")
            if array.shape != shape or array.dtype not in types:
                raise InvalidInput(
                    f"{name} is {array.dtype} of shape {list(array.shape)}, which does not fit a "
                    f"batch of shape {list(layout.shape)}"
                )
        if self.fields["step"] is not None:
            rules.integer("step", self.fields["step"])
        for name, entry in (self.fields["item"] or {}).items():
            if ("value" in entry) == (ITEM + name in self.tensors) or "kind" not in entry:
                raise InvalidInput(f"the item's {rules.brief(name)} must be a value or a tensor")
        return noising

    def rows(self, rows: slice) -> RecordedStep:
        """Some of its samples. What the item has for the whole batch stays whole."""
        count = self.samples

        def cut(value: Any) -> Any:
            has_rows = isinstance(value, list) or np.ndim(value) > 0
            return value[rows] if has_rows and len(value) == count else value

        item = self.fields["item"] and {
            name: {key: cut(value) for key, value in entry.items()}
            for name, entry in self.fields["item"].items()
        }
        shape = [len(range(count)[rows]), *self.fields["shape"][1:]]
        tensors = {n: array if n == "betas" else cut(array) for n, array in self.tensors.items()}
        return RecordedStep(self.fields | {"shape": shape, "item": item}, tensors)

    def difference(self, other: RecordedStep) -> str | None:
        """The name of the first thing in which two steps differ."""
        for name, value in self.fields.items():
            if other.fields.get(name) != value:
                return name
        # Inputs come before what a model makes of them, so the name points at the cause.
        inputs = [*PICTURES, "timesteps", *(n for n in self.tensors if n.startswith(CONDITION))]
        for name in *inputs, *self.tensors, *other.tensors:
            if not same_bits(self.tensors.get(name), other.tensors.get(name)):
                return name
        return None

    def batch(self, kind: arrays.Kind) -> Batch:
        """For the trainer's thread. The batch takes over the arrays that are writable."""
        noising = self.noising(kind)
        layout = noising.layout

        def export(array: HostArray) -> Array:
            return kind.from_host(np.require(array, requirements="W"))

        def export_pixels(array: HostArray) -> Array:
            return kind.from_host(_from_uint8(array, layout))

        tensors: dict[str, Array] = {}
        conditions: dict[str, Array] = {}
        with kind.lasting():
            for name, array in self.tensors.items():
                if name.startswith(CONDITION):
                    conditions[name.removeprefix(CONDITION)] = export(array)
                elif not (name.startswith(ITEM) or name in _NOT_IN_A_BATCH):
                    held = Held(array.view, export_pixels if array.dtype == UINT8 else export)
                    tensors[name] = held() if name in layout.outputs else held
            batch = Batch(noising, tensors, conditions, self.fields["step"])
            if (item := self.fields["item"]) is not None:
                batch.item = {name: self._kept(name, item[name], export) for name in item}
        return batch

    def _kept(self, name: str, entry: dict[str, Any], export: Any) -> Any:
        if "value" in entry:
            return json.loads(json.dumps(entry["value"]))  # a copy
        array = self.tensors[ITEM + name]
        return export(array) if entry["kind"] == "tensor" else array.copy()


def same_bits(one: HostArray | None, other: HostArray | None) -> bool:
    if one is None or other is None:
        return one is other
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return np.array_equal(one.view(f"u{one.itemsize}"), other.view(f"u{one.itemsize}"))


def _on_host(name: str, tensor: Any, layout: Layout) -> HostArray:
    if name in PICTURES and isinstance(tensor, Held) and (held := tensor.load()).dtype == UINT8:
        return held.copy()
    array = _copy(name, tensor() if callable(tensor) else tensor)
    if name not in PICTURES:
        return array
    for values in array.ravel()[:64], array:  # The first few tell most floats from pixels.
        with np.errstate(invalid="ignore", over="ignore"):
            pixels = np.rint((dtypes.cast(values, FLOAT32) + 1) * formulas.PIXEL_SCALE)
            pixels = pixels.astype(UINT8)
        if not same_bits(_from_uint8(pixels, layout), values):
            return array
    return np.asarray(pixels)


def _from_uint8(pixels: HostArray, layout: Layout) -> HostArray:
    return dtypes.cast(dtypes.widen_images(pixels, layout.working), layout.result)


def _copy(name: str, tensor: Array) -> HostArray:
    """In the tensor's own dtype, where `to_host` would widen integers."""
    own = str(tensor.dtype).removeprefix("torch.") if _is_torch(tensor) else tensor.dtype.name
    if own not in _DTYPE_NAMES:
        raise InvalidInput(f"{name} holds {own}; a recording takes {', '.join(_DTYPE_NAMES)}")
    host = arrays.to_host(name, tensor) if _is_torch(tensor) else tensor
    return np.array(host, _DTYPE_NAMES[own], order="C")


def _is_torch(tensor: Array) -> bool:
    return isinstance(arrays.kind_of(tensor), arrays.TorchKind)


def _as_json(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_json(name, each) for each in value]
    value = value.item() if isinstance(value, np.generic) else value
    is_finite = isinstance(value, float) and np.isfinite(value)
    if not (is_finite or value is None or isinstance(value, int | str)):
        raise InvalidInput(
            f"keep's {name!r} has {rules.brief(value)}; each value must be a tensor, an array, a "
            "finite number, a string, None, or a list of the last three"
        )
    return value


def _shape(sizes: Any, length: int) -> tuple[int, ...]:
    if len(sizes) != length:
        raise InvalidInput(f"the shape {rules.brief(sizes)} must have {length} sizes")
    return tuple(rules.integer("a size", size, 1) for size in sizes)


@lru_cache(8)
def _schedule(betas: bytes, prediction_type: Any) -> Schedule:
    return Schedule(np.frombuffer(betas, FLOAT64), prediction_type)


_flow = lru_cache(8)(FlowSchedule)
