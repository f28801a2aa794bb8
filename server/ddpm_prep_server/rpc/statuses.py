"""The one place where exceptions become status codes, log lines and counts."""

import logging
import secrets
import time

import grpc

from ddpm_prep import errors
from ddpm_prep._wire import channel
from ddpm_prep_server.sharing.cancellation import Cancelled, TurnedAway
from ddpm_prep_server.telemetry import logs, metrics

_Code = grpc.StatusCode
_CODES: dict[type[Exception], grpc.StatusCode] = {
    errors.InvalidInput: _Code.INVALID_ARGUMENT,
    errors.TooLarge: _Code.RESOURCE_EXHAUSTED,
    errors.Busy: _Code.RESOURCE_EXHAUSTED,
    errors.UnknownImageSet: _Code.NOT_FOUND,
    errors.ModelMismatch: _Code.FAILED_PRECONDITION,
    errors.Unauthenticated: _Code.UNAUTHENTICATED,
    errors.Unavailable: _Code.UNAVAILABLE,
    Cancelled: _Code.CANCELLED,
}
_MAX_DETAILS = 600  # characters; gRPC drops a status whose escaped text passes 8 KiB
_PUSHBACK_S = (0.1, 5.0)
_BUSY_LOG_INTERVAL_S = 60
_next_busy_log = 0.0


def report(
    method: str, context: grpc.ServicerContext, error: Exception
) -> tuple[grpc.StatusCode, str]:
    """Count a failed call, log it unless it is routine, and return its status."""
    code = next((_CODES[kind] for kind in type(error).__mro__ if kind in _CODES), _Code.INTERNAL)
    metrics.CALLS.labels(method, code.name).inc()
    details = str(error)[:_MAX_DETAILS]
    cause = [
        (channel.CAUSE_TRAILER, n) for n, kind in channel.CAUSES.items() if type(error) is kind
    ]
    if isinstance(error, errors.Busy):
        _push_back(context, error)
    elif isinstance(error, errors.StillLoading):
        context.set_trailing_metadata(tuple(cause))
    elif code is not _Code.CANCELLED:
        level, fields = logging.WARNING, dict[str, object](message=details)
        if code is _Code.INTERNAL:
            level, details = logging.ERROR, "the server failed; its log has the cause"
            fields = {"message": logs.summary(error), "frames": logs.frames(error)}
        error_id, peer = secrets.token_hex(6), context.peer()
        logs.log(
            level, "call failed", id=error_id, method=method, code=code.name, peer=peer, **fields
        )
        context.set_trailing_metadata(((channel.ERROR_ID_TRAILER, error_id), *cause))
    return code, details


def _push_back(context: grpc.ServicerContext, error: errors.Busy) -> None:
    global _next_busy_log
    if (now := time.monotonic()) >= _next_busy_log:
        _next_busy_log = now + _BUSY_LOG_INTERVAL_S
        logs.log(logging.INFO, "busy", message=str(error))
    shortest, longest = _PUSHBACK_S
    seconds = error.come_back_in_s if isinstance(error, TurnedAway) else shortest
    milliseconds = round(1000 * min(max(seconds, shortest), longest))
    context.set_trailing_metadata(((channel.RETRY_TRAILER, str(milliseconds)),))
