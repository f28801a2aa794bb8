"""What every call passes: `TokenCheck`, and then `Gate`'s size limits, admission and metrics."""

import hmac
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, NoReturn

import grpc

from ddpm_prep import errors
from ddpm_prep._core.info import Limits
from ddpm_prep._wire import channel
from ddpm_prep.v1 import prep_pb2
from ddpm_prep_server.rpc import statuses
from ddpm_prep_server.sharing.admission import Admission, Reservation
from ddpm_prep_server.sharing.cancellation import Cancelled
from ddpm_prep_server.telemetry import metrics

_LONGEST_IDLE_S = 10.0  # of a call that is kept open


class Incoming:
    """A call as the service sees it. Its request messages are read only on demand.

    On a call that is kept open, each message is one of these, and names its own `method`.
    """

    def __init__(
        self, method: str, messages: Iterator[bytes], peer: Callable[[], str], admission: Admission
    ) -> None:
        self.method, self.peer = method, peer
        self.reservation = Reservation()
        self.ended: Future[None] = Future()  # done once the reply has left, or never will
        self.max_request_bytes = 0  # the most bytes that a request message may have
        self.is_last = False  # whether a kept-open call ends with the answer to this message
        self._messages, self._admission = messages, admission

    def only_message(self) -> bytes:
        self._admission.reserve_request(self.reservation, self.max_request_bytes)
        message = self._next_message()
        if message is None:
            raise errors.InvalidInput("the call has no request message")
        if len(message) < self.max_request_bytes:
            self._admission.reserve_request(self.reservation, len(message))
        return message

    def messages(self) -> Iterator[bytes]:
        self._admission.reserve_request(self.reservation, self.max_request_bytes)
        return iter(self._next_message, None)

    def reserve_inputs(self, nbytes: int) -> None:
        """For inputs that come from an image set. They count as part of the request."""
        self._admission.reserve_request(self.reservation, self.reservation.nbytes + nbytes)

    def reserve(self, nbytes: int) -> None:
        """For working arrays and the reply."""
        self._admission.reserve(self.reservation, nbytes)

    def release_once_ended(self) -> None:
        """Call this when the handler has returned. The reply holds memory until it has left."""
        admission, reservation = self._admission, self.reservation
        self.ended.add_done_callback(lambda _: admission.release(reservation))

    def _next_message(self) -> bytes | None:
        try:
            message = next(self._messages, None)
        except grpc.RpcError:
            raise Cancelled("the call ended before its request arrived") from None
        size = len(message or b"")
        metrics.RECEIVED_BYTES.inc(size)
        if size > self.max_request_bytes:
            raise errors.InvalidInput(
                f"the request has {size} bytes but its header {channel.SIZE_HEADER} says "
                f"{self.max_request_bytes}"
            )
        return message


Serve = Callable[[Incoming], bytes]


class Gate:
    def __init__(self, admission: Admission, limits: Limits) -> None:
        self._admission = admission
        self._largest = min(limits.max_message_bytes, limits.max_bytes_in_flight)
        self._max_kept_open = limits.max_calls // 4  # Each holds a thread, even while it is idle.
        # The calls that are kept open, each with the time since which it is idle, or None.
        self._kept_open: dict[grpc.ServicerContext, float | None] = {}
        self._is_draining = False

    def unary(self, method: str, serve: Serve) -> "grpc.RpcMethodHandler[bytes, bytes]":
        """On the wire a unary call is a stream of one message.

        Taken as a stream, the request stays unread and within flow control until it is admitted.
        """

        def handle(messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
            call = Incoming(method, messages, context.peer, self._admission)
            ended = call.ended  # The callback must not keep the call's messages alive.
            if not context.add_callback(lambda: _end(ended)):
                _end(ended)
            return _answer(call, serve, context, lambda: self._announced(context))

        return grpc.stream_unary_rpc_method_handler(handle)

    def kept_open(self, method: str, serve: Serve) -> "grpc.RpcMethodHandler[bytes, bytes]":
        """A handler that answers each message in turn.

        Messages are read before they are admitted. That costs no extra memory, because gRPC may
        buffer as many bytes for an unread call anyway.
        """

        def handle(messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            ended: Future[None] = Future()
            context.add_callback(lambda: _end(ended))  # This sees the latest value of `ended`.
            self._kept_open[context] = time.monotonic()
            try:
                for message in messages:
                    self._kept_open[context] = None
                    call = Incoming(method, iter([message]), context.peer, self._admission)
                    ended = call.ended
                    if not context.is_active():  # The callback has run, so nothing would end this.
                        return
                    call.is_last = self._is_draining or len(self._kept_open) > self._max_kept_open
                    yield _answer(call, serve, context, message.__len__)
                    _end(ended)
                    if call.is_last:
                        return
                    del call, message  # An idle call must hold no memory.
                    self._kept_open[context] = time.monotonic()
            except grpc.RpcError:  # The caller has gone.
                return
            finally:
                del self._kept_open[context]

        return grpc.stream_stream_rpc_method_handler(handle)

    def close_idle_calls(self) -> None:
        longest = 0.0 if self._is_draining else _LONGEST_IDLE_S
        for context, idle_since in self._kept_open.copy().items():
            if idle_since is not None and time.monotonic() - idle_since >= longest:
                context.cancel()

    def drain(self) -> None:
        """From now on a call that is kept open ends as soon as it is idle."""
        self._is_draining = True

    def _announced(self, context: grpc.ServicerContext) -> int:
        """The size of the call's largest message, by its header."""
        text = dict(context.invocation_metadata()).get(channel.SIZE_HEADER, str(self._largest))
        if not (isinstance(text, str) and text.isdecimal() and len(text) < 20):
            raise errors.InvalidInput(f"the header {channel.SIZE_HEADER} must be a whole number")
        if int(text) > self._largest:
            raise errors.TooLarge(
                f"the request has {text} bytes; max_message_bytes is {self._largest}"
            )
        return int(text)


def _answer(
    call: Incoming, serve: Serve, context: grpc.ServicerContext, largest: Callable[[], int]
) -> bytes:
    began = time.monotonic()
    try:
        call.max_request_bytes = largest()
        reply = serve(call)
        metrics.CALLS.labels(call.method, "OK").inc()
        metrics.SENT_BYTES.inc(len(reply))
        return reply
    except Exception as error:
        status = statuses.report(call.method, context, error)
        error.__traceback__ = None  # Its frames hold the call's arrays, in a reference cycle.
    finally:
        call.release_once_ended()
        metrics.CALL_SECONDS.labels(call.method).observe(time.monotonic() - began)
    context.abort(*status)


def _end(ended: Future[None]) -> None:
    with suppress(InvalidStateError):  # It has ended already.
        ended.set_result(None)


def refusal(method: str, error: errors.Error) -> "grpc.RpcMethodHandler[bytes, bytes]":
    """A handler that fails any call without reading its request."""
    methods = prep_pb2.DESCRIPTOR.services_by_name["PrepService"].methods_by_name
    name = method.rpartition("/")[2]

    def refuse(_: object, context: grpc.ServicerContext) -> NoReturn:
        context.abort(*statuses.report(name if name in methods else "other", context, error))

    return grpc.stream_stream_rpc_method_handler(refuse)


class Methods(grpc.GenericRpcHandler):
    """PrepService's handlers. Until they are set, callers are told that the server is loading."""

    handlers: "dict[str, grpc.RpcMethodHandler[bytes, bytes]] | None" = None

    def service(self, handler_call_details: Any) -> Any:
        path = handler_call_details.method
        service, _, name = path.rpartition("/")
        if service != f"/{channel.SERVICE}":
            return None
        if self.handlers is None:
            return refusal(path, errors.StillLoading("the server is still loading its models"))
        return self.handlers.get(name)


class TokenCheck(grpc.ServerInterceptor):
    """Demands the bearer token on every RPC but health, before any request is read."""

    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        path = handler_call_details.method
        given = dict(handler_call_details.invocation_metadata).get("authorization", "")
        if path.startswith("/grpc.health.v1.Health/") or hmac.compare_digest(
            given.encode(errors="replace"), self._expected
        ):
            return continuation(handler_call_details)
        problem = "wrong" if given else "missing"
        return refusal(path, errors.Unauthenticated(f"the token is {problem}; see DDPM_PREP_TOKEN"))
