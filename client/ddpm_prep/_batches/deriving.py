"""What a stream need not send over the wire, since the trainer can derive it to the bit."""

from collections.abc import Mapping, Set

import numpy as np

from ddpm_prep._batches.order import Order
from ddpm_prep._core import formulas
from ddpm_prep._core.arrays import Kind, TorchKind
from ddpm_prep._core.formulas import Array
from ddpm_prep._core.schedules.levels import Levels

_DERIVABLE = {"x_t", "target", "source_x0_hat"}


def split(order: Order) -> tuple[frozenset[str], Set[str]]:
    """The tensors to fetch, and those to derive from them."""
    # Narrowed noise would give another x_t, and two half tensors are no more than one of float32.
    hosted, narrows = order.denoising.model is not None, order.layout.result != order.layout.working
    derived = order.remote & (_DERIVABLE if hosted else _DERIVABLE - {"source_x0_hat"})
    noise_is_target = formulas.TARGET_INPUT.get(order.denoising.prediction_type) == "noise"
    if noise_is_target and "noise" not in order.remote:
        derived -= {"target"}
    fetched = set(order.remote - derived)
    if order.seed and "target" not in fetched:
        fetched.add("noise")
    if "source_x0_hat" in derived:
        fetched.add("source_prediction")
    # With nothing to fetch, no server would check the inputs.
    return (order.remote, set()) if narrows or not fetched else (frozenset(fetched), derived)


def on_device(kind: Kind) -> bool:
    """CUDA rounds each of these operations as the CPU does, which other devices do not promise."""
    return isinstance(kind, TorchKind) and kind.device.type == "cuda"


def derive(
    order: Order, kind: Kind, levels: Levels, given: Mapping[str, Array], names: Set[str]
) -> dict[str, Array]:
    """`given` has x0 as `images`, and the tensors that `split` fetches, all of this kind."""
    working, prediction_type = order.layout.working, order.denoising.prediction_type
    x0, noise = (
        kind.cast(given["images"], working),
        kind.cast(given["noise" if "noise" in given else "target"], working),
    )
    if "uint8" in str(given["images"].dtype):
        # As arrays, or CUDA would multiply by a reciprocal.
        constants = (np.array(value, working) for value in (formulas.PIXEL_SCALE, 1))
        x0 = formulas.from_pixels(x0, *map(kind.from_host, constants))
    scales = [kind.from_host(scale) for scale in levels.scales(working)]
    made = {"x_t": formulas.add_noise(x0, noise, *scales)}
    if "source_x0_hat" in names:
        reconstruct = formulas.RECONSTRUCT[prediction_type]
        made["source_x0_hat"] = reconstruct(made["x_t"], given["source_prediction"], *scales)
    if "target" in names and prediction_type in formulas.TARGET:
        made["target"] = formulas.TARGET[prediction_type](x0, noise, *scales)
    elif "target" in names:
        made["target"] = kind.copy(
            noise if formulas.TARGET_INPUT[prediction_type] == "noise" else x0
        )
    return {name: made[name] for name in names}
