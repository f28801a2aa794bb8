"""Reads the fields that several requests share, and checks them against the limits."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ddpm_prep._core import conditioning, rules
from ddpm_prep._core.conditioning import Prompts
from ddpm_prep._core.formulas import HostArray, Tensors
from ddpm_prep._core.info import Limits
from ddpm_prep._core.layout import Forms
from ddpm_prep._core.schedules.schedule import Schedule
from ddpm_prep._wire import codec, framing
from ddpm_prep.errors import InvalidInput
from ddpm_prep.v1 import prep_pb2, schedule_pb2, tensor_pb2
from ddpm_prep_server.sharing.turns import Caller

_MAX_CONDITIONS = 32


def read_tensors(request: Any, names: tuple[str, ...], payloads: framing.Payloads) -> Tensors:
    """Those of the named fields that are set."""
    return {
        name: codec.read_tensor(name, getattr(request, name), payloads.get(name))
        for name in filter(request.HasField, names)
    }


def read_count(name: str, tensors: Forms, limits: Limits) -> int:
    """The samples in the tensor that a request is about, which comes first."""
    if not tensors or tensors[0][0] != name:
        raise InvalidInput(f"{name} is missing; it is required")
    _, shape, dtype = tensors[0]
    rules.check_batch(name, shape)
    limits.check_samples(name, shape)
    if name == "images":
        rules.check_channels_first(shape, dtype)
    return shape[0]


def read_conditions(
    what: str, messages: Mapping[str, tensor_pb2.Tensor], count: int, first_index: int
) -> Tensors:
    if not messages:
        return {}
    if len(messages) > _MAX_CONDITIONS:
        raise InvalidInput(f"{what} has {len(messages)} names; the most is {_MAX_CONDITIONS}")
    conditions = {
        name: codec.read_tensor(f"{what}[{rules.brief(name)}]", message)
        for name, message in messages.items()
    }
    rules.check_conditions(what, conditions, count, first_index)
    return conditions


def read_prompts(request: Any, name: str, count: int, first_index: int = 0) -> Prompts | None:
    texts = getattr(request, name)
    return conditioning.read_prompts(name, texts, count, first_index) if texts else None


def read_weights(request: Any, limits: Limits) -> HostArray | None:
    return read_numbers(request, "timestep_weights", limits, "max_timesteps")


def read_numbers(
    request: Any, name: str, limits: Limits, limit: str = "max_piece_samples"
) -> HostArray | None:
    if not (values := getattr(request, name)):
        return None
    limits.check(limit, f"the length of {name}", len(values))
    return codec.read_numbers(values)


def read_timesteps(request: Any, limits: Limits) -> HostArray | None:
    if request.timesteps and request.flow_timesteps:
        raise InvalidInput("give at most one of timesteps and flow_timesteps; got both")
    return read_numbers(request, "timesteps" if request.timesteps else "flow_timesteps", limits)


def read_caller(model: prep_pb2.ModelCall, peer: str) -> Caller:
    if len(model.caller_id) > 64:
        raise InvalidInput(f"model.caller_id has {len(model.caller_id)} characters; the most is 64")
    key = f"id {model.caller_id}" if model.caller_id else f"peer {peer}"
    return Caller(key, bool(model.caller_id), model.batch_size, model.sequence)


def read_schedule(request: Any, limits: Limits) -> Schedule | None:
    if not request.HasField("schedule"):
        return None
    message = request.schedule
    length = max(len(message.betas), message.num_timesteps)
    limits.check("max_timesteps", "the schedule's length", length)
    message.DiscardUnknownFields()  # or they would stay in the cache below
    return _schedule(message.SerializeToString())


@lru_cache(maxsize=16)
def _schedule(serialized: bytes) -> Schedule:
    return codec.read_schedule(schedule_pb2.Schedule.FromString(serialized))
