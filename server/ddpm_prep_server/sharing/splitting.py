"""Runs a forward pass in smaller parts when the device has no memory for all of it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from cachetools import TTLCache

from ddpm_prep._core.formulas import Tensors
from ddpm_prep.errors import OutOfMemory
from ddpm_prep_server.models.stage import Inputs, Stage, stack
from ddpm_prep_server.telemetry import logs

if TYPE_CHECKING:
    from ddpm_prep_server.models.device import Device

_REMEMBERED_S = 300  # After that the memory may be free again, so the full size gets another try.


class Splitter:
    def __init__(self, device: Device, clock: Callable[[], float]) -> None:
        self._device = device
        # For each stage and sample shape that ran out of memory, the most samples to try at once.
        self._most: TTLCache[object, int] = TTLCache(256, _REMEMBERED_S, clock)
        self._lock = threading.Lock()

    def run(self, lane: int, stage: Stage, inputs: Inputs) -> tuple[Tensors, float]:
        """The outputs, and the seconds that the device computed for."""
        shape = inputs.arguments[0].shape[1:]
        outputs, seconds, done = [], 0.0, 0
        while done < len(inputs):
            with self._lock:
                most = self._most.get((stage, shape), len(inputs))
            # A copy, because the model may write into it. If the host has no memory for that,
            # smaller parts would not help, so it is made outside the `try`.
            part = inputs[done : done + most].copy()
            try:
                outputs.append(self._device.run(lane, stage, part))
            except MemoryError:
                self._halve(stage, shape, len(part))
            else:
                done += len(part)
                seconds += self._device.compute_seconds[lane]
        return (outputs[0] if len(outputs) == 1 else stack(outputs)), seconds

    def _halve(self, stage: Stage, shape: tuple[int, ...], count: int) -> None:
        if count == 1:
            raise OutOfMemory(
                f"model {stage.model!r} runs out of memory on one sample of shape {list(shape)}"
            ) from None
        with self._lock:
            self._most[stage, shape] = half = (count + 1) // 2
        logs.log(logging.WARNING, "out of memory", model=stage.model, micro_batch=half)
