"""`Client.audit`: sends a saved step in pieces, and joins the reports."""

from collections.abc import Callable, Mapping
from operator import methodcaller
from typing import Any

import numpy as np

from ddpm_prep._audit.report import Report, Unchecked, merge, read_report, repeated_noise
from ddpm_prep._audit.step import TENSORS, Step, read_step
from ddpm_prep._batches import pieces
from ddpm_prep._batches.batch import Batch
from ddpm_prep._core import arrays, layout, rules
from ddpm_prep._core.denoising import Denoising
from ddpm_prep._core.formulas import HostArray
from ddpm_prep._core.info import LEAST_LIMITS, Info
from ddpm_prep._core.schedules.levels import Levels
from ddpm_prep._core.schedules.schedule import Schedule
from ddpm_prep._files.images import read_pictures
from ddpm_prep._transport import background
from ddpm_prep._transport.connection import Connection
from ddpm_prep._wire import codec, framing
from ddpm_prep.errors import InvalidInput
from ddpm_prep.v1 import audit_pb2

ALIASES = {"source": "source_prediction", "adapted": "adapted_prediction"}  # as in `prepare`


def audit(
    connection: Connection,
    info: Callable[[], Info],
    tensors: Mapping[str, Any],
    alpha_bar_t: Any,
    timesteps: Any,
    schedule: Schedule | None,
    prediction_type: str | None,
) -> Report:
    unchecked: tuple[Unchecked, ...] = ()
    if schedule is None and alpha_bar_t is not None and timesteps is not None:
        timesteps, unchecked = None, (Unchecked("timesteps", "needs schedule", given=True),)
    if getattr(alpha_bar_t, "shape", ())[1:] == (1, 1, 1):  # as trainers hold it
        alpha_bar_t = alpha_bar_t.ravel()
    step = read_step(
        _to_host(tensors),
        alpha_bar_t,
        timesteps,
        schedule,
        Denoising.read(schedule, prediction_type).prediction_type,
    )
    reports, digests = [], list[int]()
    # Pieces are as large as they may be, since one sample's doubt is settled by the others.
    sample_bytes = sum(array[0].nbytes for array in step.tensors.values())
    count = step.shape[0]
    is_small = count <= pieces.max_samples_within_limits(sample_bytes, LEAST_LIMITS)
    size = count if is_small else pieces.max_samples_within_limits(sample_bytes, info().limits)
    for rows in layout.cut(count, size):
        reply = background.run(connection, methodcaller("call", "Audit", _request(step, rows)))
        response, _ = framing.decode(audit_pb2.AuditResponse, reply)
        reports.append(read_report(response))
        digests += response.noise_digests
    return merge([*reports, Report(repeated_noise(digests), (), unchecked)])


def _to_host(given: Mapping[str, Any]) -> dict[str, HostArray]:
    tensors = {}
    for key, value in given.items():
        name = ALIASES.get(key, key)
        if name not in TENSORS:
            raise InvalidInput(
                f"audit got {rules.brief(key)}; its tensors are {', '.join(TENSORS)}"
            )
        if value is None:
            continue
        if name in tensors:
            raise InvalidInput(f"{name} was given under two names; give it once")
        if callable(value) or isinstance(value, str | Batch):
            raise InvalidInput(
                f"{key} is a {type(value).__name__}; audit takes saved tensors. "
                "For live models, call ddpm_prep.audit_models"
            )
        tensors[name] = arrays.to_host_samples(key, arrays.unwrap(read_pictures(value)))
    if "noise" in tensors and "x_t" in tensors:
        noise, shape = tensors["noise"], tensors["x_t"].shape
        if noise.shape in (shape[1:], (1, *shape[1:])):  # a mistake to report, not bad input
            tensors["noise"] = np.broadcast_to(noise, shape)
    return tensors


def _request(step: Step, rows: slice) -> bytes:
    request = audit_pb2.AuditRequest(
        prediction_type=codec.PREDICTION_TYPE_CODES[step.prediction_type], first_index=rows.start
    )
    if levels := step.levels:
        alpha_bar_t = levels.alpha_bar_t
        if levels.timesteps is not None and step.schedule is not None:
            codec.write_timesteps(request, levels.timesteps[rows])
            request.schedule.CopyFrom(codec.schedule_message(step.schedule))
            alpha_bar_t = step.saved_alpha_bar_t
        if alpha_bar_t is not None:
            codec.write_numbers(request, "alpha_bar_t", alpha_bar_t[rows])
        if step.shape[0] in step.shape[1:]:
            _write_whole_batch(request, levels)
    return codec.serialize(request, {name: array[rows] for name, array in step.tensors.items()})


def _write_whole_batch(request: audit_pb2.AuditRequest, levels: Levels) -> None:
    """Coefficients that were broadcast along another axis put every sample's in each piece."""
    if levels.alpha_bar_t is not None:
        codec.write_numbers(request, "batch_alpha_bar_t", levels.alpha_bar_t)
    elif levels.timesteps is not None:
        codec.write_numbers(request, "batch_flow_timesteps", levels.timesteps)
