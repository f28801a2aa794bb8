"""Takes one message to the server and its reply back, by the quickest route that is available.

| Route                                               | When                                |
| a kept-open call, with the tensors in shared memory | the server is on this host          |
| a kept-open call, with the tensors in the message   | the message is small, with no model |
| a unary call                                        | otherwise                           |
"""

import math
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import grpc
import numpy as np

from ddpm_prep._core.dtypes import DType
from ddpm_prep._core.formulas import HostArray, Tensors
from ddpm_prep._core.layout import Shape
from ddpm_prep._transport import regions
from ddpm_prep._transport.calls import Sender
from ddpm_prep._transport.connection import Connection
from ddpm_prep._transport.open_calls import OpenCall
from ddpm_prep._transport.recycling import Buffer
from ddpm_prep._transport.shapes import MessageShapes
from ddpm_prep._wire import channel, codec, framing
from ddpm_prep.errors import Error
from ddpm_prep.v1 import prep_pb2, tensor_pb2

_MIN_SHARED_BYTES = 64 << 10  # Smaller tensors are quicker inside the message.
_RETRY_SHARING_S = 60  # After a region could not be mapped, the wire is used for this long.


class Message(NamedTuple):
    """A Prepare, Reconstruct or Draw request, in a form that every route can send."""

    method: str
    write_fields: Callable[[Any], None]  # fills in the protobuf message, except for `inputs`
    inputs: Mapping[str, HostArray]
    shapes: MessageShapes
    field_bytes: int  # the most that `write_fields` adds
    uses_model: bool


class Reply(NamedTuple):
    batch: prep_pb2.Batch  # without the tensors' data
    tensors: Tensors  # the outputs, and perhaps copies of the inputs
    usable_without_copy: Collection[
        str
    ] = ()  # the tensors that a batch may keep without copying them


def exchange(sender: Sender, message: Message) -> Reply:
    return sender.retry(lambda: _attempt(sender, message), defers_to_earlier_task=True)


def read_reply(shapes: MessageShapes, raw: bytes) -> Reply:
    """Read a unary response. All the kinds have their `batch` in the same field."""
    response, payloads = framing.decode(prep_pb2.PrepareResponse, raw)
    return _read(shapes, response.batch, payloads)


def _attempt(sender: Sender, message: Message) -> Reply:
    shapes, reply = message.shapes, None
    room = channel.KEPT_OPEN_BYTES - message.field_bytes
    if room > 0 and shapes.nbytes >= _MIN_SHARED_BYTES and sender.connection.shares_memory:
        reply = _on_open_call(sender, message, _through_shared_memory)
    # A model's time dwarfs what a kept-open call saves, and unary calls spread over replicas.
    if not (reply or message.uses_model) and room > shapes.input_bytes:
        reply = _on_open_call(sender, message, _inside_the_message)
    if reply:
        return reply
    request = getattr(prep_pb2, f"{message.method}Request")()
    message.write_fields(request)
    raw = codec.serialize(request, message.inputs)
    return read_reply(shapes, sender.call_once(message.method, raw))


def _on_open_call(
    sender: Sender, message: Message, send: Callable[[Connection, OpenCall, Message], Reply | None]
) -> Reply | None:
    call = sender.connection.take_open_call()
    try:
        sender.set_in_flight(call.grpc_call)
        reply = send(sender.connection, call, message)
        sender.set_in_flight(None)
    except BaseException:
        call.grpc_call.cancel()
        call.close()
        raise
    if reply:
        call.put_back()
    else:  # Left open, it would use up one of the server's max_calls while we need another.
        call.close()
    return reply


def _inside_the_message(_: Connection, call: OpenCall, message: Message) -> Reply:
    envelope, field = prep_pb2.KeepOpenRequest(), message.method.lower()
    message.write_fields(getattr(envelope, field))
    raw = codec.serialize(envelope, message.inputs, field)
    response, payloads = call.exchange(raw)
    reply = _read(message.shapes, response.batch, payloads)
    # A batch needs its own copy of the inputs, and the serialized message is one already.
    sent = framing.decode(prep_pb2.KeepOpenRequest, raw)[1]
    copies: Tensors = {
        name: np.ndarray(shape, dtype, sent[path])
        for name, shape, dtype in message.shapes.inputs
        if (path := f"{field}.{name}") in sent
    }
    return Reply(reply.batch, reply.tensors | copies, usable_without_copy=copies)


def _through_shared_memory(
    connection: Connection, call: OpenCall, message: Message
) -> Reply | None:
    """None if the server has no region to spare, or if it cannot be mapped."""
    shapes = message.shapes
    region = _find_region(connection, call, shapes.region_bytes)
    if region is None:
        return None
    envelope = prep_pb2.KeepOpenRequest.FromString(shapes.spans)
    envelope.region, request = region.name, getattr(envelope, message.method.lower())
    message.write_fields(request)
    for name, shape, dtype in shapes.inputs:
        np.ndarray(shape, dtype, region.to_server, shapes.offsets[name])[...] = message.inputs[name]
        codec.describe(getattr(request, name), shape, dtype)
    try:
        batch = call.exchange(envelope.SerializeToString())[0].batch
    except grpc.RpcError as failure:
        # A refusal is final, so the region can be used again. After any other failure the server
        # might still write to it.
        if failure.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED):
            connection.recycler.lend(region)
        raise
    memory = connection.recycler.lend(region)
    for name, shape, dtype in shapes.outputs:
        _check(name, getattr(batch, name), shape, dtype)
    tensors: Tensors = {
        name: np.ndarray(shape, dtype, memory, shapes.offsets[name])
        for name, shape, dtype in shapes.inputs + shapes.outputs
    }
    return Reply(batch, tensors, usable_without_copy=() if regions.too_many_mapped() else tensors)


def _find_region(connection: Connection, call: OpenCall, size: int) -> Buffer | None:
    """A region of the replica at the other end of `call`: a recycled one, or else a new one."""
    if not call.server_id:
        call.ask_for_region(0)
    if (region := connection.recycler.take(size, call.server_id)) and regions.refresh(region):
        return region
    if (offered := call.ask_for_region(size)).size < size:
        return None
    if not (region := regions.attach(offered, call.server_id)):
        connection.no_shared_memory_until = time.monotonic() + _RETRY_SHARING_S
    return region


def _read(shapes: MessageShapes, batch: prep_pb2.Batch, payloads: framing.Payloads) -> Reply:
    tensors: Tensors = {}
    for name, shape, dtype in shapes.outputs:
        tensor = getattr(batch, name)
        _check(name, tensor, shape, dtype)
        content = payloads.get(f"batch.{name}") or tensor.data
        if len(content) != math.prod(shape) * dtype.itemsize:
            raise Error(f"the server's reply has {len(content)} bytes for {name} of {list(shape)}")
        tensors[name] = np.ndarray(shape, dtype, content)
    return Reply(batch, tensors)


def _check(name: str, found: tensor_pb2.Tensor, shape: Shape, dtype: DType) -> None:
    if found.shape[:] != [*shape] or found.dtype != codec.DTYPE_CODES[dtype]:
        raise Error(
            f"the server's reply has {name} as {codec.DTYPES.get(found.dtype)}{found.shape[:]}, "
            f"but {dtype}{list(shape)} was asked for"
        )
