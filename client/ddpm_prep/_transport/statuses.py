"""The one place where status codes become exceptions."""

import re
from typing import Any

import grpc

from ddpm_prep import errors
from ddpm_prep._wire import channel

_Code = grpc.StatusCode
_REFUSALS: dict[grpc.StatusCode, type[errors.Error]] = {
    _Code.INVALID_ARGUMENT: errors.InvalidInput,
    _Code.NOT_FOUND: errors.UnknownImageSet,
    _Code.RESOURCE_EXHAUSTED: errors.TooLarge,
    _Code.FAILED_PRECONDITION: errors.ModelMismatch,
    _Code.UNAUTHENTICATED: errors.Unauthenticated,
}
# What gRPC or a proxy reports, with no error id, when a connection breaks under a call.
_BROKEN = (_Code.DEADLINE_EXCEEDED, _Code.CANCELLED, _Code.INTERNAL)
_DROPPED = "socket closed|reset by peer|end of (tcp )?stream|broken pipe|connection closed"
_PLAIN_CAUSES = [(_DROPPED, "the server probably expects TLS, so pass tls=True or tls_ca")]
_TLS_CAUSES = [
    (
        "peer name|hostname verif",
        "the server's certificate is for another name, so pass that as tls_server_name",
    ),
    (
        "certificate_verify_failed",
        "the server's certificate has expired or comes from another authority, so check tls_ca",
    ),
    ("wrong_version_number|handshake", "the server probably has no TLS, so leave tls out"),
    (
        f"alert|{_DROPPED}",
        "the server probably wants a client_cert that it trusts, or else it has no TLS",
    ),
]


def translate(failure: Any) -> errors.Error:
    code, details = failure.code(), failure.details() or ""
    trailers = dict(failure.trailing_metadata() or ())
    error_id = trailers.get(channel.ERROR_ID_TRAILER)
    message = f"{details} [error id {error_id}]" if error_id else details
    if channel.RETRY_TRAILER in trailers or details == "Concurrent RPC limit exceeded!":
        return errors.Busy(message)
    if cause := channel.CAUSES.get(trailers.get(channel.CAUSE_TRAILER, "")):
        return cause(message)
    if code in _REFUSALS:
        return _REFUSALS[code](message)
    broke = not error_id and (code in _BROKEN or details.startswith("Stream removed"))
    if broke or code == _Code.UNAVAILABLE:
        return errors.Unavailable(message)
    return errors.Error(f"{code.name}: {message}")


def pushback(failure: Any) -> float | None:
    """The seconds after which a busy server wants the call again."""
    text = dict(failure.trailing_metadata() or ()).get(channel.RETRY_TRAILER, "")
    return int(text) / 1000 if text.isdecimal() else None


def guess_cause(details: str, is_secure: bool) -> list[str]:
    """Why a server that has never answered drops the connection. gRPC's words rarely say."""
    causes = _TLS_CAUSES if is_secure else _PLAIN_CAUSES
    return [cause for pattern, cause in causes if re.search(pattern, details, re.IGNORECASE)][:1]


def no_result(address: str, waited: float, causes: list[str]) -> str:
    return f"no result from {address} after {waited:.1f} s: {'; '.join(causes)}"
