"""The tensors that a recording leaves out, since the protocol's formulas give them to the bit."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from ddpm_prep._batches.noising import Noising
from ddpm_prep._core import dtypes, formulas
from ddpm_prep._core.formulas import HostArray, Tensors
from ddpm_prep._recordings.steps import RecordedStep, same_bits

# Each is made only of tensors that are stored, or that come before it.
_DERIVABLE = ("target", "x_t", "source_x0_hat", "adapted_x0_hat")


def find(step: RecordedStep) -> list[str]:
    """The tensors that come out the same when they are derived. Each is tried."""
    noising, tensors, names = step.noising(), step.tensors, []
    for name in _DERIVABLE:
        with suppress(KeyError):  # The batch lacks it, or something that it is made of.
            if same_bits(tensors[name], _derive(noising, tensors, name)):
                names.append(name)
    return names


def add(noising: Noising, tensors: Tensors, names: Iterable[str]) -> None:
    for name in sorted(names, key=_DERIVABLE.index):
        tensors[name] = _derive(noising, tensors, name)


def _derive(noising: Noising, tensors: Tensors, name: str) -> HostArray:
    layout, prediction_type = noising.layout, noising.denoising.prediction_type
    target_is = formulas.TARGET_INPUT.get(prediction_type)

    def wide(name: str) -> HostArray:
        return dtypes.widen_images(tensors[name], layout.working)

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
