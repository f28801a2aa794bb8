"""Turns each item of `prepare_each` into the `prepare` call that it stands for."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from typing import Any

from ddpm_prep._batches.request import BatchRequest
from ddpm_prep._client.arguments import Arguments, read_request
from ddpm_prep._client.catalog import Catalog
from ddpm_prep._core import arrays, rules
from ddpm_prep._core.denoising import Denoising
from ddpm_prep._streams.ranks import StepHistory
from ddpm_prep.errors import InvalidInput

# docs/seeds.md specifies the positions, so these never change.
MAX_BATCH_SIZE = 2**16
_STEPS_A_RANK = 2**31

_OF_THE_STREAM = {"seed", "batch_size", "rank", "world_size"}
_KEYWORDS = {field.name for field in fields(Arguments)} - _OF_THE_STREAM - {"x_t", "step"}


class ItemReader:
    """Joins the keywords that are `fixed` for a stream with those that `arguments` gives."""

    def __init__(
        self,
        catalog: Catalog,
        arguments: Callable[[Any], Mapping[str, Any]] | None,
        fixed: Mapping[str, Any],
        seed: int | None,
        batch_size: int,
        rank: int,
    ) -> None:
        if not (arguments is None or callable(arguments)):
            raise InvalidInput(
                f"arguments is a {type(arguments).__name__}; it must be a function of an item"
            )
        _check("prepare_each was given", fixed)
        self._catalog, self._arguments = catalog, arguments
        self._first_step = rank * _STEPS_A_RANK
        # An iterator of outputs or prompts would serve the first item alone.
        self._fixed = {k: list(v) if isinstance(v, Iterator) else v for k, v in fixed.items()}
        self._fixed |= {"seed": seed, "batch_size": batch_size, "rank": 0, "world_size": 1}

        model, _ = catalog.model(fixed.get("source"))
        denoising = Denoising.read(fixed.get("schedule"), fixed.get("prediction_type"), model)
        schedule, weights = denoising.schedule, fixed.get("timestep_weights")
        is_weighted = schedule is not None and weights is not None
        self.identity: dict[str, Any] = {
            "seed": seed,
            "batch_size": batch_size,
            "schedule": schedule.fingerprint if schedule else None,
            "prediction_type": denoising.prediction_type,
            "timestep_weights": (
                denoising.choices(weights=weights).fingerprint if is_weighted else None
            ),
            "timestep_range": _bounds(fixed.get("timestep_range")),
            "source_fingerprint": model.full_fingerprint if model else None,
        }

    def arguments(self, item: Any) -> Mapping[str, Any]:
        if self._arguments is None:
            parts = item if isinstance(item, list | tuple) else ()
            if isinstance(item, Mapping) or any(getattr(p, "ndim", 0) == 4 for p in parts):
                raise InvalidInput(
                    f"the item is a {type(item).__name__}, not a batch of images; say where they "
                    'are, as in arguments=lambda item: {"images": item[0]}'
                )
            return self._fixed | {"images": item}
        varying = self._arguments(item)
        if not isinstance(varying, Mapping):
            raise InvalidInput(
                f"arguments returned a {type(varying).__name__}; it must return a dict of "
                "prepare's keywords"
            )
        _check("arguments returned", varying)
        given = self._fixed | dict(varying)
        if given.get("images") is None:
            raise InvalidInput(f"arguments returned {sorted(varying)}; it must give images")
        return given

    def request(self, arguments: Mapping[str, Any], step: int) -> BatchRequest:
        step = self._first_step + rules.integer("step", step, 0, _STEPS_A_RANK - 1)
        given = Arguments(**arguments, step=step)
        return read_request(given, self._catalog, StepHistory()).snapshot()


def _bounds(timestep_range: Any) -> list[int] | None:
    """A range as a saved state has it. `read_request` refuses one that is not (start, stop)."""
    if isinstance(timestep_range, range):
        return [timestep_range.start, timestep_range.stop]
    if not isinstance(timestep_range, tuple | list):
        return None
    return [rules.integer("a bound of timestep_range", bound) for bound in timestep_range]


def _check(origin: str, keywords: Mapping[str, Any]) -> None:
    for name in keywords:
        if name == "step":
            raise InvalidInput(
                f"{origin} step, which the stream counts itself; to resume, use load_state_dict"
            )
        if name in _OF_THE_STREAM:
            raise InvalidInput(f"{origin} {name}, which cannot vary; pass it to prepare_each")
        if name not in _KEYWORDS:
            raise InvalidInput(
                f"{origin} {rules.brief(name)}, which is no keyword of prepare; "
                f"those that it can take are {', '.join(sorted(_KEYWORDS))}"
            )
    conditions = keywords.get("conditions")
    trained = {"adapted": keywords.get("adapted")}
    if isinstance(conditions, Mapping):
        trained |= {f"conditions[{name!r}]": rows for name, rows in conditions.items()}
    for name, value in trained.items():
        value = arrays.unwrap(value)
        if arrays.kind_of(value).needs_gradient(value):
            raise InvalidInput(
                f"{name} has a gradient, but items are read ahead of the optimizer, so it would "
                "be stale; compute it in the loop from batch.item, and give the source a "
                "detached copy in source_conditions if it needs one"
            )
