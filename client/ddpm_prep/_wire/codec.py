"""Translates tensors, schedules and enums between their Python and protobuf forms."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from google.protobuf.message import Message

from ddpm_prep._core import dtypes, rules
from ddpm_prep._core.dtypes import DType
from ddpm_prep._core.formulas import HostArray, PredictionType
from ddpm_prep._core.layout import CACHED_LAYOUTS
from ddpm_prep._core.schedules.schedule import FlowSchedule, Schedule
from ddpm_prep._wire import framing
from ddpm_prep.errors import InvalidInput
from ddpm_prep.v1 import prep_pb2, schedule_pb2, tensor_pb2

DTYPES = {
    tensor_pb2.D_TYPE_FLOAT32: dtypes.FLOAT32,
    tensor_pb2.D_TYPE_FLOAT64: dtypes.FLOAT64,
    tensor_pb2.D_TYPE_FLOAT16: dtypes.FLOAT16,
    tensor_pb2.D_TYPE_BFLOAT16: dtypes.BFLOAT16,
    tensor_pb2.D_TYPE_UINT8: dtypes.UINT8,
    tensor_pb2.D_TYPE_INT64: dtypes.INT64,
    tensor_pb2.D_TYPE_BOOL: dtypes.BOOL,
}
PREDICTION_TYPES: dict[schedule_pb2.PredictionType.ValueType, PredictionType] = {
    schedule_pb2.PREDICTION_TYPE_EPSILON: "epsilon",
    schedule_pb2.PREDICTION_TYPE_V_PREDICTION: "v_prediction",
    schedule_pb2.PREDICTION_TYPE_SAMPLE: "sample",
    schedule_pb2.PREDICTION_TYPE_FLOW_PREDICTION: "flow_prediction",
}
OUTPUTS = {
    code: name.removeprefix("OUTPUT_").lower() for name, code in prep_pb2.Output.items() if code
}
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
PREDICTION_TYPE_CODES = {name: code for code, name in PREDICTION_TYPES.items()}
OUTPUT_CODES = {name: code for code, name in OUTPUTS.items()}

_MAX_RANK = 8
_RAMP = ("num_timesteps", "beta_start", "beta_end")
_BETA_PRESETS: dict[int | None, tuple[Callable[..., Schedule], tuple[str, ...]]] = {
    None: (Schedule.from_betas, ("betas",)),
    schedule_pb2.PRESET_LINEAR: (Schedule.linear, _RAMP),
    schedule_pb2.PRESET_SCALED_LINEAR: (Schedule.scaled_linear, _RAMP),
    schedule_pb2.PRESET_COSINE: (Schedule.cosine, ("num_timesteps",)),
}


def serialize(message: Message, tensors: Mapping[str, HostArray], field: str = "") -> bytes:
    """`message`, which is used up, with these tensors in it, or in its `field`."""
    holder, payloads = getattr(message, field) if field else message, {}
    for name, array in tensors.items():
        tensor = getattr(holder, name)
        if array.nbytes < framing.SMALL_BYTES:
            write_tensor(tensor, array)
        else:
            describe(tensor, array.shape, array.dtype)
            payloads[f"{field}.{name}" if field else name] = array.ravel().view(np.uint8).data
    return b"".join(framing.splice(message, payloads)) if payloads else message.SerializeToString()


def describe(tensor: tensor_pb2.Tensor, shape: tuple[int, ...], dtype: DType) -> None:
    tensor.MergeFromString(_description(shape, dtype))


def write_tensor(tensor: tensor_pb2.Tensor, array: HostArray, as_values: bool = False) -> None:
    describe(tensor, array.shape, array.dtype)
    if as_values:
        write_numbers(tensor, "values", array.astype(np.float64))
    else:
        tensor.data = array.tobytes()


def write_numbers(message: Any, name: str, values: HostArray) -> None:
    """Fill a repeated field. Doubles go in as bytes, and not as a Python float each."""
    if values.dtype == dtypes.FLOAT64:
        message.MergeFromString(framing.packed(message, name, values.tobytes()))
    else:
        getattr(message, name).extend(values.ravel().tolist())


def read_numbers(field: Any) -> HostArray:
    return np.array(field)


def write_conditions(field: Any, conditions: Mapping[str, HostArray]) -> None:
    for name, rows in conditions.items():
        write_tensor(field[name], rows)


def read_tensor(name: str, tensor: tensor_pb2.Tensor, data: memoryview | None = None) -> HostArray:
    """A read-only array over `data`, which `framing.decode` lifted, or over the tensor's own."""
    shape = tensor.shape[: _MAX_RANK + 1]
    if not 0 < len(shape) <= _MAX_RANK or min(shape) < 1:
        raise InvalidInput(
            f"{name} has shape {shape}; a tensor has 1 to {_MAX_RANK} axes, each at least 1"
        )
    content = tensor.data if data is None else data
    count, values = math.prod(shape), tensor.values
    dtype = dtypes.FLOAT64 if values and not tensor.dtype else DTYPES.get(tensor.dtype)
    if dtype is None:
        known = ", ".join(f"{code} ({dtype})" for code, dtype in DTYPES.items())
        raise InvalidInput(f"{name} has dtype {tensor.dtype}; it must be one of {known}")
    if values:
        if content:
            raise InvalidInput(f"{name} has both data and values; give one")
        if len(values) != count:
            raise InvalidInput(f"{name} has {len(values)} values but shape {shape} needs {count}")
        return _from_values(name, np.array(values, np.float64), dtype).reshape(shape)
    if len(content) != count * dtype.itemsize:
        raise InvalidInput(
            f"{name} has {len(content)} bytes of data but shape {shape} in {dtype} "
            f"needs {count * dtype.itemsize}"
        )
    array: HostArray = np.ndarray(shape, dtype, content)
    if dtype == dtypes.BOOL and array.view(np.uint8).max() > 1:
        raise InvalidInput(f"{name} has the byte {array.view(np.uint8).max()}; a bool is 0 or 1")
    return array


def read_prediction_type(code: schedule_pb2.PredictionType.ValueType) -> PredictionType | None:
    return PREDICTION_TYPES.get(code) or (rules.prediction_type(code) if code else None)


@lru_cache(maxsize=16)
def schedule_message(schedule: Schedule) -> schedule_pb2.Schedule:
    if isinstance(schedule, FlowSchedule):
        preset = schedule_pb2.PRESET_FLOW
        return schedule_pb2.Schedule(
            preset=preset, num_timesteps=len(schedule), shift=schedule.shift
        )
    return schedule_pb2.Schedule(betas=schedule.betas.tolist())


def read_schedule(
    message: schedule_pb2.Schedule, prediction_type: PredictionType = "epsilon"
) -> Schedule:
    """A flow has its own prediction type."""
    given = {field.name: value for field, value in message.ListFields()}
    preset = given.pop("preset", None)
    if preset == schedule_pb2.PRESET_FLOW and given.keys() <= {"num_timesteps", "shift"}:
        return Schedule.flow(given.get("num_timesteps", 1000), given.get("shift", 1.0))
    if preset in _BETA_PRESETS:
        make, takes = _BETA_PRESETS[preset]
        if given.keys() <= {*takes, "zero_terminal_snr"} and (preset or message.betas):
            given |= {"betas": message.betas[:]} if message.betas else {}
            return make(**given, prediction_type=prediction_type)
    raise InvalidInput(
        f"schedule has preset {message.preset} and {', '.join(given) or 'no other field'}; it must "
        "have either betas alone or a known preset, with only the fields that apply to it"
    )


def write_timesteps(message: Any, timesteps: HostArray) -> None:
    write_numbers(
        message, "flow_timesteps" if timesteps.dtype.kind == "f" else "timesteps", timesteps
    )


@lru_cache(CACHED_LAYOUTS)
def _description(shape: tuple[int, ...], dtype: DType) -> bytes:
    return tensor_pb2.Tensor(dtype=DTYPE_CODES[dtype], shape=shape).SerializeToString()


def _from_values(name: str, values: HostArray, dtype: DType) -> HostArray:
    if dtype in dtypes.FLOATS.values():
        return dtypes.cast(values, dtype)
    with np.errstate(invalid="ignore"):
        array = values.astype(dtype)
    exact = array == values
    if not exact.all():
        raise InvalidInput(f"{name} has the value {values[exact.argmin()]}, which is no {dtype}")
    return array
