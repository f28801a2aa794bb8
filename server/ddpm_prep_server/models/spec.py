"""Parses `NAME=SPEC[,option=value...]`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddpm_prep.errors import InvalidInput

_COUNT = r"[1-9]\d{0,5}"
# Each option's pattern, and that pattern in words.
_OPTIONS = {
    "autocast": ("bfloat16|float16", "bfloat16 or float16"),
    "tf32": ("true|false", "true or false"),
    "compile": ("true|false", "true or false"),
    "encoders": ("true|false", "true or false"),
    "weights": ("bfloat16|float16", "bfloat16 or float16"),
    "micro_batch": (_COUNT, "a positive integer"),
    "look_ahead": (f"0|{_COUNT}", "a number of samples, or 0 for none"),
    "channels": (_COUNT, "a positive integer"),
    "size": (f"any|{_COUNT}(x{_COUNT})?", "SIDE, HEIGHTxWIDTH or any"),
    "revision": (r"\S+", "a branch, tag or commit"),
    "variant": (r"\w+", "a weights variant, such as fp16"),
}


@dataclass(frozen=True)
class ModelSpec:
    name: str
    location: str
    autocast: str | None = None
    tf32: bool | None = None  # None is the device's default
    compile: bool = False
    micro_batch: int | None = None
    look_ahead: int | None = None  # None is the device's default
    channels: int | None = None
    size: tuple[int, ...] | None = None  # None is the model's own size, and () is any
    revision: str | None = None
    variant: str | None = None
    encoders: bool = True
    weights: str | None = None

    @property
    def is_factory(self) -> bool:
        named = re.fullmatch(r"[\w.]+:[\w.]+", self.location)
        return bool(named) and not Path(self.location).exists()


def parse(text: str) -> ModelSpec:
    name, _, rest = text.partition("=")
    location, *pairs = re.split(r",(?=\w+=)", rest)
    if not (re.fullmatch(r"[\w./-]{1,64}", name, re.ASCII) and location):
        raise InvalidInput(
            f"the model is {text!r}; it must be NAME=SPEC, where NAME has up to 64 letters, digits "
            "and ._-/ and SPEC is a hub id, a folder or package.module:factory"
        )
    options: dict[str, Any] = {}
    for pair in pairs:
        option, _, value = pair.partition("=")
        if option not in _OPTIONS:
            raise InvalidInput(
                f"model {name!r} has the option {option!r}; the options are {', '.join(_OPTIONS)}"
            )
        pattern, in_words = _OPTIONS[option]
        if not re.fullmatch(pattern, value):
            raise InvalidInput(f"model {name!r} has {pair}; {option} must be {in_words}")
        options[option] = _convert(option, value)
    for half in "autocast", "weights":
        if options.get("tf32") and half in options:
            raise InvalidInput(f"model {name!r} has both tf32 and {half}; choose one precision")
    return ModelSpec(name, location, **options)


def _convert(option: str, value: str) -> Any:
    if option in ("tf32", "compile", "encoders"):
        return value == "true"
    if option == "size":
        sides = () if value == "any" else tuple(map(int, value.split("x")))
        return sides * 2 if len(sides) == 1 else sides
    return int(value) if option in ("micro_batch", "look_ahead", "channels") else value
