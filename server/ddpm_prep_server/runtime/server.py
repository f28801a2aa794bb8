"""A server's life: start up in a safe order, serve, and drain."""

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import grpc
import prometheus_client
from grpc_reflection.v1alpha import reflection

from ddpm_prep import __version__
from ddpm_prep._wire import channel
from ddpm_prep.errors import Unavailable
from ddpm_prep_server.models.host import ModelHost
from ddpm_prep_server.rpc import health
from ddpm_prep_server.rpc.gate import Gate, Methods, TokenCheck
from ddpm_prep_server.runtime import listening
from ddpm_prep_server.runtime.settings import Settings
from ddpm_prep_server.sharing.admission import Admission
from ddpm_prep_server.sharing.turns import Turns
from ddpm_prep_server.telemetry import logs

_OPTIONS = channel.CHANNEL_OPTIONS | {
    "grpc.so_reuseport": 0,  # or a second server would share the port in silence
    # Clients look for new replicas only when a connection closes. Calls in flight finish first.
    "grpc.max_connection_age_ms": 300_000,
}


@dataclass(frozen=True)
class Running:
    address: str
    models: ModelHost
    turns: Turns | None
    max_pass_seconds: float

    def has_failed(self) -> bool:
        """Whether only a new process can serve on. If so, the log has the cause."""
        if self.models.device and (cause := self.models.device.fault):
            logs.log(logging.CRITICAL, "device lost", cause=cause)
            return True
        if self.turns and self.turns.load().running_seconds > self.max_pass_seconds:
            logs.log(logging.CRITICAL, "forward pass hung", max_pass_seconds=self.max_pass_seconds)
            self.turns.abandon(Unavailable("a forward pass has hung, so the server is stopping"))
            return True
        return False


@contextmanager
def running(settings: Settings) -> Iterator[Running]:
    """Serve for the length of the block. Leaving it lets the calls in flight finish."""
    listening.check_free(settings)
    credentials = listening.credentials(settings)
    status = health.Health()
    with ExitStack() as stack:
        side_ports = _open_side_ports(stack, settings, status)
        # The port opens first, so that a trainer can tell a loading server from a wrong address.
        methods = Methods()
        server, address = _listen(settings, credentials, methods, status)
        stack.callback(server.stop, None)

        models, admission = ModelHost(settings.models, settings.device), Admission(settings.limits)
        turns = Turns(models.device, admission, settings.limits) if models.device else None
        if turns:
            turns.start()
            stack.callback(turns.stop)
        gate = Gate(admission, settings.limits)
        methods.handlers = _make_handlers(stack, settings, address, models, turns, gate)
        try:
            status.ready = True
            logs.log(logging.INFO, "serving", address=address, version=__version__, **side_ports)
            yield Running(address, models, turns, settings.max_pass_seconds)
        finally:
            status.ready = False
            gate.drain()
            logs.log(logging.INFO, "draining", grace_seconds=settings.grace_seconds)
            server.stop(settings.grace_seconds).wait()


def _open_side_ports(stack: ExitStack, settings: Settings, status: health.Health) -> dict[str, str]:
    addresses = {}
    if settings.health_port is not None:
        # A server of its own, because the cap on calls would turn probes away too.
        probes = grpc.server(
            ThreadPoolExecutor(4, "health"),
            handlers=[status.handler(reads_requests=True)],
            options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", 4096)],
        )
        addresses["health"] = listening.bind(probes, f"{settings.host}:{settings.health_port}")
        probes.start()
        stack.callback(probes.stop, None)
    if settings.metrics_port is not None:
        http, _ = prometheus_client.start_http_server(
            settings.metrics_port, settings.host.strip("[]")
        )
        addresses["metrics"] = f"{settings.host}:{http.server_port}"
        stack.callback(http.server_close)
        stack.callback(http.shutdown)
    return addresses


def _listen(
    settings: Settings,
    credentials: grpc.ServerCredentials | None,
    methods: Methods,
    status: health.Health,
) -> tuple[grpc.Server, str]:
    limits = settings.limits
    options = _OPTIONS | {"grpc.max_receive_message_length": limits.max_message_bytes}
    server = grpc.server(
        ThreadPoolExecutor(limits.max_calls, "call"),
        handlers=[methods, status.handler(reads_requests=not settings.token)],
        interceptors=[TokenCheck(settings.token)] if settings.token else [],
        options=list(options.items()),
        maximum_concurrent_rpcs=limits.max_calls,
    )
    address = listening.bind(server, settings.listen, credentials)
    services = [channel.SERVICE, health.SERVICE, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(services, server)
    server.start()
    return server, address


def _make_handlers(
    stack: ExitStack,
    settings: Settings,
    address: str,
    models: ModelHost,
    turns: Turns | None,
    gate: Gate,
) -> dict[str, "grpc.RpcMethodHandler[bytes, bytes]"]:
    # This import compiles the kernels. It comes late so that probes are answered meanwhile.
    from ddpm_prep_server.rpc.service import Service

    name = f"{socket.gethostname()[:64]} at {address[-108:]}"
    service = Service(models, turns, settings.limits, name)
    stack.enter_context(_tidying(gate.close_idle_calls, service.regions.expire))
    handlers = {name: gate.unary(name, serve) for name, serve in service.unary_methods().items()}
    return handlers | {"KeepOpen": gate.kept_open("KeepOpen", service.keep_open)}


@contextmanager
def _tidying(*chores: Callable[[], None]) -> Iterator[None]:
    stopped = threading.Event()

    def tidy() -> None:
        while not stopped.wait(0.25):
            for chore in chores:
                chore()

    threading.Thread(target=tidy, name="tidying", daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
