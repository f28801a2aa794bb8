"""Runs a branch in the trainer: a denoiser that is a callable, or a prediction with a gradient."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from ddpm_prep._batches.freezing import frozen
from ddpm_prep._batches.noising import Noising, module_of
from ddpm_prep._core import arrays, rules
from ddpm_prep._core.formulas import Array


def is_local(denoiser: Any) -> bool:
    return callable(denoiser) or arrays.kind_of(denoiser).needs_gradient(denoiser)


def run(
    noising: Noising, branch: str, denoiser: Any, x_t: Array, conditions: Mapping[str, Array]
) -> dict[str, Array]:
    """The prediction and x0_hat of the "source" or "adapted" branch, by their names in a batch."""
    output = denoiser
    if callable(denoiser):
        with frozen(module_of(denoiser)) if branch == "source" else nullcontext():
            output = noising.predict(branch, denoiser, x_t, conditions)
    prediction = noising.read_prediction(branch, output)
    kind = arrays.kind_of(prediction)
    # A copy, because a compiled model may write its next output into the same memory.
    prediction = kind.copy(kind.detach(prediction) if branch == "source" else prediction)
    with np.errstate(all="ignore"):
        x0_hat = noising.reconstruct(x_t, prediction)
    if kind.known_nonfinite(x0_hat):
        for name, tensor in ("x_t", x_t), (branch, prediction):
            rules.check_finite(name, arrays.to_host(name, tensor))
        result = arrays.to_host(branch, x0_hat)
        row = rules.first_not_finite(result) or 0
        where = f"sample {row} ({noising.levels.describe(row)})"
        raise rules.overflow(f"{branch}_x0_hat", where, result.dtype)
    return {f"{branch}_prediction": prediction, f"{branch}_x0_hat": x0_hat}
