"""Makes a Batch from what was fetched.

This runs in the trainer's thread, and is the only step that touches its device and its models.
"""

from functools import partial

from ddpm_prep._batches import branches
from ddpm_prep._batches.batch import Batch, Held
from ddpm_prep._batches.fetched import Fetched
from ddpm_prep._batches.noising import Noising
from ddpm_prep._batches.request import BatchRequest
from ddpm_prep._core import dtypes, formulas
from ddpm_prep._core.formulas import Array, HostArray
from ddpm_prep.errors import InvalidInput


def finish(request: BatchRequest, fetched: Fetched) -> Batch:
    kind, levels = request.kind, request.levels or fetched.drawn_levels(request)
    noising = Noising(request.denoising, levels, request.layout, kind)
    tensors = _lazy_tensors(request, fetched, noising)
    for name in request.layout.outputs.intersection(tensors):
        tensors[name] = tensors[name]()  # It was asked for, so it is made now.
    for name in request.remote:
        tensors["images" if name == "latents" else name] = kind.from_host(fetched.tensors[name])

    conditions = _conditions(request, fetched)
    for branch, denoiser in request.local.items():
        x_t = tensors["x_t"]() if callable(tensors["x_t"]) else tensors["x_t"]
        keywords = conditions
        if branch == "source":
            keywords = {n: kind.take_in(rows) for n, rows in request.for_source.arrays.items()}
        tensors |= branches.run(noising, branch, denoiser, x_t, keywords)
    return Batch(noising, tensors, conditions, request.step)


def _conditions(request: BatchRequest, fetched: Fetched) -> dict[str, Array]:
    """The trainer's own, the model's defaults for the rest, and the prompts' embeddings."""
    given = fetched.drawn_conditioning(request) if request.draw else request.for_trainer
    arrays, model = dict(given.arrays), request.denoising.model
    if model:
        arrays = model.default_conditions(request.layout.shape) | arrays
    if request.embeddings:
        request.embeddings.warn_if_cut()
    if not (arrays or given.prompts):
        return {}
    with request.kind.lasting():
        conditions = {name: request.kind.take_in(rows) for name, rows in arrays.items()}
        if not (request.embeddings and given.prompts):
            return conditions
        embedded = request.embeddings.stack(given.prompts, fetched.embeddings, request.kind)
    for name in sorted(embedded.keys() & conditions.keys()):
        raise InvalidInput(f"conditions has {name!r}, which prompts gives too; give only one")
    return conditions | embedded


def _lazy_tensors(request: BatchRequest, fetched: Fetched, noising: Noising) -> dict[str, Array]:
    """The tensors that come from the trainer's own arrays. Each is made when it is first read."""
    held: dict[str, Array] = {
        name: Held(fetched.tensors[name].view, partial(_export, noising, name))
        for name in request.inputs
    }
    if request.draw:
        image_set = request.draw.uploader.image_set
        gather = partial(image_set.gather, fetched.image_indices, fetched.flipped)
        held["images"] = Held(gather, partial(_export, noising, "images"))
        held["image_indices"] = partial(noising.export, fetched.image_indices)
    if request.layout.encodes:
        held["pixels"] = held.pop("images")
    if (target := formulas.TARGET_INPUT.get(request.denoising.prediction_type)) in held:
        held["target"] = held[target]
    return held


def _export(noising: Noising, name: str, array: HostArray) -> Array:
    """One of the trainer's arrays, in the type and on the device of the batch's other tensors."""
    layout = noising.layout
    if name == "images":
        array = dtypes.widen_images(array, layout.working)
    if name.endswith("prediction") and array.dtype != layout.result:
        # Not the result type: a rounded prediction would no longer match its x0_hat.
        array = dtypes.cast(array, layout.working)
    elif name != "x_t":
        array = dtypes.cast(array, layout.result)
    return noising.export(array)
