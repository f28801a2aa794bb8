"""A prepared batch, as the trainer sees it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ddpm_prep._batches.noising import Noising
from ddpm_prep._core import arrays, families
from ddpm_prep._core.dtypes import FLOAT64
from ddpm_prep._core.formulas import Array, HostArray, PredictionType
from ddpm_prep._core.schedules.levels import Levels
from ddpm_prep._core.schedules.schedule import Schedule
from ddpm_prep.errors import InvalidInput, MissingOutput


class Held(NamedTuple):
    """Makes a tensor from an array that the trainer holds, such as float pixels from uint8."""

    load: Callable[[], HostArray]
    export: Callable[[HostArray], Array]

    def __call__(self) -> Array:
        return self.export(self.load())


def _tensor(name: str, needs: str = "") -> Any:
    """A tensor attribute, which says how to get it if it is missing."""

    def get(batch: Batch) -> Array:
        if name not in batch._tensors:
            raise MissingOutput(
                f"this batch has no {name}; ask for it with outputs=[..., {name!r}]{needs}"
            )
        return batch._get(name)

    def put(batch: Batch, tensor: Array) -> None:
        batch._tensors[name] = tensor

    return property(get, put)


class Batch:
    """Tensors of shape [batch, channels, height, width], and metadata with one row per sample."""

    def __init__(
        self,
        noising: Noising,
        tensors: Mapping[str, Array | Callable[[], Array]],
        conditions: dict[str, Array],
        step: int | None,
    ) -> None:
        """A function in `tensors` makes its tensor when that is first read."""
        self._noising = noising
        self._tensors = dict(tensors)
        self.conditions = conditions
        self.step = step
        self.item: Any = None  # what the trainer's own loader gave

    x_t = _tensor("x_t")
    noise = _tensor("noise", " in prepare or batches")
    target = _tensor("target", " in prepare or batches")
    images = _tensor("images", " in prepare or batches")
    source_prediction = _tensor("source_prediction", " and give source=")
    source_x0_hat = _tensor("source_x0_hat", " and give source=")
    source_pixels = _tensor("source_pixels", " and name a hosted pipeline as source=")
    adapted_prediction = _tensor("adapted_prediction", " and give adapted= to prepare")
    adapted_x0_hat = _tensor(
        "adapted_x0_hat", " and give adapted= to prepare, or call batch.reconstruct(prediction)"
    )

    @property
    def pixels(self) -> Array:
        """The float, flipped pixels that x0 stands for. Without a VAE, that is `images`."""
        if self._noising.layout.pixel_shape is None:
            return self.images
        if "pixels" not in self._tensors and self._noising.layout.encodes:
            raise MissingOutput(
                "this batch has no pixels; a recording of a loader keeps them only if the stream "
                "has outputs=[..., 'pixels']"
            )
        if "pixels" not in self._tensors:
            raise MissingOutput("this batch has no pixels, since it was made from latents")
        return self._get("pixels")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._noising.layout.shape

    @property
    def schedule(self) -> Schedule | None:
        return self._noising.denoising.schedule

    @property
    def prediction_type(self) -> PredictionType:
        return self._noising.denoising.prediction_type

    @cached_property
    def alpha_bar_t(self) -> Array:
        """In float64, so that it can be passed to another call without loss. None in a flow."""
        return self._noising.export(self._noising.levels.alpha_bar_t)

    @cached_property
    def snr(self) -> Array:
        """The signal's power over the noise's, in the working dtype. Infinite without noise."""
        signal_scale, noise_scale = self._noising.levels.scales(FLOAT64)
        with np.errstate(divide="ignore", over="ignore"):
            snr = (signal_scale / noise_scale).ravel() ** 2
            return self._noising.export(snr.astype(self._noising.layout.working))

    @cached_property
    def timesteps(self) -> Array:
        """None if the batch was made from alpha_bar_t."""
        return self._noising.timesteps()

    @property
    def image_indices(self) -> Array:
        """Each sample's row in the image set. None for a batch that came from no set."""
        return self._get("image_indices") if "image_indices" in self._tensors else None

    def predict(self, model: Any, **conditions: Any) -> Array:
        """Call the trainer's denoiser as the source was called, with the batch's conditions.

        Returns the prediction in x_t's shape, with its gradient. `model` may be a diffusers
        denoiser, also inside DDP, PEFT or torch.compile, or any `f(x_t, timesteps, **conditions)`.

        `conditions` take the place of the batch's own, and keep their gradients. Each has one row
        per sample, or is a number that holds for every sample.
        """
        given = {name: self._read_condition(name, rows) for name, rows in conditions.items()}
        return self._noising.predict("model", model, self.x_t, self.conditions | given)

    def decode(self, latents: Any, vae: Any) -> Array:
        """The pixels that scaled latents stand for, by the trainer's VAE, with their gradient."""
        if not isinstance(arrays.kind_of(latents), arrays.TorchKind) or latents.ndim != 4:
            raise InvalidInput("latents must be a torch tensor of [batch, channels, height, width]")
        return families.decode(latents, vae)

    def reconstruct(self, prediction: Any) -> Array:
        """The clean images that `prediction` implies, given this batch's x_t.

        It runs where the prediction lives, keeps its gradient, and does not wait for the device.
        """
        prediction = self._noising.read_prediction("prediction", prediction)
        return self._noising.reconstruct(self.x_t, prediction)

    def to(self, device: Any, non_blocking: bool = False) -> Batch:
        """The batch as torch tensors on `device`, with their gradients. `item` stays as it is.

        A copy to a GPU never blocks; `non_blocking` is there for frameworks that pass it.
        """
        kind = arrays.kind_on(device)
        return self._map(self._noising._replace(kind=kind), kind.adopt)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Batch:
        """A micro-batch. Its tensors are slices of this batch's, as the array library cuts them."""
        try:
            chosen = range(len(self))[rows]
        except (IndexError, TypeError, ValueError):
            chosen = range(0)
        if not (isinstance(chosen, range) and chosen and chosen.step > 0):
            raise InvalidInput(
                f"the index is {rows!r}; it must be a forward slice of integers that holds at "
                f"least one of the {len(self)} samples"
            )
        layout = replace(self._noising.layout, shape=(len(chosen), *self.shape[1:]))
        noising = self._noising._replace(layout=layout, levels=self._noising.levels[rows])
        return self._map(noising, lambda tensor: tensor[rows])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tensors": {name: self._get(name) for name in self._tensors}}

    def __repr__(self) -> str:
        names = ", ".join(sorted(self._tensors))
        return f"Batch(shape={list(self.shape)}, step={self.step}, {self.prediction_type}: {names})"

    def _get(self, name: str) -> Array:
        if callable(make := self._tensors[name]):
            with self._noising.kind.lasting():
                self._tensors[name] = make()
        return self._tensors[name]

    def _read_condition(self, name: str, rows: Any) -> Array:
        if arrays.kind_of(rows) is arrays.NUMPY:
            host = arrays.to_host(name, rows)
            if host.dtype == FLOAT64 and not isinstance(rows, np.ndarray):  # Python's floats
                host = host.astype(self._noising.layout.working)
            rows = np.full(len(self), host) if host.ndim == 0 else host
        if tuple(rows.shape[:1]) != (len(self),):
            raise InvalidInput(
                f"{name} has shape {list(rows.shape)} for {len(self)} samples; "
                "it must be a number, or have one row per sample"
            )
        return self._noising.kind.take_in(rows)

    def _map(self, noising: Noising, change: Callable[[Array], Array]) -> Batch:
        """A batch of changed tensors. Those that were not made yet stay so."""

        def changed(name: str) -> Array:
            if callable(self._tensors[name]):
                return lambda: change(self._get(name))
            return change(self._tensors[name])

        tensors = {name: changed(name) for name in self._tensors}
        conditions = {name: change(rows) for name, rows in self.conditions.items()}
        batch = Batch(noising, tensors, conditions, self.step)
        batch.item = self.item
        return batch


def take_apart(batch: Batch) -> tuple[Noising, dict[str, Array | Callable[[], Array]]]:
    """What a batch was constructed from. A tensor that nobody has read may still be a function."""
    return batch._noising, dict(batch._tensors)


def concatenate(batches: Iterable[Batch]) -> Batch:
    """Several batches as one, for one forward pass. It has the tensors that all of them have.

    Its `item` is the list of theirs, and its `step` theirs if they share one.
    """
    parts = list(batches) if isinstance(batches, Iterable) else []
    if not parts or not all(isinstance(part, Batch) for part in parts):
        raise InvalidInput("concatenate takes a list of at least one Batch")
    first, kind = parts[0], parts[0]._noising.kind
    for number, part in enumerate(parts):
        for (what, its), expected in zip(
            _traits(part).items(), _traits(first).values(), strict=True
        ):
            if its != expected:
                raise InvalidInput(
                    f"batch {number} has {what} {its} but batch 0 has {expected}; they must agree"
                )

    def joined(name: str) -> Array:
        def join() -> Array:
            return kind.concatenate([part._get(name) for part in parts])

        return join if any(callable(part._tensors[name]) for part in parts) else join()

    noising = first._noising._replace(
        layout=replace(first._noising.layout, shape=(sum(map(len, parts)), *first.shape[1:])),
        levels=Levels.concatenate([part._noising.levels for part in parts]),
    )
    names = [name for name in first._tensors if all(name in part._tensors for part in parts)]
    conditions = {n: kind.concatenate([p.conditions[n] for p in parts]) for n in first.conditions}
    step = first.step if all(part.step == first.step for part in parts) else None
    batch = Batch(noising, {name: joined(name) for name in names}, conditions, step)
    batch.item = [part.item for part in parts]
    return batch


def _traits(batch: Batch) -> dict[str, object]:
    """What batches must share to be concatenated."""
    layout, kind = batch._noising.layout, batch._noising.kind
    return {
        "the sample shape": list(batch.shape[1:]),
        "the dtypes": [layout.working.name, layout.result.name],
        "arrays of": kind,
        "the prediction type": batch.prediction_type,
        "the schedule": batch.schedule,
        "the conditions": {name: list(rows.shape[1:]) for name, rows in batch.conditions.items()},
    }
