"""Assembles an image set from the pieces of an upload."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ddpm_prep._core import rules
from ddpm_prep._core.conditioning import Prompts, text_bytes
from ddpm_prep._core.formulas import HostArray
from ddpm_prep._core.image_set import ImageSet
from ddpm_prep._core.info import Limits
from ddpm_prep._core.layout import forms
from ddpm_prep._wire import framing
from ddpm_prep.errors import InvalidInput
from ddpm_prep.v1 import prep_pb2
from ddpm_prep_server.rpc import fields
from ddpm_prep_server.rpc.image_store import ImageStore

# The message, and its image data if `framing.decode` left that outside it.
ReceivedPiece = tuple[prep_pb2.UploadRequest, memoryview | None]

_IMAGES = "images", ""


@dataclass(frozen=True)
class _Columns:
    arrays: dict[tuple[str, str], HostArray]  # by field and name
    texts: dict[str, Prompts]
    has_source_conditions: bool

    @property
    def form(self) -> list[str]:
        arrays = sorted(self.arrays.items())
        described = [
            f"{'.'.join(filter(None, key))} {a.dtype}{list(a.shape[1:])}" for key, a in arrays
        ]
        return [*described, *self.texts, *["source_conditions"] * self.has_source_conditions]


def receive(
    pieces: Iterator[ReceivedPiece],
    count: int | None,
    claimed_id: str,
    store: ImageStore,
    limits: Limits,
) -> ImageSet:
    """Store a set of `count` images, or of as many as its only piece has."""
    first = _read(next(pieces), 0, limits)
    count = len(first.arrays[_IMAGES]) if count is None else rules.integer("image_count", count, 1)
    nbytes = count * sum(rows[0].nbytes for rows in first.arrays.values())
    limits.check_set(count, nbytes)
    with store.room_for(nbytes) as grow:
        whole = {key: np.empty((count, *a.shape[1:]), a.dtype) for key, a in first.arrays.items()}
        texts: dict[str, list[str]] = {name: [] for name in first.texts}
        filled = 0
        for columns in chain([first], (_read(piece, filled, limits) for piece in pieces)):
            if columns is not first and columns.form != first.form:
                raise InvalidInput(
                    f"the piece from image {filled} has {columns.form} but the first has "
                    f"{first.form}; they must agree"
                )
            start, filled = filled, filled + len(columns.arrays[_IMAGES])
            if filled > count:
                break
            for key, array in columns.arrays.items():
                whole[key][start:filled] = array
            for name, prompts in columns.texts.items():  # Their size shows only as they arrive.
                limits.check_set(count, nbytes := nbytes + text_bytes(prompts))
                grow(text_bytes(prompts))
                texts[name] += prompts
        if filled != count:
            raise InvalidInput(f"image_count is {count} but {filled} images arrived")

        def group(field: str) -> dict[str, HostArray]:
            return {name: array for (its, name), array in whole.items() if its == field}

        image_set = ImageSet(
            whole[_IMAGES],
            group("conditions"),
            source_conditions=group("source_conditions") if first.has_source_conditions else None,
            prompts=tuple(texts.get("prompts", ())) or None,
            source_prompts=tuple(texts.get("source_prompts", ())) or None,
            copy=False,
        )
        if claimed_id and claimed_id != image_set.id:
            raise InvalidInput(
                f"image_set_id is {rules.brief(claimed_id)} but what arrived has {image_set.id}"
            )
        store.add(image_set)
    return image_set


def _read(piece: ReceivedPiece, first_index: int, limits: Limits) -> _Columns:
    message, data = piece
    payloads: framing.Payloads = {} if data is None else {"images": data}
    tensors = fields.read_tensors(message, ("images",), payloads)
    count = fields.read_count("images", forms(tensors), limits)
    limits.check("max_set_images", "the number of images", count)
    rules.check_finite("images", tensors["images"], first_index)
    arrays = {_IMAGES: tensors["images"]}
    groups = {
        "conditions": message.conditions,
        "source_conditions": message.source_conditions.tensors,
    }
    for field, messages in groups.items():
        for name, rows in fields.read_conditions(field, messages, count, first_index).items():
            arrays[field, name] = rows
    texts = {
        name: prompts
        for name in ("prompts", "source_prompts")
        if (prompts := fields.read_prompts(message, name, count, first_index))
    }
    return _Columns(arrays, texts, message.HasField("source_conditions"))
