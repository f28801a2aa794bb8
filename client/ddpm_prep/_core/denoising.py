"""What all samples of a call share: the schedule, the prediction type, the model and the seed."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ddpm_prep._core import arrays, rules
from ddpm_prep._core.conditioning import Conditioning, Prompts
from ddpm_prep._core.dtypes import FLOAT64
from ddpm_prep._core.formulas import HostArray, PredictionType
from ddpm_prep._core.info import ModelInfo
from ddpm_prep._core.schedules.levels import Levels, PerSample
from ddpm_prep._core.schedules.schedule import FlowSchedule, Schedule
from ddpm_prep.errors import InvalidInput

# SDXL's and Flux's conditions that have a default, which would hide that they were left out.
_BESIDE_THE_PROMPT = ("time_ids", "guidance")
_NO_SIGNAL = "epsilon prediction cannot recover x0 there, so use v_prediction or sample"


class Seed(NamedTuple):
    """A key of the generator, and the position of a batch's first sample. See docs/seeds.md."""

    key: int
    first_position: int


@dataclass(frozen=True)
class Choices:
    """The entries of a schedule that may be drawn, and perhaps a weight for each of its entries."""

    entries: range
    weights: HostArray | None = None

    @property
    def fingerprint(self) -> str | None:
        """Names the weights at float32 precision, where every machine's exp and log agree."""
        if self.weights is None:
            return None
        relative = (self.weights / self.weights.max()).astype("<f4")
        return hashlib.sha256(relative.tobytes()).hexdigest()[:16]


class Denoising(NamedTuple):
    schedule: Schedule | None
    prediction_type: PredictionType
    model: ModelInfo | None = None

    @classmethod
    def read(
        cls, schedule: Schedule | None, prediction_type: str | None, model: ModelInfo | None = None
    ) -> Denoising:
        """Fill in the defaults, and refuse what contradicts a hosted model's training."""
        if not (schedule is None or isinstance(schedule, Schedule)):
            raise InvalidInput(
                f"schedule is a {type(schedule).__name__}; it must be a ddpm_prep.Schedule, "
                "such as Schedule.linear() or Schedule.from_diffusers(scheduler)"
            )
        chosen = None if prediction_type is None else rules.prediction_type(prediction_type)
        if model is None:
            chosen = chosen or (schedule.prediction_type if schedule else "epsilon")
            if schedule:
                schedule.check_predicts(chosen)
            return cls(schedule, chosen)
        trained_on = model.schedule
        if schedule is not None and not schedule.agrees_with(trained_on):
            raise InvalidInput(
                f"schedule is {schedule} but model {model.name!r} was trained on {trained_on}; "
                "leave schedule out to use the model's"
            )
        chosen = chosen or (schedule or trained_on).prediction_type
        if chosen != trained_on.prediction_type:
            raise InvalidInput(
                f"prediction_type is {chosen} but model {model.name!r} predicts "
                f"{trained_on.prediction_type}"
            )
        # Another flow draws other timesteps, which the model understands just as well.
        return cls(schedule if isinstance(schedule, FlowSchedule) else trained_on, chosen, model)

    def required_schedule(self) -> Schedule:
        if self.schedule is None:
            raise InvalidInput(
                "timesteps need a schedule or a hosted source model; there is no default schedule, "
                "so pass the one that the source was trained on"
            )
        return self.schedule

    def levels(self, count: int, alpha_bar_t: Any, timesteps: Any, first_index: int = 0) -> Levels:
        """Check the levels of `count` samples, which errors number from `first_index`."""
        if alpha_bar_t is not None and self.model:
            raise InvalidInput(
                f"alpha_bar_t was given, but model {self.model.name!r} needs timesteps"
            )
        if alpha_bar_t is not None and self.prediction_type == "flow_prediction":
            raise InvalidInput("alpha_bar_t was given, but a flow has none; give timesteps")
        if alpha_bar_t is not None and timesteps is None:
            given = PerSample("alpha_bar_t", alpha_bar_t, count, first_index)
            given.quoted = given.values
            given.require(lambda value: (value >= 0) & (value <= 1), "it must be from 0 to 1")
            levels = Levels(None, given.values)
        elif timesteps is not None and alpha_bar_t is None:
            given = PerSample("timesteps", timesteps, count, first_index)
            levels = self.required_schedule().levels(given)
        else:
            got = "neither" if timesteps is None else "both"
            raise InvalidInput(f"give exactly one of alpha_bar_t and timesteps; got {got}")
        signal = levels.alpha_bar_t if self.prediction_type == "epsilon" else None
        if signal is not None and np.count_nonzero(signal) < count:
            given.refuse(int(signal.argmin()), f"no signal is left, and {_NO_SIGNAL}")
        return levels

    def choices(self, start: int = 0, stop: int | None = None, weights: Any = None) -> Choices:
        """The entries to draw from. A bad one is refused now, not on the step that draws it."""
        schedule = self.required_schedule()
        stop = len(schedule) if stop is None else stop
        if not 0 <= start < stop <= len(schedule):
            raise InvalidInput(
                f"timestep_range is ({start}, {stop}); "
                f"it must have 0 <= start < stop <= {len(schedule)}"
            )
        last = stop - 1
        if weights is not None:
            weights = _read_weights(weights, len(schedule))
            if not weights[start:stop].any():
                raise InvalidInput(
                    f"timestep_weights is 0 for every entry from {start} to {last}; "
                    "at least one must be positive"
                )
            last = int(weights[:stop].nonzero()[0][-1])
        if self.prediction_type == "epsilon" and schedule.alpha_bar[last] == 0:
            raise InvalidInput(f"schedule has alpha_bar 0 at timestep {last}; {_NO_SIGNAL}")
        return Choices(range(start, stop), weights)

    def check_takes_prompts(self, has_prompts: bool) -> None:
        if has_prompts and not self.model:
            raise InvalidInput("prompts need a hosted source whose text encoders embed them")
        if has_prompts and self.model and not self.model.takes_prompts:
            raise InvalidInput(
                f"prompts were given, but model {self.model.name!r} has no text encoder; "
                "leave them out, or give embeddings as conditions"
            )

    def for_source(
        self,
        trainer: Conditioning,
        conditions: Mapping[str, HostArray] | None,
        prompts: Prompts | None,
    ) -> Conditioning:
        """What the source gets: its own conditions and prompts, or else the trainer's.

        A source with text of its own still gets the trainer's picture size and guidance.
        """
        has_prompts = bool(prompts or trainer.prompts)
        self.check_takes_prompts(has_prompts)
        if conditions is not None and (has_prompts or "encoder_hidden_states" in conditions):
            shared = {n: trainer.arrays[n] for n in _BESIDE_THE_PROMPT if n in trainer.arrays}
            conditions = shared | dict(conditions)
        if self.model and conditions and has_prompts:
            embedded = {*self.model.required_conditions} - {"time_ids"}
            if (both := embedded & conditions.keys()) and prompts:
                raise InvalidInput(
                    f"source_conditions has {min(both)!r}, which source_prompts gives too; "
                    "give only one"
                )
            if both:
                return Conditioning(conditions)
        given = trainer.arrays if conditions is None else conditions
        return Conditioning(given, prompts or trainer.prompts)


def _read_weights(given: Any, length: int) -> HostArray:
    weights: HostArray = arrays.to_host("timestep_weights", given).astype(FLOAT64)
    if weights.shape != (length,):
        raise InvalidInput(
            f"timestep_weights has shape {list(weights.shape)}; it must have one weight for each "
            f"of the schedule's {length} entries"
        )
    valid = np.isfinite(weights) & (weights >= 0)
    if not valid[entry := valid.argmin()]:
        raise InvalidInput(
            f"timestep_weights[{entry}] is {weights[entry]}; each must be finite and at least 0"
        )
    return weights
