"""Halves a stream's traffic on the wire, by computing some tensors in the client.

The client has the images already. Given the noise and the source's prediction, it applies the same
formulas as the server does, and gets x_t, the target and source_x0_hat with the same bits.
"""

from collections.abc import Set

from ddpm_prep._batches.fetched import Fetched
from ddpm_prep._batches.request import BatchRequest
from ddpm_prep._core import dtypes, formulas
from ddpm_prep._core.formulas import Tensors
from ddpm_prep._core.schedules.levels import Levels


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


def derive(request: BatchRequest, fetched: Fetched, levels: Levels, names: Set[str]) -> Tensors:
    """The named tensors, for samples that have all that `split` fetches."""
    working, prediction_type = request.layout.working, request.denoising.prediction_type
    given, scales = fetched.tensors, levels.scales(working)
    images = given["latents"] if request.layout.encodes else fetched.images(request)
    x0 = dtypes.widen_images(images, working)
    noise = dtypes.cast(given["noise" if "noise" in given else "target"], working)

    made = {"x_t": formulas.add_noise(x0, noise, *scales)}
    if "source_x0_hat" in names:
        reconstruct = formulas.RECONSTRUCT[prediction_type]
        made["source_x0_hat"] = reconstruct(made["x_t"], given["source_prediction"], *scales)
    if "target" in names and prediction_type in formulas.TARGET:
        made["target"] = formulas.TARGET[prediction_type](x0, noise, *scales)
    elif "target" in names:
        made["target"] = noise if formulas.TARGET_INPUT[prediction_type] == "noise" else x0
    return {name: made[name] for name in names}
