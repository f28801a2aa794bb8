"""Runs a model on made-up input, so that it fails or compiles before any caller waits."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ddpm_prep._core.formulas import HostArray, Tensors
from ddpm_prep.errors import InvalidInput
from ddpm_prep_server.models.device import Device
from ddpm_prep_server.models.hosted import HostedModel
from ddpm_prep_server.models.stage import Inputs, Stage
from ddpm_prep_server.telemetry import logs


def warm_up(model: HostedModel, device: Device, compiled: bool) -> None:
    trial: Tensors = {}
    if model.embed:
        stage = replace(model.embed, function=partial(model.embed.function, is_trial=True))
        trial = _run(device, stage, Inputs((np.array(["a photo"], object),)))
        model.learn_embedding(trial)
    with suppress(MemoryError):  # Calls will find a micro-batch that fits, or say that none does.
        conditions = _conditions(model)
        if conditions is None or not model.fit.channels:
            return
        with _checked_tables(model.module, compiled):
            _try_stages(model, device, conditions | trial)
        if compiled:
            logs.log(logging.INFO, "compiling", model=model.info.name)
            _compile(model, device, conditions | model.embedding)


def _conditions(model: HostedModel) -> Tensors | None:
    """One row of each required condition, or None if some shape is unknown."""
    conditions = {}
    for name, condition in model.fit.conditions.items():
        if not condition.required:
            continue
        shape: Any = condition.example or condition.row_shape
        if shape is None or None in shape:
            return None
        conditions[name] = np.zeros(1, np.int64) if condition.classes else _made_up(1, *shape)
    return conditions


def _try_stages(model: HostedModel, device: Device, conditions: Tensors) -> None:
    info, fit = model.info, model.fit
    assert fit.channels
    small = (fit.small_side,) * 2 if fit.small_side else None
    # A factory's subclass may take only the size that it states.
    size = (fit.size or small) if info.family == "factory" else small
    if size is None:
        return
    x_t = _made_up(1, fit.channels, *size)
    if model.encode and model.decode and info.pixel_channels and info.pixels_per_latent:
        pixels = _made_up(1, info.pixel_channels, *(info.pixels_per_latent * side for side in size))
        x_t = _run(device, model.encode, Inputs((pixels,)))["mean"]
        _run(device, model.decode, Inputs((x_t,)))
    if not model.predict:
        return
    fit.check(info.name, (*x_t.shape[:2], *(fit.size or size)), conditions)
    for time in info.schedule.times[[0, -1]]:
        try:
            _run(device, model.predict, Inputs((x_t, np.array([time])), conditions))
        except InvalidInput as error:
            raise InvalidInput(f"at timestep {time:g} of its schedule, {error}") from None


def _compile(model: HostedModel, device: Device, conditions: Tensors) -> None:
    """Only with the shapes that calls will have: code for any others would go unused."""
    info = model.info
    if not (info.channels and info.size):
        return
    x_t = _made_up(1, info.channels, *info.size)
    if model.encode and model.decode:  # They always take one sample a pass.
        pixels = device.run(0, model.decode, Inputs((x_t.copy(),)))["pixels"]
        device.run(0, model.encode, Inputs((pixels,)))
    is_guess = not model.embed and any(c.example for c in model.fit.conditions.values())
    if is_guess or not model.predict:
        return
    one, most = Inputs((x_t, info.schedule.times[:1]), conditions), info.samples_per_pass(x_t.shape)
    # torch.compile makes code for the first batch size, then for any, then apart for 1.
    for count in most, min(2, most), 1:
        with suppress(MemoryError):
            device.run(0, model.predict, Inputs.stack([one] * count))


def _run(device: Device, stage: Stage, inputs: Inputs) -> Tensors:
    outputs = device.run(0, stage, Inputs.stack([inputs]))
    if not all(np.isfinite(array).all() for array in outputs.values()):
        raise InvalidInput(
            f"its {stage.name} gives values that are not finite, as with damaged weights, a "
            "Fourier time embedding, which takes the logarithm of 0, or an overflow of float16, "
            "which weights=bfloat16 or tf32=false avoids"
        )
    return outputs


def _made_up(*shape: int) -> HostArray:
    """Not zeros, which a sound model may divide by."""
    return np.random.default_rng(0).uniform(0.1, 1, shape).astype(np.float32)


@contextmanager
def _checked_tables(module: torch.nn.Module | None, compiled: bool) -> Iterator[None]:
    """Look at each index before an embedding does: on CUDA, a bad one ruins the whole process."""
    modules = () if module is None else module.named_modules()
    names = {m: name for name, m in modules if type(m) is torch.nn.Embedding}

    def check(table: Any, arguments: tuple[Any, ...]) -> None:
        for index in arguments[0].flatten().tolist() if arguments else ():
            if not 0 <= index < len(table.weight):
                raise IndexError(
                    f"its table {names[table]} has {len(table.weight)} rows, so no row {index}"
                )

    with ExitStack() as undo:
        if compiled:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        for table in names:
            undo.enter_context(table.register_forward_pre_hook(check))
        yield
