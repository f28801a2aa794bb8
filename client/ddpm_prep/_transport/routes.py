"""Takes one piece of a batch to the server and back, by the quickest way that is open.

The message is the same on each: alone in a unary call, on a line, or on a line with its tensors
in shared memory.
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
from ddpm_prep._transport.calls import Caller
from ddpm_prep._transport.cargo import Cargo
from ddpm_prep._transport.connection import Connection
from ddpm_prep._transport.lines import Line
from ddpm_prep._transport.recycling import Block
from ddpm_prep._wire import channel, codec, framing
from ddpm_prep.errors import Error
from ddpm_prep.v1 import prep_pb2, tensor_pb2

_MIN_SHARED_BYTES = 64 << 10  # Less is quicker inside the message.
_RETRY_SHARING_S = 60  # after a region could not be mapped, which may pass


class Request(NamedTuple):
    """`write` fills in the message but for `inputs`."""

    method: str
    write: Callable[[Any], None]
    inputs: Mapping[str, HostArray]
    cargo: Cargo
    other_bytes: int  # at most, in the message beside `inputs`
    waits_for_model: bool


class Reply(NamedTuple):
    """`tensors` has the outputs, and perhaps the inputs as sent. The `own` ones may be kept."""

    batch: prep_pb2.Batch
    tensors: Tensors
    own: Collection[str] = ()


def exchange(caller: Caller, request: Request) -> Reply:
    return caller.persist(lambda timeout: _attempt(caller, request, timeout), can_wait=True)


def read_reply(request: Request, raw: bytes) -> Reply:
    response, payloads = framing.decode(prep_pb2.PrepareResponse, raw)  # All have one `batch`.
    return _read(request.cargo, response.batch, payloads)


def _attempt(caller: Caller, request: Request, timeout: float) -> Reply:
    reply, room = None, channel.LINE_BYTES - request.other_bytes
    if room > 0 and request.cargo.nbytes >= _MIN_SHARED_BYTES and caller.connection.shares_memory:
        reply = _on_line(caller, request, timeout, _through_memory)
    # A wait for a model dwarfs what a line saves, and unary calls spread better over replicas.
    if not (reply or request.waits_for_model) and room > request.cargo.input_bytes:
        reply = _on_line(caller, request, timeout, _in_the_message)
    if reply:
        return reply
    message = getattr(prep_pb2, f"{request.method}Request")()
    request.write(message)
    raw = codec.serialize(message, request.inputs)
    return read_reply(request, caller.attempt(request.method, raw, timeout))


def _on_line(
    caller: Caller,
    request: Request,
    timeout: float,
    send: Callable[[Connection, Line, Request], Reply | None],
) -> Reply | None:
    line = caller.connection.take_line(timeout)
    try:
        caller.follow(line.call)
        reply = send(caller.connection, line, request)
        caller.follow(None)
    except BaseException:
        line.call.cancel()
        line.close()
        raise
    if reply:
        line.put_back()
    else:  # Idle, it would hold one of the server's calls while this piece needs another.
        line.close()
    return reply


def _in_the_message(_: Connection, line: Line, request: Request) -> Reply:
    envelope, field = prep_pb2.KeepOpenRequest(), request.method.lower()
    request.write(getattr(envelope, field))
    raw = codec.serialize(envelope, request.inputs, field)
    response, payloads = line.exchange(raw)
    reply = _read(request.cargo, response.batch, payloads)
    if len(raw) < framing.SMALL_BYTES:
        return reply
    # The message is a copy of the inputs already, which spares the batch making another.
    sent = framing.decode(prep_pb2.KeepOpenRequest, raw)[1]
    own: Tensors = {
        name: np.ndarray(shape, dtype, sent[path])
        for name, shape, dtype in request.cargo.inputs
        if (path := f"{field}.{name}") in sent
    }
    return Reply(reply.batch, reply.tensors | own, own)


def _through_memory(connection: Connection, line: Line, request: Request) -> Reply | None:
    """None if there is no region to be had."""
    cargo = request.cargo
    block = _find_region(connection, line, cargo.region_bytes)
    if block is None:
        return None
    envelope = prep_pb2.KeepOpenRequest.FromString(cargo.spans)
    envelope.region, message = block.name, getattr(envelope, request.method.lower())
    request.write(message)
    for name, shape, dtype in cargo.inputs:
        np.ndarray(shape, dtype, block.to_server, cargo.offsets[name])[...] = request.inputs[name]
        codec.describe(getattr(message, name), shape, dtype)
    memory = connection.recycler.lend(block)
    try:
        batch = line.exchange(envelope.SerializeToString())[0].batch
    except grpc.RpcError as failure:
        # After any failure but a refusal, the server might write to it at any later time.
        if failure.code() == grpc.StatusCode.INVALID_ARGUMENT:
            connection.recycler.allow_reuse(block)
        raise
    connection.recycler.allow_reuse(block)
    for name, shape, dtype in cargo.outputs:
        _check(name, getattr(batch, name), shape, dtype)
    tensors: Tensors = {
        name: np.ndarray(shape, dtype, memory, cargo.offsets[name])
        for name, shape, dtype in cargo.inputs + cargo.outputs
    }
    return Reply(batch, tensors, () if regions.are_scarce() else tensors)


def _find_region(connection: Connection, line: Line, size: int) -> Block | None:
    """A region of the replica at the other end of `line`, if it has room for one."""
    if not line.server_id:
        line.ask_for_region(0)
    if (block := connection.recycler.take(size, line.server_id)) and regions.refresh(block):
        return block
    if (region := line.ask_for_region(size)).size < size:
        return None
    if not (block := regions.attach(region, line.server_id)):
        connection.shares_memory_from = time.monotonic() + _RETRY_SHARING_S
    return block


def _read(cargo: Cargo, batch: prep_pb2.Batch, payloads: framing.Payloads) -> Reply:
    tensors: Tensors = {}
    for name, shape, dtype in cargo.outputs:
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
