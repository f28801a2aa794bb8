"""GetInfo's reply, in both directions."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ddpm_prep._core.info import Info, Limits, ModelInfo
from ddpm_prep._core.schedules.levels import PerSample
from ddpm_prep._core.schedules.schedule import Schedule
from ddpm_prep._wire import codec
from ddpm_prep.errors import InvalidInput, ModelMismatch
from ddpm_prep.v1 import prep_pb2

_AS_THEY_ARE = (
    *("name", "fingerprint", "full_fingerprint", "precision", "family", "micro_batch"),
    *("takes_prompts", "size_multiple", "embedding_bytes"),
    *("look_ahead", "look_ahead_area", "takes_latents", "lacks_denoiser"),
)
_OPTIONAL = ("channels", "pixel_channels", "pixels_per_latent")
_LISTS = ("required_conditions", "parts")


def read_info(message: prep_pb2.GetInfoResponse, shared_memory: bool) -> Info:
    models = {}
    for model in message.models:
        prediction_type = codec.PREDICTION_TYPES[model.prediction_type]
        fields: dict[str, Any] = {name: getattr(model, name) for name in _AS_THEY_ARE}
        fields |= {name: getattr(model, name) or None for name in _OPTIONAL}
        fields |= {name: tuple(getattr(model, name)) for name in _LISTS}
        models[model.name] = ModelInfo(
            schedule=codec.read_schedule(model.schedule, prediction_type),
            size=tuple(model.size) or None,
            server_name=message.server_name,
            **fields,
        )
    limits = Limits(**{name: getattr(message.limits, name) for name in Limits.__annotations__})
    return Info(message.version, message.device, models, limits, message.server_name, shared_memory)


def write_info(info: Info) -> prep_pb2.GetInfoResponse:
    models = [
        prep_pb2.Model(
            schedule=codec.schedule_message(model.schedule),
            prediction_type=codec.PREDICTION_TYPE_CODES[model.schedule.prediction_type],
            **{name: getattr(model, name) for name in (*_AS_THEY_ARE, *_OPTIONAL, *_LISTS, "size")},
        )
        for model in info.models.values()
    ]
    return prep_pb2.GetInfoResponse(
        version=info.version,
        device=info.device,
        server_name=info.server_name,
        models=models,
        limits=prep_pb2.Limits(**vars(info.limits)),
    )


def describe_model(model: ModelInfo) -> str:
    return _describe(model.full_fingerprint, model.precision, model.schedule.prediction_type)


def _mismatch(model: ModelInfo, instead: str) -> ModelMismatch:
    """The error for a server that has something else under the name of `model`."""
    return ModelMismatch(
        f"model {model.name!r} had {describe_model(model)} on {model.server_name}, but {instead}; "
        "all replicas must host the same model, and a deliberate change needs a new Client"
    )


@contextmanager
def naming_mismatches(model: ModelInfo) -> Iterator[None]:
    """A server says only what it has. Add what the client expected, and where it had seen that."""
    try:
        yield
    except ModelMismatch as error:
        raise _mismatch(model, str(error)) from None


def check_same_model(model: ModelInfo, reply: prep_pb2.Batch | prep_pb2.EmbedResponse) -> None:
    """Refuse a reply that some other model computed under this one's name."""
    found = _describe(
        reply.model_full_fingerprint, reply.model_precision, model.schedule.prediction_type
    )
    if found != describe_model(model):
        raise _mismatch(model, f"it has {found} on {reply.server_name}")
    if isinstance(reply, prep_pb2.Batch) and not _follows(model.schedule, reply):
        raise _mismatch(model, f"it has another schedule on {reply.server_name}")


def _describe(full_fingerprint: str, precision: str, prediction_type: str) -> str:
    return f"the fingerprint {full_fingerprint[:16]} ({precision}, {prediction_type})"


def _follows(schedule: Schedule, reply: prep_pb2.Batch) -> bool:
    times = reply.timesteps[:] or reply.flow_timesteps[:]
    try:
        expected = schedule.levels(PerSample("timesteps", times, len(times)))
    except InvalidInput:
        return False
    return codec.PREDICTION_TYPES[reply.prediction_type] == schedule.prediction_type and bool(
        np.abs(expected.signal_scale.ravel() - reply.signal_scale[:]).max() <= 1e-5
    )
