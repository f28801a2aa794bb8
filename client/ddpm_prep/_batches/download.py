"""Fetches a request into host memory, piece by piece, in background threads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence, Set, Sized
from dataclasses import replace
from functools import partial
from typing import Any

from ddpm_prep._batches import deriving, pieces
from ddpm_prep._batches.batch import Batch
from ddpm_prep._batches.fetched import Fetched
from ddpm_prep._batches.finishing import finish
from ddpm_prep._batches.noising import Noising
from ddpm_prep._batches.pieces import Piece
from ddpm_prep._batches.request import BatchRequest
from ddpm_prep._core import dtypes, layout, price, rules
from ddpm_prep._core.arrays import NUMPY
from ddpm_prep._core.formulas import HostArray
from ddpm_prep._core.info import ModelInfo
from ddpm_prep._core.schedules.levels import Levels
from ddpm_prep._transport import background, routes, server_info
from ddpm_prep._transport.calls import Sender
from ddpm_prep._transport.connection import Connection
from ddpm_prep._wire import channel, codec
from ddpm_prep._wire.info import check_same_model, naming_mismatches
from ddpm_prep.errors import Error, TooLarge, UnknownImageSet
from ddpm_prep.v1 import prep_pb2

# Pieces are made in the order in which they are needed, and the server serves low numbers first.
_sequence = itertools.count(1)
_DERIVED_AT_ONCE = 1 << 16  # elements, so that NumPy's temporary arrays stay in the CPU's cache


def fetch_now(connection: Connection, request: BatchRequest, caller_id: str) -> Batch:
    """Download one batch and wait for it, as `prepare` does."""
    limits = connection.limits
    download = Download(connection, request, caller_id, may_derive=False)
    try:
        background.run_all(connection, download.piece_fetchers())
    except TooLarge:
        if not server_info.limits_have_changed(connection, limits):
            raise
        download = Download(connection, request, caller_id, may_derive=False)
        background.run_all(connection, download.piece_fetchers())
    return finish(request, download.fetched)


class Download:
    """Run all of `piece_fetchers`, in any threads and any order. Then `fetched` is complete.

    Nothing here touches the trainer's device. `caller_id` is the name under which the calls take
    turns at a model. With `may_derive`, some tensors may be computed here and not downloaded. Only
    streams set it, since they have time for that in the background.
    """

    def __init__(
        self, connection: Connection, request: BatchRequest, caller_id: str, *, may_derive: bool
    ) -> None:
        self._connection, self._request, self._caller_id = connection, request, caller_id
        self.fetched = Fetched.empty(request.size)
        self._outputs = request.remote  # what the server is asked for
        self._derived: Set[str] = frozenset()
        # Deriving saves traffic, but through shared memory a tensor costs less than deriving it.
        if may_derive and not self._fits_shared_memory():
            self._outputs, self._derived = deriving.split(request)
        self._pieces = self._cut()

    def piece_fetchers(self) -> list[Callable[[Sender], None]]:
        return [partial(self._fetch_piece, piece, next(_sequence)) for piece in self._pieces]

    def _fits_shared_memory(self) -> bool:
        request, connection = self._request, self._connection
        return connection.shares_memory and pieces.fits_a_region(
            layout.forms(request.inputs), request.layout, request.remote, connection.limits
        )

    def _cut(self) -> Sequence[Piece]:
        request, connection = self._request, self._connection
        forms = layout.forms(request.inputs)
        if model := request.denoising.model:
            whole = pieces.shapes_of(forms, request.layout, self._outputs)
            size = self._samples_per_piece(model)
            return pieces.cut_for_model(whole, request.size, request.padding, size)
        is_elementwise = not (request.seed or self._derived)
        return pieces.cut_for_transfer(
            forms,
            request.layout,
            self._outputs,
            connection.limits,
            connection.shares_memory,
            is_elementwise,
        )

    def _samples_per_piece(self, model: ModelInfo) -> int:
        """As many as one forward pass takes, if the server's limits have room for them.

        This decides the source's last bits, so it must not depend on the route. It therefore counts
        the outputs that any route would fetch.
        """
        request, count = self._request, self._request.size
        forms, outputs = layout.forms(request.inputs), request.remote | deriving.split(request)[0]
        # The numbers of bytes are all for one sample.
        condition_bytes = request.for_source.nbytes // count
        message_bytes = pieces.shapes_of(forms, request.layout, outputs).nbytes // count
        request_bytes = message_bytes = message_bytes + condition_bytes
        if request.draw:  # The server copies each image and its conditions out of the set.
            images = request.draw.uploader.image_set
            forms = (("images", (count, *images.shape[1:]), images.images.dtype),)
            request_bytes = 2 * (images.nbytes // len(images))
            condition_bytes = (images.nbytes - images.images.nbytes) // len(images)
        asked_for = replace(request.layout, outputs=outputs)
        tensors = price.of_tensors(asked_for, forms, seeded=True, hosted=True, as_values=False)
        server_bytes = request_bytes + tensors.working_bytes // count
        server_bytes += price.of_conditions(model, condition_bytes, prompts=1)
        most = pieces.max_samples_with_model(message_bytes, server_bytes, self._connection.limits)
        return min(most, model.samples_per_pass(request.layout.shape), channel.MAX_POSITIONS)

    def _fetch_piece(self, piece: Piece, sequence: int, sender: Sender) -> None:
        """One call for the piece's tensors, and another if it has prompts that are new to us."""
        request, part = self._request, (piece.rows, slice(None), piece.band)
        inputs = {name: array[part] for name, array in request.inputs.items()}
        reply = self._call_for_tensors(sender, piece, inputs, sequence)
        self._store_tensors({**inputs, **reply.tensors}, reply, part)
        self._store_draws(reply.batch, piece.rows)
        if self._derived:
            self._derive(piece.rows)
        if request.embeddings:
            if reply.batch.prompt_cut:
                request.embeddings.some_prompt_was_cut = True
            prompts = self._trainers_prompts(piece.rows)
            self.fetched.embeddings.update(
                request.embeddings.fetch(sender, self._caller_id, prompts)
            )

    def _call_for_tensors(
        self, sender: Sender, piece: Piece, inputs: Mapping[str, HostArray], sequence: int
    ) -> routes.Reply:
        request, model = self._request, self._request.denoising.model
        if not self._outputs:  # All the work is in the trainer's own branches.
            return routes.Reply(prep_pb2.Batch(), {})

        def write_fields(message: Any) -> None:
            request.write_fields(message, piece.rows, self._outputs)
            if model:
                message.model.caller_id, message.model.sequence = self._caller_id, sequence
                message.model.padding_before, message.model.padding_after = piece.padding

        field_bytes = request.field_bytes(piece.rows)
        message = routes.Message(
            request.method, write_fields, inputs, piece.shapes, field_bytes, bool(model)
        )
        if not model:
            return self._exchange(sender, message)
        with naming_mismatches(model):
            reply = self._exchange(sender, message)
        check_same_model(model, reply.batch)
        return reply

    def _exchange(self, sender: Sender, message: routes.Message) -> routes.Reply:
        try:
            return routes.exchange(sender, message)
        except UnknownImageSet:  # The server is new, or has evicted the set.
            assert self._request.draw
            message.write_fields(draw := prep_pb2.DrawRequest())
            raw = self._request.draw.uploader.upload_and_draw(sender, draw, self._request.step or 0)
            return routes.read_reply(message.shapes, raw)

    def _store_tensors(
        self, tensors: Mapping[str, HostArray], reply: routes.Reply, part: tuple[slice, ...]
    ) -> None:
        """The inputs are stored too, because the trainer may change its own arrays later."""
        for name, array in tensors.items():
            if len(self._pieces) == 1 and name in reply.usable_without_copy:
                self.fetched.tensors[name] = array
            else:
                self._copy_in(name, array, part)

    def _store_draws(self, batch: prep_pb2.Batch, rows: slice) -> None:
        fetched = self.fetched
        if not self._request.levels:
            _fill("timesteps", fetched.timesteps[rows], batch.timesteps or batch.flow_timesteps)
        if self._request.draw:
            _fill("image_indices", fetched.image_indices[rows], batch.image_indices)
            _fill("flipped", fetched.flipped[rows], batch.flipped)

    def _derive(self, rows: slice) -> None:
        request = self._request
        levels = (
            request.levels[rows] if request.levels else self.fetched[rows].drawn_levels(request)
        )
        at_once = max(1, _DERIVED_AT_ONCE // math.prod(request.layout.shape[1:]))
        for few in layout.cut(rows.stop - rows.start, at_once):
            part = slice(rows.start + few.start, rows.start + few.stop)
            self._derive_part(part, Noising(request.denoising, levels[few], request.layout, NUMPY))

    def _derive_part(self, part: slice, noising: Noising) -> None:
        request, fetched = self._request, self.fetched[part]
        tensors = fetched.tensors
        images = tensors["latents"] if request.layout.encodes else fetched.images(request)
        tensors["images"] = dtypes.widen_images(images, request.layout.working)
        for name in deriving.DERIVABLE:
            if name in self._derived or name == "x_t":  # x0_hat is made of x_t.
                tensors[name] = deriving.derive(noising, tensors, name)
        if "source_x0_hat" in self._derived:  # The server would have refused an overflow.
            _check_finite(tensors["source_x0_hat"], noising.levels)
        for name in self._derived:
            self._copy_in(name, tensors[name], (part,))

    def _trainers_prompts(self, rows: slice) -> Sequence[str]:
        if self._request.draw:
            return self.fetched[rows].drawn_conditioning(self._request).prompts or ()
        return (self._request.for_trainer.prompts or ())[rows]

    def _copy_in(self, name: str, array: HostArray, part: tuple[slice, ...]) -> None:
        request, tensors = self._request, self.fetched.tensors
        if name not in tensors:  # If two threads get here at once, the first one's array stays.
            is_input = name in request.inputs
            shape = request.inputs[name].shape if is_input else request.layout.shape_of(name)
            tensors.setdefault(name, self._connection.recycler.empty(shape, array.dtype))
        tensors[name][part] = array


def _check_finite(x0_hat: HostArray, levels: Levels) -> None:
    if (row := rules.first_not_finite(x0_hat)) is not None:
        where = f"the sample at {levels.describe(row)}"
        raise rules.overflow("source_x0_hat", where, x0_hat.dtype)


def _fill(name: str, destination: HostArray, values: Sized) -> None:
    if len(values) != len(destination):
        raise Error(f"the server's reply has {len(values)} {name} for {len(destination)} samples")
    destination[...] = codec.read_numbers(values)
