"""Saves and restores whatever decides a loader's next shuffle, as far as that can be seen.

That is the global generators of Python, NumPy and torch, any generator that the loader, its
samplers or its dataset hold, and the epoch that `set_epoch` gave them. The saved form is JSON-safe.

Restoring these usually brings back the same shuffle, but not always: a sampler may reshuffle a
list of its own, for example. So a resume never relies on them alone.
"""

import json
import random
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ddpm_prep._streams.epochs import workers

_PARTS = ("base_dataloader", "batch_sampler", "sampler", "dataset")


def record(loader: Any, iterated: Any) -> dict[str, Any]:
    """`iterated` is the object that would keep persistent workers: `loader`, or a copy of it."""
    generators = _global_generators() | _own_generators(loader)
    epochs = {
        path: getattr(part, "epoch", getattr(part, "iteration", None))  # torch's, or Accelerate's
        for path, part in parts_of(loader)
        if hasattr(part, "set_epoch")
    }
    return {
        "generators": {name: _state_of(generator) for name, generator in generators.items()},
        "epochs": {path: epoch for path, epoch in epochs.items() if isinstance(epoch, int)},
        "has_workers": workers.are_kept(iterated),
    }


def restore(loader: Any, saved: Mapping[str, Any]) -> None:
    """Restore what belongs to the loader, but not the global generators: the trainer uses them."""
    for path, part in parts_of(loader):
        if path in saved["epochs"] and hasattr(part, "set_epoch"):
            part.set_epoch(saved["epochs"][path])
    _set_states(_own_generators(loader), saved["generators"])


@contextmanager
def replaying(loader: Any, iterated: Any, saved: Mapping[str, Any]) -> Iterator[None]:
    """Restore all that was saved inside the `with`. Then put the global generators back."""
    present = {
        name: state for name, state in global_states().items() if name in saved["generators"]
    }
    try:
        # A DataLoader draws a seed when it starts workers, which changes the shuffle after it. So
        # its persistent workers must be running, or not, as they were when the state was saved.
        if not saved["has_workers"]:
            workers.stop(iterated)
        elif not workers.are_kept(iterated):
            workers.start(iterated)
        restore(loader, saved)
        set_global_states(saved["generators"])
        yield
    finally:
        set_global_states(present)


def fingerprints(loader: Any) -> dict[str, int]:
    """A checksum of each generator's state. Two ranks that were seeded alike get the same."""
    generators = _global_generators() | _own_generators(loader)
    return {name: zlib.crc32(_state_of(each).encode()) for name, each in generators.items()}


def global_states() -> dict[str, str]:
    return {name: _state_of(generator) for name, generator in _global_generators().items()}


def set_global_states(states: Mapping[str, str]) -> None:
    _set_states(_global_generators(), states)


def has_state(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def parts_of(part: Any, path: str = "loader") -> Iterator[tuple[str, Any]]:
    """A loader, and the samplers and datasets inside it, each with a name like `loader.sampler`."""
    yield path, part
    for name in _PARTS:
        inner = getattr(part, "__dict__", {}).get(name)
        if inner is not None and name not in path.split(".")[:-1]:  # Parts may refer to each other.
            yield from parts_of(inner, f"{path}.{name}")


def _global_generators() -> dict[str, Any]:
    torch = sys.modules.get("torch")
    ordinary = {"python": random, "numpy": np.random}
    return ordinary | ({"torch": torch.default_generator} if torch else {})


def _own_generators(loader: Any) -> dict[str, Any]:
    torch = sys.modules.get("torch")
    kinds = random.Random, np.random.RandomState, np.random.Generator, torch and torch.Generator
    return {
        f"{path}.{name}": value
        for path, part in parts_of(loader)
        for name, value in getattr(part, "__dict__", {}).items()
        if type(value) in kinds and value not in _global_generators().values()
    }


def _state_of(generator: Any) -> str:
    if generator is random or isinstance(generator, random.Random):
        return json.dumps(generator.getstate())
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return json.dumps(generator.get_state(legacy=False), default=np.ndarray.tolist)
    if isinstance(generator, np.random.Generator):
        return json.dumps(generator.bit_generator.state, default=np.ndarray.tolist)
    return json.dumps(generator.get_state().tolist())


def _set_states(generators: Mapping[str, Any], states: Mapping[str, str]) -> None:
    for name in generators.keys() & states.keys():
        generator, state = generators[name], json.loads(states[name])
        if generator is random or isinstance(generator, random.Random):
            generator.setstate((state[0], tuple(state[1]), state[2]))
        elif generator is np.random or isinstance(generator, np.random.RandomState):
            generator.set_state(state)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            generator.set_state(sys.modules["torch"].ByteTensor(state))
