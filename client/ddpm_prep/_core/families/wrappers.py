"""Finds the module inside DDP, PEFT, torch.compile, DeepSpeed, Fabric or any other wrapper.

A wrapper is known by what it does: its `forward` takes only `*args` and `**kwargs`, to pass them
on. A module that names its arguments has a call of its own, whatever it holds.
"""

import functools
import inspect
import sys
from typing import Any


def unwrap_model(model: Any) -> Any:
    """The module that gets the arguments when `model` is called, or else `model` itself."""
    module = _module_called_by(model)
    if module is None:
        return model
    # Looked up statically, because TorchScript's classes compute theirs.
    if not _passes_arguments_on(inspect.getattr_static(type(module), "forward")):
        return module
    # Fabric holds one module twice, and a wrapper may hold layers of its own beside a model.
    inside = set(map(unwrap_model, module.children()))
    configured = {each for each in inside if hasattr(each, "config")}
    found = configured or inside
    return found.pop() if len(found) == 1 else module


def _module_called_by(model: Any) -> Any:
    """A module, given it or its `forward`, with or without decorators. Otherwise None."""
    torch = sys.modules.get("torch")
    if inspect.isfunction(model):
        model = inspect.unwrap(model, stop=inspect.ismethod)
    if inspect.ismethod(model):
        owner = model.__self__
        if model.__name__ == "forward" or (callable(owner) and model == owner.__call__):
            model = owner
    return model if torch and isinstance(model, torch.nn.Module) else None


@functools.lru_cache(256)
def _passes_arguments_on(forward: Any) -> bool:
    if not inspect.isfunction(forward):
        return False
    parameters = inspect.signature(forward).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return len(named) <= 1  # self
