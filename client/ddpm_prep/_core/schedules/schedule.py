"""Noise schedules, in float64. Each is a table of T entries, least noisy first."""

from __future__ import annotations

import hashlib
import math
import numbers
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ddpm_prep._core import rules
from ddpm_prep._core.dtypes import FLOAT64, INT64
from ddpm_prep._core.formulas import HostArray, PredictionType
from ddpm_prep._core.schedules import curves, diffusers_config
from ddpm_prep._core.schedules.levels import Levels, PerSample
from ddpm_prep.errors import InvalidInput


@dataclass(frozen=True, eq=False, repr=False)
class Schedule:
    """A table of betas, and what a denoiser trained on it predicts. Immutable.

    Timesteps run from 0 to T-1, and alpha_bar[0] = 1 - beta[0].
    """

    betas: HostArray
    prediction_type: PredictionType = "epsilon"
    alpha_bar: HostArray = field(init=False)

    _PREDICTS: ClassVar[tuple[PredictionType, ...]] = ("epsilon", "v_prediction", "sample")

    def __post_init__(self) -> None:
        betas = curves.checked("betas", self.betas)
        self.check_predicts(rules.prediction_type(self.prediction_type))
        for name, table in ("betas", betas), ("alpha_bar", np.cumprod(1 - betas)):
            object.__setattr__(self, name, np.frombuffer(table.tobytes()))  # read-only for good

    @classmethod
    def from_betas(
        cls,
        betas: Any,
        *,
        prediction_type: PredictionType = "epsilon",
        zero_terminal_snr: bool = False,
    ) -> Schedule:
        """Any table. `zero_terminal_snr` rescales it so that the last step is pure noise."""
        schedule = cls(betas, prediction_type)
        if zero_terminal_snr:
            return cls(curves.zero_terminal_snr(schedule.alpha_bar), prediction_type)
        return schedule

    @classmethod
    def linear(
        cls,
        beta_start: float = 1e-4,
        beta_end: float = 0.02,
        num_timesteps: int = 1000,
        **options: Any,
    ) -> Schedule:
        """Evenly spaced betas, as in DDPM. `options` are those of `from_betas`."""
        return cls.from_betas(curves.linear(beta_start, beta_end, num_timesteps), **options)

    @classmethod
    def scaled_linear(
        cls,
        beta_start: float = 0.00085,
        beta_end: float = 0.012,
        num_timesteps: int = 1000,
        **options: Any,
    ) -> Schedule:
        """Evenly spaced roots of betas, as in Stable Diffusion. CompVis calls this "linear"."""
        return cls.from_betas(curves.scaled_linear(beta_start, beta_end, num_timesteps), **options)

    @classmethod
    def cosine(cls, num_timesteps: int = 1000, **options: Any) -> Schedule:
        """The schedule of Improved DDPM, which diffusers calls squaredcos_cap_v2."""
        return cls.from_betas(curves.discretised(curves.cosine, num_timesteps), **options)

    @staticmethod
    def flow(steps: int = 1000, shift: float = 1.0) -> Schedule:
        """Flow matching, as in SD3 and Flux. A larger `shift` moves the entries toward noise."""
        return FlowSchedule(steps, shift)

    @classmethod
    def from_diffusers(cls, scheduler_or_config: Mapping[str, Any] | Any) -> Schedule:
        """The training schedule of a diffusers scheduler or its config, recomputed in float64."""
        of_pipeline = getattr(scheduler_or_config, "scheduler", scheduler_or_config)
        if shift := diffusers_config.flow_shift(of_pipeline):
            return cls.flow(shift=shift)
        return cls(*diffusers_config.read(of_pipeline))

    @property
    def times(self) -> HostArray:
        """Each entry's timestep, which is what a model is given."""
        return np.arange(len(self))

    def levels(self, timesteps: PerSample) -> Levels:
        """What timesteps mean. All else works from the two scales and the time."""
        last = len(self) - 1
        timesteps.require(
            lambda t: (t >= 0) & (t <= last) & (t % 1 == 0),
            f"it must be an integer from 0 to {last}",
        )
        entries = timesteps.values.astype(INT64)
        return Levels(entries, self.alpha_bar[entries])

    def logit_normal_weights(self, mean: float = 0, std: float = 1) -> HostArray:
        """`timestep_weights` that draw as diffusers' SD3 and Flux trainers do with these values.

        They draw u = sigmoid(normal(mean, std)), and take entry u * T counted from the noisiest.
        So a larger mean gives less noise.
        """
        for name, value, low in ("mean", mean, -math.inf), ("std", std, 0):
            if not (isinstance(value, numbers.Real) and low < value < math.inf):
                rule = "a positive number" if low == 0 else "a finite number"
                raise InvalidInput(f"{name} is {rules.brief(value)}; it must be {rule}")
        normal, count = statistics.NormalDist(float(mean), float(std)), len(self)
        below = [normal.cdf(math.log(edge / (count - edge))) for edge in range(1, count)]
        return np.diff([0.0, *below, 1.0])[::-1].copy()

    def agrees_with(self, other: Schedule) -> bool:
        """Whether the noise levels are the same, but for a table that was computed in float32."""
        return type(other) is type(self) and curves.agree(self.alpha_bar, other.alpha_bar)

    def check_predicts(self, prediction_type: PredictionType) -> None:
        if prediction_type not in self._PREDICTS:
            raise InvalidInput(
                f"prediction_type is {prediction_type}; Schedule.flow() and flow_prediction go "
                "only with each other"
            )

    @cached_property
    def fingerprint(self) -> str:
        """Names the betas at float32 precision, where every machine's cos and exp agree."""
        return hashlib.sha256(self.betas.astype("<f4").tobytes()).hexdigest()[:16]

    @property
    def _arguments(self) -> tuple[Any, ...]:
        """What the constructor makes this schedule from."""
        return self.betas, self.prediction_type

    def __len__(self) -> int:
        return len(self.betas)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and all(
            map(np.array_equal, self._arguments, other._arguments)
        )

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def __repr__(self) -> str:
        return (
            f"Schedule({len(self)} betas from {self.betas[0]:.6g} to {self.betas[-1]:.6g}, "
            f"last alpha_bar {self.alpha_bar[-1]:.6g}, {self.prediction_type})"
        )


class FlowSchedule(Schedule):
    """x_t = (1 - sigma) * x0 + sigma * noise, at the timestep 1000 * sigma. It has no betas."""

    SPAN = 1000
    _PREDICTS = ("flow_prediction",)
    steps: int
    shift: float

    def __init__(self, steps: int, shift: float) -> None:
        if not (isinstance(shift, numbers.Real) and 1e-3 <= shift <= 1e3):
            raise InvalidInput(f"shift is {rules.brief(shift)}; it must be from 0.001 to 1000")
        steps = rules.integer("steps", steps, 1, 1 << 20)
        vars(self).update(steps=steps, shift=float(shift), prediction_type="flow_prediction")

    @property
    def betas(self) -> HostArray:
        raise AttributeError(f"{self} has no betas; a flow's sigmas are its times / {self.SPAN}")

    @property
    def alpha_bar(self) -> HostArray:
        raise AttributeError(
            f"{self} has no alpha_bar; a flow's sigmas are its times / {self.SPAN}"
        )

    @cached_property
    def times(self) -> HostArray:
        """Rounded to float32, so that they pass through any trainer unchanged."""
        sigma = self.shifted(np.arange(1, self.steps + 1) / self.steps, self.shift)
        return np.frombuffer((self.SPAN * sigma).astype(np.float32).astype(FLOAT64).tobytes())

    @staticmethod
    def shifted(sigma: HostArray, shift: float) -> HostArray:
        """The timestep shift of SD3 (Esser et al., 2024). 1 / shift undoes it."""
        return shift * sigma / (1 + (shift - 1) * sigma)

    def levels(self, timesteps: PerSample) -> Levels:
        timesteps.require(
            lambda t: (t >= 0) & (t <= self.SPAN), f"it must be from 0 to {self.SPAN}"
        )
        return Levels(timesteps.values, None, timesteps.values / self.SPAN)

    def agrees_with(self, other: Schedule) -> bool:
        """A timestep means the same on every flow: the table only says which are drawn."""
        return isinstance(other, FlowSchedule)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(b"flow" + self.times.astype("<f4").tobytes()).hexdigest()[:16]

    @property
    def _arguments(self) -> tuple[Any, ...]:
        return self.steps, self.shift

    def __len__(self) -> int:
        return self.steps

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"cannot set {name}: a schedule is immutable")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"cannot delete {name}: a schedule is immutable")

    def __repr__(self) -> str:
        return f"Schedule.flow(steps={self.steps}, shift={self.shift:g})"
