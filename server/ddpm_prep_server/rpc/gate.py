"""What every message passes through: the token, size limits, admission and metrics."""

import hmac
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NoReturn

import grpc

from ddpm_prep import errors
from ddpm_prep._core.info import Limits
from ddpm_prep._wire import channel
from ddpm_prep.v1 import prep_pb2
from ddpm_prep_server.rpc import statuses
from ddpm_prep_server.sharing.admission import Admission, Ticket
from ddpm_prep_server.sharing.cancellation import Cancelled
from ddpm_prep_server.telemetry import metrics

_IDLE_LINE_S = 10.0


class Incoming:
    """A call as the service sees it. Its request messages are read only on demand.

    On a call that is kept open, each message is one of these, and names its own `method`.
    """

    def __init__(
        self, method: str, messages: Iterator[bytes], peer: Callable[[], str], ticket: Ticket
    ) -> None:
        self.method, self.peer, self.ticket = method, peer, ticket
        self.largest = 0  # bytes in a message
        self.is_last = False  # of a call that is kept open
        self._messages = messages

    def only_message(self) -> bytes:
        self.ticket.expect_request(self.largest)
        message = self._next_message()
        if message is None:
            raise errors.InvalidInput("the call has no request message")
        if len(message) < self.largest:
            self.ticket.expect_request(len(message))
        return message

    def messages(self) -> Iterator[bytes]:
        self.ticket.expect_request(self.largest)
        return iter(self._next_message, None)

    def _next_message(self) -> bytes | None:
        try:
            message = next(self._messages, None)
        except grpc.RpcError:
            raise Cancelled("the call ended before its request arrived") from None
        size = len(message or b"")
        metrics.RECEIVED_BYTES.inc(size)
        if size > self.largest:
            raise errors.InvalidInput(
                f"the request has {size} bytes but its header {channel.SIZE_HEADER} says "
                f"{self.largest}"
            )
        return message


Serve = Callable[[Incoming], bytes]


class Gate:
    def __init__(self, limits: Limits) -> None:
        self._admission = Admission(limits)
        self._largest = min(limits.max_message_bytes, limits.max_bytes_in_flight)
        self._max_lines = limits.max_calls // 4  # Each holds a worker, even while it is idle.
        self._lines: dict[grpc.ServicerContext, float | None] = {}  # with when they fell idle

    def unary(self, method: str, serve: Serve) -> "grpc.RpcMethodHandler[bytes, bytes]":
        """On the wire a unary call is a stream of one message.

        Taken as a stream, the request stays unread and within flow control until it is admitted.
        """

        def handle(messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
            call = Incoming(method, messages, context.peer, Ticket(self._admission))
            if not context.add_callback(call.ticket.end):
                call.ticket.end()
            return _answer(call, serve, context, lambda: self._announced(context))

        return grpc.stream_unary_rpc_method_handler(handle)

    def kept_open(self, method: str, serve: Serve) -> "grpc.RpcMethodHandler[bytes, bytes]":
        """Its messages are no larger than what flow control lets any unread call buffer."""

        def handle(messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            ticket = Ticket(self._admission)
            context.add_callback(lambda: ticket.end())  # that of the message in hand, or the next
            self._lines[context] = time.monotonic()
            try:
                for message in messages:
                    self._lines[context] = None
                    call = Incoming(method, iter([message]), context.peer, ticket)
                    call.is_last = len(self._lines) > self._max_lines
                    yield _answer(call, serve, context, message.__len__)
                    ticket.end()
                    if call.is_last:
                        return
                    del call, message
                    self._lines[context], ticket = time.monotonic(), Ticket(self._admission)
            except grpc.RpcError:  # The caller has gone.
                return
            finally:
                del self._lines[context]

        return grpc.stream_stream_rpc_method_handler(handle)

    def close_idle_lines(self) -> None:
        idle_for = _IDLE_LINE_S if self._max_lines >= 0 else 0.0
        for context, since in self._lines.copy().items():
            if since is not None and time.monotonic() - since >= idle_for:
                context.cancel()

    def drain(self) -> None:
        """From now on a call that is kept open ends as soon as it is idle."""
        self._max_lines = -1

    def _announced(self, context: grpc.ServicerContext) -> int:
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
        call.largest = largest()
        reply = serve(call)
        _series(call.method)[0].inc()
        metrics.SENT_BYTES.inc(len(reply))
        return reply
    except Exception as error:
        status = statuses.report(call.method, context, error)
        error.__traceback__ = None  # Its frames hold the call's arrays, in a reference cycle.
    finally:
        call.ticket.when_ended(call.ticket.release)
        _series(call.method)[1].observe(time.monotonic() - began)
    context.abort(*status)


@cache
def _series(method: str) -> tuple[Any, Any]:
    return metrics.CALLS.labels(method, "OK"), metrics.CALL_SECONDS.labels(method)


class TokenCheck(grpc.ServerInterceptor):
    """Demands the bearer token on every RPC but health, before any request is read."""

    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()
        self._methods = prep_pb2.DESCRIPTOR.services_by_name["PrepService"].methods_by_name

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        path = handler_call_details.method
        given = dict(handler_call_details.invocation_metadata).get("authorization", "")
        if path.startswith("/grpc.health.v1.Health/") or hmac.compare_digest(
            given.encode(errors="replace"), self._expected
        ):
            return continuation(handler_call_details)
        name = path.rpartition("/")[2]

        def refuse(_: object, context: grpc.ServicerContext) -> NoReturn:
            error = errors.Unauthenticated(
                f"the token is {'wrong' if given else 'missing'}; see DDPM_PREP_TOKEN"
            )
            context.abort(
                *statuses.report(name if name in self._methods else "other", context, error)
            )

        return grpc.stream_stream_rpc_method_handler(refuse)
