"""The shapes and types of a message's tensors, and where each would lie in shared memory."""

from __future__ import annotations

import math

from ddpm_prep._core.layout import Forms
from ddpm_prep.v1 import prep_pb2

_ALIGNMENT = 64


class MessageShapes:
    """`inputs` go to the server and `outputs` come back. In a region they lie one after another."""

    def __init__(self, inputs: Forms, outputs: Forms) -> None:
        self.inputs, self.outputs = inputs, outputs
        lengths = {n: math.prod(shape) * dtype.itemsize for n, shape, dtype in inputs + outputs}
        self.nbytes = sum(lengths.values())
        self.input_bytes = sum(lengths[name] for name, _, _ in inputs)

        self.offsets: dict[str, int] = {}
        self.region_bytes = 0
        envelope = prep_pb2.KeepOpenRequest()
        for name, length in lengths.items():
            self.offsets[name] = self.region_bytes
            envelope.spans.add(tensor=name, offset=self.region_bytes, length=length)
            self.region_bytes += math.ceil(length / _ALIGNMENT) * _ALIGNMENT
        self.spans = envelope.SerializeToString()  # a request that tells the server the offsets

    def part(self, count: int, height: int | None = None) -> MessageShapes:
        """The shapes for only `count` samples, and for only `height` of their height if given."""

        def cut(forms: Forms) -> Forms:
            return tuple((n, (count, c, height or h, w), dtype) for n, (_, c, h, w), dtype in forms)

        return MessageShapes(cut(self.inputs), cut(self.outputs))
