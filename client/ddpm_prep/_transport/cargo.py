"""The tensors that one message carries each way, and where they lie in shared memory."""

import math
from functools import lru_cache

from ddpm_prep._core.layout import REMEMBERED, Forms, Layout
from ddpm_prep.v1 import prep_pb2

_ALIGNMENT = 64


class Cargo:
    """`spans` is a serialized KeepOpenRequest that tells the server of `offsets`."""

    def __init__(self, inputs: Forms, outputs: Forms) -> None:
        self.inputs, self.outputs = inputs, outputs
        lengths = {n: math.prod(shape) * dtype.itemsize for n, shape, dtype in inputs + outputs}
        self.nbytes = sum(lengths.values())
        self.input_bytes = sum(lengths[name] for name, _, _ in inputs)
        self.offsets: dict[str, int] = {}
        self.region_bytes, envelope = 0, prep_pb2.KeepOpenRequest()
        for name, length in lengths.items():
            self.offsets[name] = self.region_bytes
            envelope.spans.add(tensor=name, offset=self.region_bytes, length=length)
            self.region_bytes += -(-length // _ALIGNMENT) * _ALIGNMENT
        self.spans = envelope.SerializeToString()


@lru_cache(REMEMBERED)
def cargo_of(
    inputs: Forms, layout: Layout, outputs: frozenset[str], count: int, height: int | None = None
) -> Cargo:
    """For `count` samples of a batch, or for `height` lines of them."""

    def cut(forms: Forms) -> Forms:
        return tuple(
            (name, (count, c, height or h, w), dtype) for name, (_, c, h, w), dtype in forms
        )

    results = tuple((name, layout.shape_of(name), layout.result) for name in outputs)
    return Cargo(cut(inputs), cut(results))
