"""Computes tensors in the client, so that they need not be downloaded or recorded.

The client has the images already. Given the noise and the source's prediction, it applies the same
formulas as the server does, and gets x_t, the target and source_x0_hat with the same bits. That
halves a stream's traffic on the wire.
"""

from collections.abc import Set

import numpy as np

from ddpm_prep._batches.noising import Noising
from ddpm_prep._batches.request import BatchRequest
from ddpm_prep._core import dtypes, formulas
from ddpm_prep._core.formulas import HostArray, Tensors

# Each is made only of tensors that are given, or that come before it here.
DERIVABLE = ("target", "x_t", "source_x0_hat", "adapted_x0_hat")


def split(request: BatchRequest) -> tuple[frozenset[str], Set[str]]:
    """The tensors to fetch, and the tensors to derive from those."""
    if request.layout.result != request.layout.working:
        return request.remote, set()  # Rounded noise would give another x_t than the server's.
    derivable = {"x_t", "target"} | ({"source_x0_hat"} if request.denoising.model else set())
    derived = request.remote & derivable
    noise_is_target = formulas.TARGET_INPUT.get(request.denoising.prediction_type) == "noise"
    if noise_is_target and "noise" not in request.remote:
        derived -= {"target"}  # It is fetched in place of the noise.
    fetched = set(request.remote - derived)
    if request.seed and "target" not in fetched:
        fetched.add("noise")
    if "source_x0_hat" in derived:
        fetched.add("source_prediction")
    if not fetched:  # No call would be made, so no server would check the inputs.
        return request.remote, set()
    return frozenset(fetched), derived


def derive(noising: Noising, tensors: Tensors, name: str) -> HostArray:
    """One of DERIVABLE. `tensors` has x0 as "images". Raises KeyError if it lacks an operand."""
    layout, prediction_type = noising.layout, noising.denoising.prediction_type
    target_is = formulas.TARGET_INPUT.get(prediction_type)

    def wide(name: str) -> HostArray:
        widen = dtypes.widen_images if name == "images" else dtypes.cast
        return widen(tensors[name], layout.working)

    if name == "target" and target_is:
        return dtypes.cast(wide(target_is), layout.result).copy()
    if name == "target":
        formula, operands = formulas.TARGET[prediction_type], ("images", "noise")
    elif name == "x_t":
        noise = "target" if target_is == "noise" and "noise" not in tensors else "noise"
        formula, operands = formulas.add_noise, ("images", noise)
    else:
        prediction = name.replace("x0_hat", "prediction")
        formula, operands = formulas.RECONSTRUCT[prediction_type], ("x_t", prediction)
    first, second = map(wide, operands)
    with np.errstate(all="ignore"):
        made = formula(first, second, *noising.levels.scales(layout.working))
    return dtypes.cast(made, layout.result)
