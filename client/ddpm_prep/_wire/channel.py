"""The gRPC settings and metadata keys that client and server must agree on."""

import ipaddress
import os
import re
from pathlib import Path

from ddpm_prep.errors import Error, InvalidInput, OutOfMemory, StillLoading

PathLike = str | os.PathLike[str]

SERVICE = "ddpm_prep.v1.PrepService"
DEFAULT_ADDRESS = "127.0.0.1:50051"

SIZE_HEADER = "ddpm-prep-bytes"
ERROR_ID_TRAILER = "ddpm-prep-error-id"
RETRY_TRAILER = "grpc-retry-pushback-ms"
CAUSE_TRAILER = "ddpm-prep-cause"
CAUSES: dict[str, type[Error]] = {"loading": StillLoading, "out-of-memory": OutOfMemory}

KEPT_OPEN_BYTES = 4 << 20  # the largest message of a KeepOpen call
MAX_POSITIONS = 4096  # that a request may list one by one
REGION_PREFIX = "ddpm-prep-"
REGION_IDLE_S = 3.0

_KEEPALIVE_MS = 10_000

CHANNEL_OPTIONS: dict[str, int | str] = {
    # A fixed window in place of gRPC's growing one bounds what an unread call can buffer.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 4 << 20,
    "grpc.http2.max_frame_size": 4 << 20,
    # Both sides ping during calls, so a vanished peer is noticed within about 30 seconds.
    "grpc.keepalive_time_ms": _KEEPALIVE_MS,
    "grpc.keepalive_timeout_ms": 2 * _KEEPALIVE_MS,
    "grpc.http2.ping_timeout_ms": 2 * _KEEPALIVE_MS,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.min_ping_interval_without_data_ms": _KEEPALIVE_MS // 2,
    "grpc.keepalive_permit_without_calls": 1,
}


def is_local(target: str) -> bool:
    """Whether a gRPC target can only be this machine: a Unix socket, or loopback throughout."""
    if target.startswith("unix:"):
        return True
    addresses = re.sub(r"^(dns:///|dns:(?!/)|ipv[46]:/*)", "", target).split(",")
    return all(_is_loopback(re.sub(r":\d+$", "", address).strip("[]")) for address in addresses)


def clean_token(token: str | None) -> str | None:
    """The token without the newline that a secrets file leaves, or None if it is empty."""
    if not isinstance(token, str | None):
        raise InvalidInput(f"the token is a {type(token).__name__}; it must be a str")
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidInput("the token has a character that is not printable ASCII")
    return token or None


def read_pem(path: PathLike | None) -> bytes | None:
    try:
        content = None if path is None else Path(path).read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read the TLS file {path}: {error.strerror}") from None
    if content is not None and b"-----BEGIN" not in content:
        raise InvalidInput(f"the TLS file {path} is not in PEM format")
    return content


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
