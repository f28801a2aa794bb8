"""Binds addresses, and refuses one that is taken."""

import errno
import os
import socket
import ssl
import stat
from contextlib import suppress

import grpc

from ddpm_prep._wire.channel import read_pem
from ddpm_prep.errors import InvalidInput
from ddpm_prep_server.runtime.settings import Settings


def check_free(settings: Settings) -> None:
    """gRPC would replace a live Unix socket, or settle for one of a host name's addresses."""
    ports = [settings.health_port, settings.metrics_port]
    _check_socket_path(settings)
    if not settings.socket_path:
        ports.append(int(settings.listen.rpartition(":")[2]))
    for port in filter(None, ports):
        if ports.count(port) > 1:
            raise InvalidInput(f"port {port} is given twice; each listener needs its own")
        _check_port(settings.host.strip("[]"), port)


def credentials(settings: Settings) -> grpc.ServerCredentials | None:
    if not (settings.tls_cert and settings.tls_key):
        return None
    key, cert = read_pem(settings.tls_key), read_pem(settings.tls_cert)
    assert key is not None
    assert cert is not None
    try:  # gRPC would only say that it cannot bind.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except ssl.SSLError as error:
        raise InvalidInput(
            f"--tls-key must be the unencrypted key of --tls-cert: {error.reason or error}"
        ) from None
    client_ca = read_pem(settings.tls_client_ca)
    return grpc.ssl_server_credentials([(key, cert)], client_ca, client_ca is not None)


def bind(server: grpc.Server, address: str, tls: grpc.ServerCredentials | None = None) -> str:
    """Listen on `address`, and return it with the port that 0 stood for."""
    umask = os.umask(0o177)  # A Unix socket is private from the moment that it exists.
    try:
        port = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError:
        raise InvalidInput(f"cannot listen on {address}") from None
    finally:
        os.umask(umask)
    return address if address.startswith("unix:") else f"{address.rpartition(':')[0]}:{port}"


def _check_socket_path(settings: Settings) -> None:
    if not (path := settings.socket_path):
        return
    if os.path.exists(path) and not stat.S_ISSOCK(os.stat(path).st_mode):
        raise InvalidInput(f"cannot listen on unix:{path}: a file that is no socket is there")
    with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
        probe.connect(path)
        raise InvalidInput(f"cannot listen on unix:{path}: another server is using it")


def _check_port(host: str, port: int) -> None:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise InvalidInput(f"cannot listen on {host}: {error.strerror}") from None
    for family, *_, address in addresses:
        try:
            socket.create_server(address[:2], family=family).close()
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                reason = os.strerror(error.errno)
                raise InvalidInput(f"cannot listen on port {port} of {host}: {reason}") from None
