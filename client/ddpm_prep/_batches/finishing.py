"""Makes a Batch of what was fetched. This alone touches the trainer's device and its models."""

from collections.abc import Set
from functools import partial

import numpy as np

from ddpm_prep._batches import branches, deriving
from ddpm_prep._batches.batch import Batch, Held
from ddpm_prep._batches.noising import Noising
from ddpm_prep._batches.order import Order
from ddpm_prep._core import dtypes, formulas
from ddpm_prep._core.conditioning import Conditioning
from ddpm_prep._core.formulas import Array, HostArray, Tensors
from ddpm_prep._core.schedules.levels import Levels
from ddpm_prep.errors import InvalidInput

_ALL = slice(None)
_OPERANDS = ("noise", "target", "source_prediction")


class Fetched:
    """An order's inputs as they were sent, and all that came back."""

    def __init__(self, count: int) -> None:
        self.tensors: Tensors = {}
        self.timesteps: HostArray = np.empty(count)
        self.indices: HostArray = np.empty(count, np.int64)
        self.flipped: HostArray = np.empty(count, np.bool_)
        self.embeddings: dict[int, list[Tensors]] = {}  # each sample's, by its piece's first row

    def levels(self, order: Order, rows: slice) -> Levels:
        if order.levels:
            return order.levels if rows is _ALL else order.levels[rows]
        return order.denoising.levels(len(self.timesteps[rows]), None, self.timesteps[rows])

    def conditioning(self, order: Order, rows: slice) -> Conditioning:
        if order.draw:
            return order.draw.uploader.image_set.for_trainer[self.indices[rows]]
        return (
            order.for_trainer if rows is _ALL else Conditioning({}, order.for_trainer.prompts)[rows]
        )

    def pictures(self, order: Order, rows: slice) -> HostArray:
        """The trainer's own images: x0, or the pixels that the server encoded."""
        if order.draw:
            return order.draw.uploader.image_set.gather(self.indices[rows], self.flipped[rows])
        return self.tensors["images"][rows]

    def operands(self, order: Order, rows: slice) -> Tensors:
        """What `derive` works from."""
        given = {name: self.tensors[name][rows] for name in _OPERANDS if name in self.tensors}
        x0 = self.tensors["latents"][rows] if order.layout.encodes else self.pictures(order, rows)
        return given | {"images": x0}


def finish(order: Order, fetched: Fetched, derived: Set[str]) -> Batch:
    kind = order.kind
    noising = Noising(order.denoising, fetched.levels(order, _ALL), order.layout, kind)
    tensors = _held(order, fetched, noising)
    for name in order.layout.outputs.intersection(tensors):
        tensors[name] = tensors[name]()
    for name in order.remote.intersection(fetched.tensors):
        tensors["images" if name == "latents" else name] = kind.from_host(fetched.tensors[name])
    if derived and deriving.on_device(kind):
        moved = {name: tensor for name, tensor in tensors.items() if name in order.remote}
        given = {  # An input may still lie in its message, read-only.
            name: moved[name] if name in moved else kind.from_host(np.require(array, None, "W"))
            for name, array in fetched.operands(order, _ALL).items()
        }
        with kind.lasting():
            tensors |= deriving.derive(order, kind, noising.levels, given, derived)

    conditions = _conditions(order, fetched)
    for branch, denoiser in order.local.items():
        x_t = tensors["x_t"]() if callable(tensors["x_t"]) else tensors["x_t"]
        keywords = conditions
        if branch == "source":
            keywords = {name: kind.take_in(rows) for name, rows in order.for_source.arrays.items()}
        tensors |= branches.run(noising, branch, denoiser, x_t, keywords)
    return Batch(noising, tensors, conditions, order.step)


def _conditions(order: Order, fetched: Fetched) -> dict[str, Array]:
    given = dict(fetched.conditioning(order, _ALL).arrays)
    if model := order.denoising.model:
        given = model.default_conditions(order.layout.shape) | given
    if order.embeddings:
        order.embeddings.warn_if_cut()
        samples = [each for row in sorted(fetched.embeddings) for each in fetched.embeddings[row]]
        for name in samples[0] if samples else ():
            if name in given:
                raise InvalidInput(
                    f"conditions has {name!r}, which prompts gives too; give only one"
                )
            given[name] = np.concatenate([sample[name] for sample in samples])
    if not given:
        return {}
    with order.kind.lasting():
        return {name: order.kind.take_in(rows) for name, rows in given.items()}


def _held(order: Order, fetched: Fetched, noising: Noising) -> dict[str, Array]:
    """A function for each tensor that the trainer has without the server."""
    held: dict[str, Array] = {
        name: Held(fetched.tensors[name].view, partial(_export, noising, name))
        for name in order.inputs
    }
    if order.draw:
        images = order.draw.uploader.image_set
        gather = partial(images.gather, fetched.indices, fetched.flipped)
        held["images"] = Held(gather, partial(_export, noising, "images"))
        held["image_indices"] = partial(noising.export, fetched.indices)
    if order.layout.encodes:
        held["pixels"] = held.pop("images")
    if (target := formulas.TARGET_INPUT.get(order.denoising.prediction_type)) in held:
        held["target"] = held[target]
    return held


def _export(noising: Noising, name: str, array: HostArray) -> Array:
    layout = noising.layout
    if name == "images":
        array = dtypes.widen_images(array, layout.working)
    if name.endswith("prediction") and array.dtype != layout.result:
        array = dtypes.cast(array, layout.working)  # Rounded, it would give another x0_hat.
    elif name != "x_t":
        array = dtypes.cast(array, layout.result)
    return noising.export(array)
