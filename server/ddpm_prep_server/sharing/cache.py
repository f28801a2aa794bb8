"""Lets calls share forward passes: a pass with the same inputs as an earlier one is not run again.

Whole passes are shared, and never some of their rows. A sample's last bits depend on the size of
its pass and on its row there, so this way a result does not depend on what was cached. The one
exception is a pass that had to be split for lack of memory: see splitting.py.
"""

import threading
from collections.abc import Hashable
from concurrent.futures import Future
from functools import partial

import numpy as np
from cachetools import LRUCache

from ddpm_prep._core.formulas import Tensors
from ddpm_prep_server.models.stage import Inputs, Stage
from ddpm_prep_server.telemetry import metrics

_ENTRY_BYTES = 4096  # the Python objects around a pass's arrays


class OutputCache:
    def __init__(self, budget: int) -> None:
        self._finished: LRUCache[Hashable, Future[Tensors]] = LRUCache(budget, _cost)
        self._unfinished: dict[Hashable, Future[Tensors]] = {}
        self._lock = threading.Lock()

    def find_or_add(self, stage: Stage, inputs: Inputs) -> tuple[Future[Tensors], bool]:
        """The pass's outputs, and whether it is new. Whoever adds a new one has to run it."""
        key = stage, inputs.digest()
        with self._lock:
            outputs = self._finished.get(key) or self._unfinished.get(key)
            is_new = outputs is None
            if outputs is None:
                outputs = self._unfinished[key] = Future()
                outputs.add_done_callback(partial(self._keep, key))
        counter = metrics.CACHE_MISSES if is_new else metrics.CACHE_HITS
        counter.labels(stage.name).inc(len(inputs))
        return outputs, is_new

    def _keep(self, key: Hashable, outputs: Future[Tensors]) -> None:
        """A failure or a NaN is not kept, since the next attempt may go better."""
        is_sound = not outputs.exception() and all(
            np.isfinite(array).all() for array in outputs.result().values()
        )
        with self._lock:
            del self._unfinished[key]
            if is_sound and _cost(outputs) <= self._finished.maxsize:
                self._finished[key] = outputs


def _cost(outputs: Future[Tensors]) -> int:
    return _ENTRY_BYTES + sum(array.nbytes for array in outputs.result().values())
