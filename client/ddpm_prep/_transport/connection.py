"""A gRPC channel with its credentials and its guard against forks."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import grpc

from ddpm_prep._core.info import Limits
from ddpm_prep._transport.open_calls import OpenCall
from ddpm_prep._transport.recycling import Recycler
from ddpm_prep._wire import channel
from ddpm_prep._wire.channel import PathLike, read_pem
from ddpm_prep.errors import Error, InvalidInput

_OPTIONS = channel.CHANNEL_OPTIONS | {
    "grpc.max_receive_message_length": -1,
    "grpc.lb_policy_name": "round_robin",
    "grpc.use_local_subchannel_pool": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.enable_retries": 0,  # gRPC retries no request over 256 KiB, so `Sender` does it
}
_MAIN_PROCESS_ONLY = (
    "gRPC cannot be used in a forked child, such as a DataLoader worker: iterate the stream "
    "directly in the main process, where it already prefetches in the background"
)
_grpc_pid: int | None = None  # the first process in this line of forks to open a channel


def in_forked_child() -> bool:
    return _grpc_pid not in (None, os.getpid())


def check_process() -> None:
    if in_forked_child():
        raise Error(_MAIN_PROCESS_ONLY)


def tls_credentials(
    ca: PathLike | None, cert: PathLike | None, key: PathLike | None
) -> grpc.ChannelCredentials:
    if (cert is None) != (key is None):
        raise InvalidInput("client_cert and client_key go together; give both or neither")
    return grpc.ssl_channel_credentials(read_pem(ca), read_pem(key), read_pem(cert))


class Connection:
    """Sends serialized messages to one target, which may be many replicas."""

    def __init__(
        self,
        address: str,
        token: str | None,
        timeout: float,
        credentials: grpc.ChannelCredentials | None,
        server_name: str | None,
        plaintext_token: bool,
        shared_memory: bool,
    ) -> None:
        global _grpc_pid
        check_process()
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise InvalidInput(f"timeout is {timeout!r}; it must be a positive number of seconds")
        if not isinstance(address, str) or address.startswith(("http://", "https://")):
            raise InvalidInput(f"address is {address!r}; it must be host:port or unix:PATH")
        token, local = channel.clean_token(token), channel.is_local(address)
        if token and not (local or credentials or plaintext_token):
            raise InvalidInput(
                f"the token would cross the network to {address} in clear text; use TLS or an SSH "
                "tunnel, or pass plaintext_token=True if the network is trusted"
            )
        options = _OPTIONS | {"grpc.enable_http_proxy": int(not local)}
        if server_name:
            options["grpc.ssl_target_name_override"] = server_name

        _grpc_pid = os.getpid()
        self.address = address
        self.timeout = timeout
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self.has_answered = False
        self.is_secure = credentials is not None
        self.limits = Limits()  # the server's, once it has been asked
        # Called after each failed attempt. It may raise, if it knows that retrying cannot help.
        self.on_failure: Callable[[], None] = lambda: None
        self.may_share_memory = bool(shared_memory)
        self.no_shared_memory_until = math.inf  # `server_info.ask` lowers it
        self.recycler = Recycler()
        if credentials:
            self._channel = grpc.secure_channel(address, credentials, list(options.items()))
        else:
            self._channel = grpc.insecure_channel(address, list(options.items()))
        self.idle_queues: list[Any] = []  # see background.run_all
        self._idle_calls: deque[OpenCall] = deque()
        self._is_closed = False

    @property
    def shares_memory(self) -> bool:
        return time.monotonic() >= self.no_shared_memory_until

    def take_open_call(self) -> OpenCall:
        self._check_open()
        return OpenCall.take(self._start_keep_open, self._idle_calls)

    def start_call(
        self, method: str, body: bytes | Iterator[bytes], size: int, timeout: float | None = None
    ) -> Any:
        """A future of the reply. `size` is that of the call's largest message."""
        self._check_open()
        make: Any = (
            self._channel.unary_unary if isinstance(body, bytes) else self._channel.stream_unary
        )
        metadata = (*self._metadata, (channel.SIZE_HEADER, str(size)))
        try:
            return make(f"/{channel.SERVICE}/{method}").future(body, timeout, metadata)
        except ValueError:  # as gRPC raises if the channel was closed just now
            self._check_open()
            raise

    def _start_keep_open(self, messages: Iterator[bytes]) -> Any:
        try:
            method: Any = self._channel.stream_stream(f"/{channel.SERVICE}/KeepOpen")
            return method(messages, None, self._metadata)
        except ValueError:
            self._check_open()
            raise

    def _check_open(self) -> None:
        if self._is_closed:
            raise Error("the client is closed") from None

    def close(self) -> None:
        self._is_closed = True
        self.idle_queues.clear()  # Their threads end.
        if not in_forked_child():
            self._channel.close()

    def __reduce__(self) -> NoReturn:
        raise Error(f"a client cannot be sent to another process; {_MAIN_PROCESS_ONLY}")
