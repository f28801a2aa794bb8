"""Reads the arguments of `prepare` and `reconstruct` into a request."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from ddpm_prep._batches import branches
from ddpm_prep._batches.request import BatchRequest
from ddpm_prep._client.catalog import Catalog
from ddpm_prep._core import arrays, dtypes, formulas, layout, rules
from ddpm_prep._core.conditioning import UNCONDITIONED, Conditioning, read_conditions, read_prompts
from ddpm_prep._core.denoising import Denoising, Seed
from ddpm_prep._core.dtypes import FLOAT64, DType
from ddpm_prep._core.formulas import Array, PredictionType, Tensors
from ddpm_prep._core.info import ModelInfo
from ddpm_prep._core.layout import Layout
from ddpm_prep._core.schedules.schedule import Schedule
from ddpm_prep._streams.ranks import StepHistory, find_share
from ddpm_prep.errors import InvalidInput


@dataclass(slots=True)
class Arguments:
    """`Client.prepare` describes each. `reconstruct` gives `x_t` in place of `images`."""

    images: Any = None
    x_t: Any = None
    noise: Any = None
    seed: int | None = None
    step: int = 0
    batch_size: int | None = None
    rank: int | None = None
    world_size: int | None = None
    alpha_bar_t: Any = None
    timesteps: Any = None
    timestep_weights: Any = None
    timestep_range: Sequence[int] | None = None
    schedule: Schedule | None = None
    source: Any = None
    adapted: Any = None
    prediction_type: str | None = None
    conditions: Mapping[str, Any] | None = None
    source_conditions: Mapping[str, Any] | None = None
    prompts: Any = None
    source_prompts: Any = None
    outputs: Iterable[str] | None = None
    dtype: Any = None
    device: Any = None


def read_request(given: Arguments, catalog: Catalog, history: StepHistory) -> BatchRequest:
    name, batch = ("images", given.images) if given.x_t is None else ("x_t", given.x_t)
    inputs = {name: catalog.read_batch(name, batch)}
    count, seed = len(inputs[name]), None
    if name == "images":
        rules.check_noise_or_seed(given.noise is not None, given.seed is not None)
        seed = _read_seed(given, count, history)
    model, embeddings = catalog.model(given.source)
    denoising = Denoising.read(given.schedule, given.prediction_type, model)
    if given.noise is not None:
        inputs["noise"] = arrays.to_host_samples("noise", given.noise)
    predictions, local = _sort_branches(None if model else given.source, given.adapted)
    inputs |= predictions
    chosen, remote = choose_layout(
        layout.forms(inputs),
        model,
        denoising.prediction_type,
        seed is not None,
        layout.read_outputs(given.outputs),
        None if given.dtype is None else dtypes.float_dtype(given.dtype),
        tuple(local),
        any(map(_is_float64_tensor, local.values())),
    )
    for name, prediction in predictions.items():
        inputs[name] = rules.mean_channels(name.partition("_")[0], prediction, chosen.shape)

    levels = weights = entries = None
    draws = seed is not None and given.alpha_bar_t is None and given.timesteps is None
    if draws:
        choices = denoising.choices(*start_and_stop(given.timestep_range), given.timestep_weights)
        weights = choices.weights
        entries = None if given.timestep_range is None else choices.entries
    else:
        rules.check_nothing_to_draw(
            timestep_weights=given.timestep_weights is not None,
            timestep_range=given.timestep_range is not None,
        )
        levels = denoising.levels(count, given.alpha_bar_t, given.timesteps)

    for_trainer, for_source = _read_conditioning(given, denoising, count)
    return BatchRequest(
        denoising=denoising,
        layout=chosen,
        kind=arrays.kind_of(batch) if given.device is None else arrays.kind_on(given.device),
        remote=remote,
        seed=seed,
        step=given.step if seed else None,
        embeddings=embeddings,
        inputs=inputs,
        levels=levels,
        timestep_weights=weights,
        timestep_range=entries,
        for_trainer=for_trainer,
        for_source=for_source,
        local=local,
    )


def start_and_stop(timestep_range: Sequence[int] | None) -> tuple[int, int | None]:
    if timestep_range is None:
        return 0, None
    if isinstance(timestep_range, range) and timestep_range.step == 1:
        return timestep_range.start, timestep_range.stop
    if not isinstance(timestep_range, tuple | list) or len(timestep_range) != 2:
        raise InvalidInput(
            f"timestep_range is {rules.brief(timestep_range)}; it must be (start, stop)"
        )
    start, stop = (rules.integer("a bound of timestep_range", bound) for bound in timestep_range)
    return start, stop


@lru_cache(layout.CACHED_LAYOUTS)
def choose_layout(
    inputs: layout.Forms,
    model: ModelInfo | None,
    prediction_type: PredictionType,
    seeded: bool,
    outputs: tuple[str, ...] | None,
    asked: DType | None,
    local: tuple[str, ...] = (),
    has_local_float64: bool = False,
) -> tuple[Layout, frozenset[str]]:
    """The layout, and the tensors that have to come from the server."""
    chosen, held = Layout.read(inputs, model, asked), {name for name, _, _ in inputs}
    default, remote = chosen.offer(held, seeded, model)
    if formulas.TARGET_INPUT.get(prediction_type) in held - (
        {"images"} if chosen.encodes else set()
    ):
        held.add("target")
    possible = held | (remote - {"latents"})
    possible |= {f"{branch}_{part}" for branch in local for part in ("prediction", "x0_hat")}
    if chosen.encodes or ("images" in held and not chosen.pixel_shape):
        possible.add("pixels")
    wanted = layout.choose(outputs, default, possible, model)
    lacking = set(wanted & remote - held)
    if "images" in held and (local or not lacking):
        lacking.add("x_t")
    if chosen.encodes:
        lacking.add("latents")
    # A float64 tensor widens the whole call, even one that never travels.
    working = FLOAT64 if has_local_float64 else chosen.working
    return replace(chosen, working=working, outputs=wanted), frozenset(lacking)


def _read_seed(given: Arguments, count: int, history: StepHistory) -> Seed | None:
    if given.seed is None:
        return None
    given.step, key = rules.integer("step", given.step), rules.seed(given.seed)
    if given.batch_size is not None:
        count = rules.integer("batch_size", given.batch_size, count)
    share = find_share(count, given.rank, given.world_size)
    seed = Seed(key, share.first_position(given.step))
    if given.batch_size is None:
        history.check(key, given.step, share)
    history.record(key, given.step, share)
    return seed


def _read_conditioning(
    given: Arguments, denoising: Denoising, count: int
) -> tuple[Conditioning, Conditioning]:
    """Copies for the trainer, which keep any gradient, and for the source."""
    if given.conditions is given.source_conditions is given.prompts is given.source_prompts is None:
        return UNCONDITIONED, UNCONDITIONED
    prompts = read_prompts("prompts", given.prompts, count)
    values, its_own = read_conditions("conditions", given.conditions, count), None
    if given.source_conditions is not None:
        its_own = read_conditions("source_conditions", given.source_conditions, count)
    source_prompts = read_prompts("source_prompts", given.source_prompts, count)
    source = denoising.for_source(Conditioning(values, prompts), its_own, source_prompts)
    own: dict[str, Array] = {}
    for name, rows in (given.conditions or {}).items():
        kind = arrays.kind_of(rows)
        own[name] = kind.copy(rows) if kind.needs_gradient(rows) else values[name].copy()
    copies = {} if given.source is None else {n: rows.copy() for n, rows in source.arrays.items()}
    return Conditioning(own, prompts), Conditioning(copies, source.prompts)


def _sort_branches(source: Any, adapted: Any) -> tuple[Tensors, dict[str, Any]]:
    """The predictions that travel, by field name, and the branches that run in the trainer."""
    predictions, local = {}, {}
    for branch, denoiser in ("source", source), ("adapted", adapted):
        if denoiser is None:
            continue
        if isinstance(denoiser, str):
            raise InvalidInput(f"{branch} is {rules.brief(denoiser)}; only source can name a model")
        denoiser = denoiser if callable(denoiser) else arrays.unwrap(denoiser)
        if branches.is_local(denoiser):
            local[branch] = denoiser
        else:
            predictions[f"{branch}_prediction"] = arrays.to_host_samples(branch, denoiser)
    return predictions, local


def _is_float64_tensor(denoiser: Any) -> bool:
    return not callable(denoiser) and arrays.kind_of(denoiser).is_float64(denoiser)
