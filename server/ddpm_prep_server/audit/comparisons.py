"""The comparisons that a step's tensors allow, each with the mistakes that could spoil it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from ddpm_prep._audit.report import Unchecked
from ddpm_prep._audit.step import Step
from ddpm_prep._core import formulas
from ddpm_prep._core.dtypes import FLOAT32
from ddpm_prep._core.formulas import Array, Formula, HostArray, PredictionType
from ddpm_prep._core.schedules.levels import Levels
from ddpm_prep._core.schedules.schedule import FlowSchedule
from ddpm_prep_server.audit import coefficients, wrong_alpha_bar, wrong_sigma
from ddpm_prep_server.audit.coefficients import Cause
from ddpm_prep_server.audit.recipe import Recipe
from ddpm_prep_server.audit.tolerance import Operand, clean_images, operand
from ddpm_prep_server.audit.verdict import Comparison

_SuspectRecipes = Iterator[tuple[Cause | None, Recipe]]

_FED = ("x_t", "source_x_t", "adapted_x_t")
_UNKNOWN = "mismatch", "the values differ from the protocol's, and no known mistake explains it"
_REVERSED_TARGET = Cause("reversed_flow", "images - noise, not noise - images")
# How a flow that points from the noise to the image is followed to x0.
_REVERSED_STEPS: dict[Cause, Formula] = {
    Cause("reversed_flow", "x_t + sigma * prediction, not x_t - sigma * prediction"): (
        lambda x_t, flow, s, n: x_t + n * flow
    ),
    Cause("reversed_flow", "x_t + (1 - sigma) * prediction, with the image at timestep 1000"): (
        lambda x_t, flow, s, n: x_t + s * flow
    ),
}


class Comparisons:
    """Iterates over what can be compared, and over what cannot for want of a tensor."""

    def __init__(self, step: Step, of_batch: Levels | None) -> None:
        self._step, self._of_batch = step, of_batch
        self._is_flow = step.prediction_type == "flow_prediction"
        self.saved = {
            name: (clean_images if name == "images" else operand)(array)
            for name, array in step.tensors.items()
        }
        # A target that is one of the inputs stands in for it. If it is wrong, x_t will not match.
        self.known = dict(self.saved)
        self._stands_in_for = None
        copied = formulas.TARGET_INPUT.get(step.prediction_type)
        if copied and copied not in self.saved and "target" in self.saved:
            self._stands_in_for = copied
            self.known[copied] = self.saved["target"]
        self._x_t = next((name for name in _FED if name in self.saved), "x_t")

    def __iter__(self) -> Iterator[Comparison | Unchecked]:
        if self._step.saved_alpha_bar_t is not None:
            yield self._alpha_bar(self._step.saved_alpha_bar_t)
        noising = self._noising()
        yield noising
        if self._stands_in_for and isinstance(noising, Comparison):
            yield Unchecked("target", f"it stands in for {self._stands_in_for} in {self._x_t}")
        else:
            yield self._target()
        for branch, other in ("source", "adapted"), ("adapted", "source"):
            if f"{branch}_x_t" != self._x_t:
                yield self._feeding(f"{branch}_x_t")
            yield self._reconstruction(branch, other)

    def _alpha_bar(self, alpha_bar_t: HostArray) -> Comparison:
        saved = operand(alpha_bar_t.reshape(-1, 1, 1, 1))
        one = operand(np.ones_like(saved.values))
        recipe = self._recipe(lambda one, _, signal_scale, __: one * signal_scale**2, one, one)
        suspects = wrong_alpha_bar.in_the_table(self._step.schedule, self._levels)
        return Comparison("alpha_bar_t", saved, recipe, _with_each(recipe, suspects), _UNKNOWN)

    def _noising(self) -> Comparison | Unchecked:
        if gap := self._gap(self._x_t, "images", "noise"):
            return gap
        recipe = self._recipe(formulas.add_noise, self.known["images"], self.known["noise"])

        def suspects() -> _SuspectRecipes:
            yield from self._miscalculated(recipe)
            x0 = recipe.first
            pixels = (x0.values.astype(FLOAT32) + 1) * formulas.PIXEL_SCALE
            error = formulas.PIXEL_SCALE * (x0.relative + x0.absolute)
            cause = Cause("unscaled_pixels", "images noised in 0..255, not -1..1")
            yield cause, replace(recipe, first=replace(x0, values=pixels, absolute=error))

        return Comparison(self._x_t, self.saved[self._x_t], recipe, suspects(), _UNKNOWN)

    def _target(self) -> Comparison | Unchecked:
        recipes: dict[PredictionType, Recipe] = {
            kind: _copy_of(self.saved[name])
            for kind, name in formulas.TARGET_INPUT.items()
            if name in self.saved
        }
        if len(recipes) == 2:
            inputs = self.saved["images"], self.saved["noise"]
            recipes["flow_prediction"] = _unscaled(formulas.flow, *inputs)
            if self._step.levels:
                recipes["v_prediction"] = self._recipe(formulas.velocity, *inputs)
        declared = self._step.prediction_type
        if declared == "v_prediction":
            gap = self._gap("target", "images", "noise")
        else:
            needed = ("images", "noise") if self._is_flow else (formulas.TARGET_INPUT[declared],)
            gap = _needs("target", [name for name in ("target", *needed) if name not in self.saved])
        if gap:
            return gap
        recipe = recipes.pop(declared)

        def suspects() -> _SuspectRecipes:
            for kind, other in recipes.items():
                text = f"the target of {kind}, not of {declared}"
                yield Cause("wrong_prediction_type", text), other
            if self._is_flow:
                yield _REVERSED_TARGET, replace(recipe, first=recipe.second, second=recipe.first)
            if declared == "v_prediction":
                yield from self._miscalculated(recipe)

        return Comparison("target", self.saved["target"], recipe, suspects(), _UNKNOWN)

    def _feeding(self, name: str) -> Comparison | Unchecked:
        if name not in self.saved:
            return Unchecked(name, "not given")
        message = f"it differs from {self._x_t}; both denoisers must be fed the same x_t"
        recipe = _copy_of(self.saved[self._x_t])
        return Comparison(name, self.saved[name], recipe, (), ("different_x_t", message))

    def _reconstruction(self, branch: str, other: str) -> Comparison | Unchecked:
        name, declared = f"{branch}_x0_hat", self._step.prediction_type
        fed = self._fed(branch)
        if gap := self._gap(name, f"{branch}_prediction", fed):
            return gap
        prediction = self.saved[f"{branch}_prediction"]
        recipe = self._recipe(formulas.RECONSTRUCT[declared], self.saved[fed], prediction)

        def suspects() -> _SuspectRecipes:
            if fed != self._x_t:  # If the two differ, that is a finding already.
                yield None, replace(recipe, first=self.saved[self._x_t])
            yield Cause("clipped_x0_hat", "x0_hat clipped to -1..1"), replace(recipe, clipped=True)
            for kind, formula in formulas.RECONSTRUCT.items():
                cause = Cause("wrong_prediction_type", f"{declared} read as {kind}")
                if kind == "sample":
                    cause = Cause("raw_prediction", "the prediction itself, not reconstructed")
                # On a beta schedule the flow's formula is the mistake sigma_space.
                if kind not in (declared, "flow_prediction"):
                    yield cause, replace(recipe, formula=formula)
            if self._is_flow:
                for cause, formula in _REVERSED_STEPS.items():
                    yield cause, replace(recipe, formula=formula)
            if theirs := self.saved.get(f"{other}_prediction"):
                cause = Cause("swapped_branches", f"the reconstruction of {other}_prediction")
                yield cause, replace(recipe, first=self.saved[self._fed(other)], second=theirs)
            if declared != "sample":
                yield from self._miscalculated(recipe)

        return Comparison(name, self.saved[name], recipe, suspects(), _UNKNOWN)

    def _fed(self, branch: str) -> str:
        return f"{branch}_x_t" if f"{branch}_x_t" in self.saved else self._x_t

    def _gap(self, name: str, *inputs: str) -> Unchecked | None:
        """What stands in the way of a formula that makes `name` from `inputs` and the levels."""
        missing = [tensor for tensor in (name, *inputs) if tensor not in self.known]
        if not self._step.levels:
            missing.append("timesteps" if self._is_flow else "alpha_bar_t or timesteps")
        return _needs(name, missing)

    @property
    def _levels(self) -> Levels:
        assert self._step.levels
        return self._step.levels

    def _recipe(self, formula: Formula, first: Operand, second: Operand) -> Recipe:
        return Recipe(formula, first, second, *coefficients.correct(self._levels))

    def _miscalculated(self, recipe: Recipe) -> _SuspectRecipes:
        """The recipe with each known set of wrong coefficients."""
        schedule, levels = self._step.schedule, self._levels
        if isinstance(schedule, FlowSchedule):
            wrong = wrong_sigma.suspects(schedule, levels)
        else:
            wrong = wrong_alpha_bar.suspects(schedule, levels)
        misplaced = coefficients.misplaced(self._step.shape, levels, self._of_batch or levels)
        return _with_each(recipe, chain(wrong, misplaced))


def _with_each(recipe: Recipe, suspects: coefficients.Suspects) -> _SuspectRecipes:
    for cause, (scales, drifted) in suspects:
        yield cause, replace(recipe, scales=scales, drifted=drifted)


def _needs(name: str, missing: list[str]) -> Unchecked | None:
    if not missing:
        return None
    if name in missing:
        return Unchecked(name, "not given")
    return Unchecked(name, f"needs {' and '.join(missing)}", given=True)


def _unscaled(formula: Formula, first: Operand, second: Operand) -> Recipe:
    """The recipe of a formula that is the same at every noise level."""
    unused = (np.ones((1, 1, 1, 1)),) * 2
    return Recipe(formula, first, second, unused, unused)


def _copy_of(original: Operand) -> Recipe:
    return _unscaled(_first, original, original)


def _first(first: Array, second: Array, signal_scale: Array, noise_scale: Array) -> Array:
    return first
