"""The tensors that a recording leaves out, since the protocol's formulas give them to the bit."""

from collections.abc import Iterable
from contextlib import suppress

from ddpm_prep._batches.deriving import DERIVABLE, derive
from ddpm_prep._batches.noising import Noising
from ddpm_prep._core.formulas import Tensors
from ddpm_prep._recordings.steps import RecordedStep, same_bits


def find(step: RecordedStep) -> list[str]:
    """The tensors that come out the same when they are derived. Each is tried."""
    noising, tensors, names = step.noising(), step.tensors, []
    for name in DERIVABLE:
        with suppress(KeyError):  # The batch lacks it, or something that it is made of.
            if same_bits(tensors[name], derive(noising, tensors, name)):
                names.append(name)
    return names


def add(noising: Noising, tensors: Tensors, names: Iterable[str]) -> None:
    for name in sorted(names, key=DERIVABLE.index):
        tensors[name] = derive(noising, tensors, name)
