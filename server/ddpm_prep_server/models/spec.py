"""Parses `NAME=SPEC[,option=value...]`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ddpm_prep.errors import InvalidInput


class _Value(NamedTuple):
    pattern: str
    in_words: str
    convert: Callable[[str], Any] = str


def _sides(text: str) -> tuple[int, ...]:
    sides = () if text == "any" else tuple(map(int, text.split("x")))
    return sides * 2 if len(sides) == 1 else sides


_DIGITS = r"[1-9]\d{0,5}"
_COUNT = _Value(_DIGITS, "a positive integer", int)
_SWITCH = _Value("true|false", "true or false", lambda text: text == "true")
_HALF = _Value("bfloat16|float16", "bfloat16 or float16")
_WEIGHTS = _Value(".+", "a folder, a hub id or a .safetensors file")
_OPTIONS = {
    "autocast": _HALF,
    "weights": _HALF,
    "tf32": _SWITCH,
    "compile": _SWITCH,
    "offload": _SWITCH,
    "micro_batch": _COUNT,
    "look_ahead": _Value(f"0|{_DIGITS}", "a number of samples, or 0 for none", int),
    "channels": _COUNT,
    "size": _Value(f"any|{_DIGITS}(x{_DIGITS})?", "SIDE, HEIGHTxWIDTH or any", _sides),
    "encoders": _SWITCH,
    "denoiser": _SWITCH,
    "revision": _Value(r"\S+", "a branch, tag or commit"),
    "variant": _Value(r"\w+", "a weights variant, such as fp16"),
    "config": _Value(".+", "a folder or a hub id"),
    "vae": _WEIGHTS,
    "lora": _WEIGHTS,
    "lora_scale": _Value(r"-?(\d{1,3}(\.\d*)?|\.\d+)", "a number, such as 0.8", float),
    "prediction_type": _Value("epsilon|v_prediction|sample", "epsilon, v_prediction or sample"),
    "zero_terminal_snr": _SWITCH,
    "max_sequence_length": _COUNT,
    "clip_skip": _COUNT,
}
_FOR_PIPELINES = ("denoiser", "vae", "lora", "max_sequence_length", "clip_skip")
_NOT_FOR_FACTORIES = (*_FOR_PIPELINES, "offload", "prediction_type", "zero_terminal_snr")
_EXCLUSIVE = (("tf32", "autocast"), ("tf32", "weights"), ("compile", "offload"))


@dataclass(frozen=True)
class ModelSpec:
    """An option that is None takes its default from the model and the device."""

    name: str
    location: str
    autocast: str | None = None
    weights: str | None = None
    tf32: bool | None = None
    compile: bool = False
    offload: bool = False
    micro_batch: int | None = None
    look_ahead: int | None = None
    channels: int | None = None
    size: tuple[int, ...] | None = None  # () is any
    encoders: bool = True
    denoiser: bool = True
    revision: str | None = None
    variant: str | None = None
    config: str | None = None
    vae: str | None = None
    lora: str | None = None
    lora_scale: float = 1.0
    prediction_type: str | None = None
    zero_terminal_snr: bool | None = None
    max_sequence_length: int | None = None
    clip_skip: int | None = None

    @property
    def is_factory(self) -> bool:
        named = re.fullmatch(r"[\w.]+:[\w.]+", self.location)
        return bool(named) and not Path(self.location).exists()

    @property
    def pipeline_options(self) -> list[str]:
        """The options in use that need a pipeline's VAE or text encoders."""
        return _in_use(self, _FOR_PIPELINES)


def is_single_file(location: str) -> bool:
    return location.endswith(".safetensors") and not Path(location).expanduser().is_dir()


def parse(text: str) -> ModelSpec:
    name, _, rest = text.partition("=")
    location, *pairs = re.split(r",(?=\w+=)", rest)
    if not (re.fullmatch(r"[\w./-]{1,64}", name, re.ASCII) and location):
        raise InvalidInput(
            f"the model is {text!r}; it must be NAME=SPEC, where NAME has up to 64 letters, digits "
            "and ._-/ and SPEC is a hub id, a folder, a .safetensors file or package.module:factory"
        )
    options: dict[str, Any] = {}
    for pair in pairs:
        option, _, value = pair.partition("=")
        if option not in _OPTIONS:
            raise InvalidInput(
                f"model {name!r} has the option {option!r}; the options are {', '.join(_OPTIONS)}"
            )
        allowed = _OPTIONS[option]
        if not re.fullmatch(allowed.pattern, value):
            raise InvalidInput(f"model {name!r} has {pair}; {option} must be {allowed.in_words}")
        if option == "lora" and option in options:
            raise InvalidInput(f"model {name!r} has lora twice; only one LoRA can be merged")
        options[option] = allowed.convert(value)
    spec = ModelSpec(name, location, **options)
    if conflict := _conflict(spec):
        raise InvalidInput(f"model {name!r} has {conflict}")
    return spec


def _conflict(spec: ModelSpec) -> str | None:
    """No option is ever ignored."""
    for first, second in _EXCLUSIVE:
        if getattr(spec, first) and getattr(spec, second):
            return f"both {first} and {second}; choose one"
    if spec.is_factory and (unusable := _in_use(spec, _NOT_FOR_FACTORIES)):
        return f"the option {unusable[0]}, which is not for a factory"
    if spec.pipeline_options and not spec.encoders:
        return f"the option {spec.pipeline_options[0]}, which needs what encoders=false leaves out"
    if spec.config and not is_single_file(spec.location):
        return "the option config, which is for a single .safetensors file"
    if spec.lora_scale != 1 and not spec.lora:
        return "lora_scale but no lora"
    return None


def _in_use(spec: ModelSpec, options: tuple[str, ...]) -> list[str]:
    return [name for name in options if getattr(spec, name) != getattr(ModelSpec, name)]
