"""Turns an Audit request into a step, has it examined, and writes the reply."""

from ddpm_prep._audit.report import write_report
from ddpm_prep._audit.step import TENSORS, read_step
from ddpm_prep._core import rules
from ddpm_prep._core.denoising import Denoising
from ddpm_prep._core.info import Limits
from ddpm_prep._core.layout import forms
from ddpm_prep._core.schedules.levels import Levels
from ddpm_prep._wire import codec, framing
from ddpm_prep.errors import InvalidInput
from ddpm_prep.v1 import audit_pb2
from ddpm_prep_server.audit.examine import examine, working_bytes
from ddpm_prep_server.rpc import fields
from ddpm_prep_server.rpc.gate import Incoming


def answer(call: Incoming, limits: Limits) -> bytes:
    request, payloads = framing.decode(audit_pb2.AuditRequest, call.only_message())
    tensors = fields.read_tensors(request, TENSORS, payloads)
    if tensors:
        count = fields.read_count(next(iter(tensors)), forms(tensors), limits)
        limits.check("max_piece_samples", "the number of samples", count)
    schedule = fields.read_schedule(request, limits)
    denoising = Denoising.read(schedule, codec.read_prediction_type(request.prediction_type))
    step = read_step(
        tensors,
        fields.read_numbers(request, "alpha_bar_t", limits),
        fields.read_timesteps(request, limits),
        schedule,
        denoising.prediction_type,
        rules.integer("first_index", request.first_index, 0, rules.MAX_POSITION),
    )
    of_batch = _whole_batch(request, denoising, limits)
    call.reserve(working_bytes(step))

    report, digests = examine(step, of_batch)
    response = write_report(report)
    response.noise_digests.extend(digests)
    return response.SerializeToString()


def _whole_batch(
    request: audit_pb2.AuditRequest, denoising: Denoising, limits: Limits
) -> Levels | None:
    """The levels of the batch that this request is a piece of, if it gives them."""
    alpha_bar_t = fields.read_numbers(request, "batch_alpha_bar_t", limits)
    timesteps = fields.read_numbers(request, "batch_flow_timesteps", limits)
    if denoising.prediction_type == "flow_prediction":
        if alpha_bar_t is not None:
            raise InvalidInput("batch_alpha_bar_t was given, but a flow has none")
        return None if timesteps is None else denoising.levels(len(timesteps), None, timesteps)
    if timesteps is not None:
        raise InvalidInput("batch_flow_timesteps was given, but the schedule is no flow")
    if alpha_bar_t is None:
        return None
    return Denoising(None, "sample").levels(len(alpha_bar_t), alpha_bar_t, None)
