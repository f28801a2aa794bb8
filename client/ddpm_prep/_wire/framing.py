"""Protobuf encoding and decoding that leaves tensor bytes where they are.

The stock runtime copies a `bytes` field twice on the way in and three times on the way out. Here
it handles everything else, while each `Tensor.data` is spliced in or sliced out around it. The
bytes on the wire are ordinary protobuf.

A tensor is addressed by its dotted field path, such as "batch.x_t".
"""

from collections.abc import Mapping, Sized
from functools import cache
from typing import Any, TypeAlias, TypeVar

from google.protobuf.message import DecodeError, Message

from ddpm_prep.errors import InvalidInput
from ddpm_prep.v1.tensor_pb2 import Tensor

M = TypeVar("M", bound=Message)
P = TypeVar("P", bound=Sized)
Payloads: TypeAlias = dict[str, memoryview]

_VARINT, _DELIMITED = 0, 2
_DATA_TAG = bytes([Tensor.DATA_FIELD_NUMBER << 3 | _DELIMITED])
SMALL_BYTES = 128 << 10  # below this, copying is cheaper than walking the fields in Python
_MAX_FIELDS = 64  # bounds the Python time that a message of countless tiny fields can cost


class _Unusual(Exception):
    """The message is not laid out as encoders lay it out, so the stock parser must judge it."""


def decode(message_type: type[M], raw: bytes) -> tuple[M, Payloads]:
    """The message, and views into `raw` of the tensor data that was lifted out of it."""
    payloads: Payloads = {}
    if len(raw) >= SMALL_BYTES:
        try:
            raw = _lift(memoryview(raw), message_type.DESCRIPTOR, "", payloads)
        except (_Unusual, IndexError):
            payloads = {}
    try:
        return message_type.FromString(raw), payloads
    except (DecodeError, UnicodeDecodeError):
        raise InvalidInput(f"the message is not a valid {message_type.__name__}") from None


def splice(message: Message, payloads: Mapping[str, P]) -> list[bytes | P]:
    """The parts of `message`, with each field once: protobuf.js does not merge repeated ones."""
    if isinstance(message, Tensor):
        return [message.SerializeToString(), _DATA_TAG, _varint(len(payloads[""])), payloads[""]]
    by_field: dict[str, dict[str, P]] = {}
    for path, payload in payloads.items():
        name, _, below = path.partition(".")
        by_field.setdefault(name, {})[below] = payload
    parts: list[bytes | P] = []
    for name, inner in by_field.items():
        body = splice(getattr(message, name), inner)
        parts += _tag(message, name), _varint(sum(map(len, body))), *body
        message.ClearField(name)
    return [message.SerializeToString(), *parts]


def packed(message: Message, name: str, content: bytes) -> bytes:
    """A repeated field of fixed-width numbers, from their little-endian bytes."""
    return _tag(message, name) + _varint(len(content)) + content


def _tag(message: Message, name: str) -> bytes:
    return _varint(message.DESCRIPTOR.fields_by_name[name].number << 3 | _DELIMITED)


def _lift(view: memoryview, descriptor: Any, path: str, payloads: Payloads) -> bytes:
    """The message in `view` without its tensor data, which goes into `payloads`."""
    children = _children(descriptor)
    kept: list[bytes | memoryview] = []
    at = 0
    for _ in range(_MAX_FIELDS):
        if at == len(view):
            return b"".join(kept)
        start = at
        tag, after_tag = _read_varint(view, at)
        if tag & 7 not in (_VARINT, _DELIMITED):
            raise _Unusual
        size, body = _read_varint(view, after_tag)
        at = body + size if tag & 7 == _DELIMITED else body
        if at > len(view):
            raise _Unusual
        field = children.get(tag)
        if field is None:
            kept.append(view[start:at])
        elif field.message_type is None:
            payloads[path[1:]] = view[body:at]
        else:
            rest = _lift(view[body:at], field.message_type, f"{path}.{field.name}", payloads)
            kept += view[start:after_tag], _varint(len(rest)), rest
    raise _Unusual


@cache
def _children(descriptor: Any) -> dict[int, Any]:
    """By tag, the fields that lead to tensor data. Conditions, being a map, are parsed as usual."""
    if descriptor is Tensor.DESCRIPTOR:
        fields = [descriptor.fields_by_name["data"]]
    else:
        fields = [
            field
            for field in descriptor.fields
            if field.message_type and field.has_presence and _children(field.message_type)
        ]
    return {field.number << 3 | _DELIMITED: field for field in fields}


def _varint(value: int) -> bytes:
    groups = []
    while value > 0x7F:
        groups.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes((*groups, value))


def _read_varint(view: memoryview, at: int) -> tuple[int, int]:
    """The value, and where it ends. One padded with zero groups counts as unusual."""
    if view[at] < 0x80:
        return view[at], at + 1
    value = 0
    for shift in range(0, 70, 7):
        group = view[at]
        at += 1
        value |= (group & 0x7F) << shift
        if group < 0x80:
            if not group:
                break
            return value, at
    raise _Unusual
