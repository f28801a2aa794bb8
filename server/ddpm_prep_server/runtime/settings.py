"""What the operator chooses, checked before anything is loaded or bound."""

from dataclasses import dataclass, field
from pathlib import Path

from ddpm_prep._core import rules
from ddpm_prep._core.info import LEAST_LIMITS, Limits
from ddpm_prep._wire import channel
from ddpm_prep.errors import InvalidInput
from ddpm_prep_server.models.spec import ModelSpec

_LIMIT_RANGES = {
    "max_message_bytes": (LEAST_LIMITS.max_message_bytes, 2**31 - 1),
    "max_piece_samples": (LEAST_LIMITS.max_piece_samples, 2**31),
    "max_bytes_in_flight": (LEAST_LIMITS.max_bytes_in_flight, 2**63),
    "max_calls": (2, 2**16),
    "max_cache_bytes": (0, 2**63),
    "max_shared_bytes": (0, 2**63),
}


@dataclass(frozen=True)
class Settings:
    listen: str = channel.DEFAULT_ADDRESS
    models: tuple[ModelSpec, ...] = ()
    device: str = "auto"
    health_port: int | None = None
    metrics_port: int | None = None
    token: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    allow_unauthenticated: bool = False
    grace_seconds: float = 25.0
    max_pass_seconds: float = 600.0  # A first pass may have to compile its model.
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        host, _, port = self.listen.rpartition(":")
        if not (self.socket_path or (host and port.isdecimal() and int(port) < 2**16)):
            raise InvalidInput(f"--listen is {self.listen!r}; it must be HOST:PORT or unix:PATH")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise InvalidInput("--tls-cert and --tls-key go together; give both or neither")
        if self.tls_client_ca and not self.tls_cert:
            raise InvalidInput("--tls-client-ca needs --tls-cert and --tls-key")
        guarded = self.token or self.tls_client_ca or self.allow_unauthenticated
        if not (guarded or channel.is_local(self.listen)):
            raise InvalidInput(
                f"other machines can reach {self.listen}, so callers must authenticate: set "
                "DDPM_PREP_TOKEN, or pass --tls-client-ca for mutual TLS, or else pass "
                "--allow-unauthenticated"
            )
        names = [spec.name for spec in self.models]
        if len(set(names)) < len(names):
            raise InvalidInput(f"two models are named {max(names, key=names.count)!r}")
        for name, value in vars(self.limits).items():
            flag = "--" + name.replace("_", "-")
            rules.integer(flag, value, *_LIMIT_RANGES.get(name, (1, 2**63)))

    @property
    def socket_path(self) -> str | None:
        if self.listen.startswith("unix:"):
            return self.listen.removeprefix("unix:").removeprefix("//")
        return None

    @property
    def host(self) -> str:
        """The host of all TCP ports. Beside a Unix socket, health and metrics use loopback."""
        return "127.0.0.1" if self.socket_path else self.listen.rpartition(":")[0]
