"""Names a model by its weights, and by all that it computes. Saved states hold both names.

A library's class is described by the settings that differ from its defaults, so a release that
adds a setting changes nothing. The operator's own class is described by its public attributes.
"""

import dataclasses
import enum
import functools
import hashlib
import inspect
import json
import numbers
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

_LIBRARIES = ("torch", "diffusers", "transformers")
# Settings that concern training, memory, or where the model lies and runs.
_INERT = re.compile(
    r"^_|_version$|^(training|inplace|momentum|force_upcast|use_cache|is_encoder_decoder)$"
    r"|(^|_)(dropout|initializer|checkpoint|checkpointing|ckpt)(_|$)"
    r"|(^|_)(device|path|file|filename|dir|folder)$"
)
# What torch.compile puts in a module's name, and what transformers 4 put in CLIP's.
_WRAPPING = re.compile(r"_orig_mod(\.|$)|^text_model(\.|$)")
_SAMPLE_TEXT = "A  photo's\tCaf\u00e9 cafe\u0301, \uff21\ufb01 42!"  # shows how text is normalised
_HASHED_AT_ONCE = 1 << 21  # elements, so that no large tensor is copied whole
_MAX_DEPTH = 6  # of nested settings, which may refer to themselves


def fingerprint(module: torch.nn.Module) -> str:
    """The SHA-256 of a module's parameters and persistent buffers in float32, with their names."""
    return hash_weights(module.state_dict())


def full_fingerprint(
    parts: Mapping[str, Any], hashes: Mapping[str, str], options: Mapping[str, Any]
) -> str:
    """The SHA-256 of every part's weights and settings.

    `hashes` has the hash of each module's `bare_state`, and `options` the operator's options that
    change what the parts compute.
    """
    described: dict[str, Any] = {"options": options} if options else {}
    for name, part in parts.items():
        if isinstance(part, torch.nn.Module):
            described[name] = hashes[name], dict(_modules("", part))
        else:
            described[name] = _tokenizer(part)
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def bare_state(module: torch.nn.Module) -> dict[str, Any]:
    """Its weights, under names that no wrapper has changed."""
    return {_WRAPPING.sub("", name): tensor for name, tensor in module.state_dict().items()}


def hash_weights(state: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        if isinstance(tensor, torch.Tensor):
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            digest.update(f"{name} {dtype} {list(tensor.shape)}\n".encode())
            for chunk in tensor.reshape(-1).split(_HASHED_AT_ONCE):
                digest.update(chunk.cpu().to(dtype).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _modules(path: str, module: Any, configured: bool = False) -> Iterator[tuple[str, Any]]:
    """Each module's class and settings, by its path. `configured` is within a library's model."""
    kind = type(module)
    if kind.__name__ == "OptimizedModule":
        yield from _modules(path, next(module.children()), configured)
        return
    library = _library(kind)
    if (config := _config(module)) is not None:
        configured = True
        own = {} if library else _attributes(module)
        yield path, (kind.__name__, config, own)
    elif not library:
        yield path, (kind.__name__, _attributes(module))
    elif not configured or (library == "torch" and list(module.parameters(recurse=False))):
        # Releases rearrange a library's model, but for the layers that its weights are saved under.
        yield path, (kind.__name__, _changed(vars(module), _defaults(kind)))
    # Not named_children(), which passes over a module that is used twice.
    for name, child in vars(module).get("_modules", {}).items():
        if child is not None:
            yield from _modules(_WRAPPING.sub("", f"{path}.{name}".lstrip(".")), child, configured)


def _library(kind: type) -> str | None:
    package = kind.__module__.partition(".")[0]
    return package if package in _LIBRARIES else None


def _config(module: Any) -> dict[str, Any] | None:
    """The settings of a whole diffusers or transformers model."""
    bases = {base.__name__ for base in type(module).__mro__}
    if "ConfigMixin" in bases and hasattr(module, "config"):
        return _changed(module.config, _defaults(type(module)))
    if "PreTrainedModel" in bases:
        config_class = type(module.config)
        of_every_model = sys.modules["transformers"].PretrainedConfig().to_dict()
        defaults = {k: v for k, v in config_class().to_dict().items() if k not in of_every_model}
        # Stable Diffusion's pipeline reads this one.
        return _changed(module.config.to_dict(), defaults | {"use_attention_mask": False})
    return None


def _defaults(kind: type) -> dict[str, Any]:
    """Of the constructor's parameters, and of those that it may pass on to its bases."""
    defaults: dict[str, Any] = {}
    if kind.__name__.startswith(("Dropout", "AlphaDropout")):
        return defaults
    for base in reversed(kind.__mro__):
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            defaults |= {n: p.default for n, p in inspect.signature(constructor).parameters.items()}
    return defaults


def _changed(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    known = _plain({name: value for name, value in settings.items() if name in defaults})
    return {name: value for name, value in known.items() if value != _plain(defaults[name])}


def _attributes(module: Any) -> Any:
    saved = module.state_dict(keep_vars=True).keys() if list(module.buffers(recurse=False)) else ()
    unsaved = {n: b for n, b in module.named_buffers(recurse=False) if n not in saved}
    return _plain(vars(module) | unsaved)


def _plain(value: Any, depth: int = 0) -> Any:
    """`value` as JSON that is equal wherever it means the same. What is not a setting is None."""
    if depth > _MAX_DEPTH or isinstance(value, torch.nn.Module):
        return None
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, str):
        return None if "/" in value else value
    if isinstance(value, numbers.Real | np.bool_):
        return f"{float(value):.12g}"
    if isinstance(value, torch.Tensor) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    ):
        return _table(torch.tensor(value.astype(float)) if isinstance(value, np.ndarray) else value)
    if isinstance(value, Mapping):
        return {str(k): _plain(v, depth + 1) for k, v in value.items() if not _INERT.search(str(k))}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((_plain(item, depth + 1) for item in value), key=str)
    if isinstance(value, functools.partial):
        return _plain((value.func, value.args, value.keywords), depth + 1)
    if inspect.isroutine(value) or inspect.isclass(value):
        return getattr(value, "__name__", None)
    if dataclasses.is_dataclass(value):
        return _plain(
            {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}, depth + 1
        )
    return (
        _plain(vars(value), depth + 1) if isinstance(value, Namespace | SimpleNamespace) else None
    )


def _table(tensor: torch.Tensor) -> Any:
    """A table made at start-up, as of sines, whose last bits differ between machines."""
    values = tensor.detach().cpu().to_dense().reshape(-1)
    values = (torch.view_as_real(values).reshape(-1) if values.is_complex() else values).double()
    by_place = values * torch.linspace(1, 2, len(values), dtype=torch.float64)
    sums = by_place.clamp(min=0).sum(), by_place.clamp(max=0).sum()
    return list(tensor.shape), [f"{float(total) + 0:.4g}" for total in sums]


def _tokenizer(tokenizer: Any) -> Any:
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    scores = [f"{score:.6g}" for _, score in model["vocab"]] if model["type"] == "Unigram" else []
    settings = "model_max_length", "pad_token_id", "padding_side", "truncation_side"
    return (
        sorted(tokenizer.get_vocab().items()),
        model.get("merges"),
        scores,
        {name: getattr(tokenizer, name) for name in settings},
        tokenizer(_SAMPLE_TEXT, verbose=False).input_ids,
    )
