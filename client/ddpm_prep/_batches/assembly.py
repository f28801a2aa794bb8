"""Fetches an order piece by piece into host memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Set, Sized
from functools import partial
from typing import Any

from ddpm_prep._batches import deriving
from ddpm_prep._batches.batch import Batch
from ddpm_prep._batches.finishing import Fetched, finish
from ddpm_prep._batches.order import Order
from ddpm_prep._batches.pieces import Piece, cut_batch, fits_a_region
from ddpm_prep._core import layout
from ddpm_prep._core.arrays import NUMPY
from ddpm_prep._core.formulas import HostArray
from ddpm_prep._transport import asking, recycling, routes
from ddpm_prep._transport.calls import Caller
from ddpm_prep._transport.cargo import Cargo
from ddpm_prep._transport.connection import Connection
from ddpm_prep._transport.window import Work, run_all
from ddpm_prep._wire import codec
from ddpm_prep._wire.info import check_same_model
from ddpm_prep.errors import Error, TooLarge, UnknownImageSet
from ddpm_prep.v1 import prep_pb2

_sequence = itertools.count(1)  # Pieces are made in the order in which they are needed.
_ALL = slice(None)
_BLOCK_ELEMENTS = 1 << 16  # derived at a time, so that NumPy's temporaries stay in the cache


def fetch_now(
    connection: Connection, order: Order, caller_id: str, may_recut: bool = True
) -> Batch:
    assembly = Assembly(connection, order, caller_id, streamed=False)
    try:
        if len(assembly.pieces) == 1:  # This spares a thread.
            assembly.fetch(assembly.pieces[0], next(_sequence), Caller(connection))
        else:
            run_all(connection, assembly.works())
    except TooLarge:
        if not (may_recut and asking.are_outdated(connection, assembly.limits)):
            raise
        return fetch_now(connection, order, caller_id, may_recut=False)
    return assembly.finish()


class Assembly:
    """The pieces run in any threads and touch no device. `finish` is for the trainer's thread."""

    def __init__(
        self, connection: Connection, order: Order, caller_id: str, *, streamed: bool = True
    ) -> None:
        self._connection, self._order, self._caller_id = connection, order, caller_id
        self._outputs, model, shares = order.remote, order.denoising.model, connection.shares_memory
        self.limits, forms = connection.limits, layout.forms(order.inputs)
        self._derived: Set[str] = frozenset()
        # In shared memory, tensors cost less than deriving them.
        if streamed and not (
            shares and fits_a_region(forms, order.layout, order.remote, self.limits)
        ):
            self._outputs, self._derived = deriving.split(order)
        self.pieces = cut_batch(
            forms,
            order.layout,
            self._outputs,
            self.limits,
            shares,
            model,
            order.for_source.nbytes // order.layout.shape[0] if model else 0,
            not (order.seed or model or self._derived),
        )
        self._fetched = Fetched(order.layout.shape[0])

    def works(self) -> list[Work]:
        return [partial(self.fetch, piece, next(_sequence)) for piece in self.pieces]

    def finish(self) -> Batch:
        return finish(self._order, self._fetched, self._derived)

    def fetch(self, piece: Piece, sequence: int, caller: Caller) -> None:
        order, fetched, is_whole = self._order, self._fetched, len(self.pieces) == 1
        inputs, rows, part = order.inputs, piece.rows, (piece.rows, _ALL, piece.band)
        if not is_whole:
            inputs = {name: array[part] for name, array in inputs.items()}
        reply = self._exchange(caller, rows, inputs, piece.cargo, sequence)
        for name, array in {**inputs, **reply.tensors}.items():  # It keeps what was sent, too.
            if is_whole and name in reply.own:
                fetched.tensors[name] = array
            elif is_whole and array.nbytes < recycling.LEAST_BYTES:
                fetched.tensors[name] = array.copy()
            else:
                self._place(name, array, part)

        batch = reply.batch
        if not order.levels:
            _fill("timesteps", fetched.timesteps[rows], batch.timesteps or batch.flow_timesteps)
        if order.draw:
            _fill("image_indices", fetched.indices[rows], batch.image_indices)
            _fill("flipped", fetched.flipped[rows], batch.flipped)
        if self._derived and not deriving.on_device(order.kind):
            self._derive(rows)
        if order.embeddings:
            if batch.prompt_cut:
                order.embeddings.note_cut()
            if prompts := fetched.conditioning(order, rows).prompts:
                fetched.embeddings[rows.start] = order.embeddings.get(
                    caller, self._caller_id, prompts
                )

    def _exchange(
        self,
        caller: Caller,
        rows: slice,
        inputs: Mapping[str, HostArray],
        cargo: Cargo,
        sequence: int,
    ) -> routes.Reply:
        order, model = self._order, self._order.denoising.model
        if not self._outputs:  # Only the trainer's own branches have work.
            return routes.Reply(prep_pb2.Batch(), {})

        def write(message: Any) -> None:
            order.write(message, rows, self._outputs)
            if model:
                message.model.caller_id, message.model.sequence = self._caller_id, sequence

        request = routes.Request(
            order.method, write, inputs, cargo, order.other_bytes(rows), model is not None
        )
        try:
            reply = routes.exchange(caller, request)
        except UnknownImageSet:
            assert order.draw
            write(draw := prep_pb2.DrawRequest())
            raw = order.draw.uploader.upload_and_draw(caller, draw, order.step or 0)
            reply = routes.read_reply(request, raw)
        if model:
            check_same_model(model, reply.batch)
        return reply

    def _derive(self, rows: slice) -> None:
        order, fetched = self._order, self._fetched
        levels = fetched.levels(order, rows)
        size = max(1, _BLOCK_ELEMENTS // math.prod(order.layout.shape[1:]))
        for block in layout.cut(rows.stop - rows.start, size):
            part = slice(rows.start + block.start, rows.start + block.stop)
            given = fetched.operands(order, part)
            made = deriving.derive(order, NUMPY, levels[block], given, self._derived)
            for name, array in made.items():
                self._place(name, array, part)

    def _place(self, name: str, array: HostArray, part: slice | tuple[slice, ...]) -> None:
        order, tensors = self._order, self._fetched.tensors
        if name not in tensors:  # Of two threads that get here, the first one's array stays.
            shape = (
                order.inputs[name].shape if name in order.inputs else order.layout.shape_of(name)
            )
            tensors.setdefault(name, self._connection.recycler.empty(shape, array.dtype))
        tensors[name][part] = array


def _fill(name: str, place: HostArray, values: Sized) -> None:
    if len(values) != len(place):
        raise Error(f"the server's reply has {len(values)} {name} for {len(place)} samples")
    place[...] = codec.read_numbers(values)
