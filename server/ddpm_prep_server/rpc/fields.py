"""Reads the fields that several requests share, and checks them against the limits."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from ddpm_prep._core import conditioning, rules
from ddpm_prep._core.conditioning import Prompts
from ddpm_prep._core.denoising import Choices, Denoising
from ddpm_prep._core.formulas import HostArray, Tensors
from ddpm_prep._core.info import Limits
from ddpm_prep._core.layout import Forms, Padding
from ddpm_prep._core.schedules.schedule import Schedule
from ddpm_prep._wire import channel, codec, framing
from ddpm_prep.errors import InvalidInput
from ddpm_prep.v1 import prep_pb2, schedule_pb2, tensor_pb2
from ddpm_prep_server.compute import sampling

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


def read_choices(request: Any, denoising: Denoising, limits: Limits) -> Choices:
    """The timesteps that a Prepare or Draw request may draw."""
    stop = request.timestep_stop if request.HasField("timestep_stop") else None
    weights = read_numbers(request, "timestep_weights", limits, "max_timesteps")
    return denoising.choices(request.timestep_start, stop, weights)


def read_positions(request: Any, count: int) -> HostArray:
    """The position in the run of each sample of a Prepare or Draw request."""
    if not request.positions:
        rules.check_positions(request.first_position, count)
        return sampling.positions(request.first_position, count)
    if len(request.positions) != count or count > channel.MAX_POSITIONS:
        raise InvalidInput(
            f"positions has {len(request.positions)} entries for {count} samples; it must have "
            f"one for each, and at most {channel.MAX_POSITIONS}"
        )
    rules.check_positions(max(request.positions), 1)
    positions: HostArray = np.array(request.positions, np.int64)
    if (np.diff(positions) <= 0).any():
        raise InvalidInput("positions must rise from each sample to the next")
    return positions


def read_padding(request: Any, count: int, limits: Limits) -> Padding:
    padding = Padding(request.model.padding_before, request.model.padding_after)
    limits.check("max_piece_samples", "the number of samples with padding", count + sum(padding))
    return padding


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


def read_caller(model: prep_pb2.ModelCall, peer: str) -> str:
    """The name under which a call takes turns at the models."""
    if len(model.caller_id) > 64:
        raise InvalidInput(f"model.caller_id has {len(model.caller_id)} characters; the most is 64")
    return f"id {model.caller_id}" if model.caller_id else f"peer {peer}"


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
