"""The options that several commands share."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import click

from ddpm_prep._client.client import DEFAULT_TIMEOUT_S, Client
from ddpm_prep._core.formulas import HostArray
from ddpm_prep._core.info import ModelInfo
from ddpm_prep._files.images import load_images
from ddpm_prep.errors import InvalidInput
from ddpm_prep_server.embedding import embedded

F = TypeVar("F", bound=Callable[..., Any])

_PIPELINE_SIDE = 512


def option(flag: str, *names: str, **settings: Any) -> Callable[[F], F]:
    """A click option that is also a DDPM_PREP_* environment variable."""
    variable = "DDPM_PREP_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(
        flag, *names, envvar=variable, show_envvar=True, show_default=True, **settings
    )


def together(options: Iterable[Callable[[Any], Any]]) -> Callable[[F], F]:
    decorators = list(options)

    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


hosting = together(
    [
        option(
            "--model",
            "models",
            multiple=True,
            metavar="NAME=SPEC[,OPTION=VALUE]",
            help="Host a source model: a hub id, a folder or package.module:factory. Repeatable.",
        ),
        option("--device", default="auto", help="Where models run: auto, cpu, cuda or cuda:N."),
    ]
)

connecting = together(
    [
        option("--address", help="The server to use. Without it, a private one is started."),
        option("--timeout", default=DEFAULT_TIMEOUT_S, help="Seconds to wait for each call."),
        option("--tls", is_flag=True, help="Use TLS with the system's roots."),
        option("--tls-ca", metavar="PEM", help="Use TLS with these roots."),
        option("--tls-server-name", help="The name on the server's certificate."),
        option("--client-cert", metavar="PEM", help="The certificate for mutual TLS."),
        option("--client-key", metavar="PEM", help="Its private key."),
        option("--plaintext-token", is_flag=True, help="Send the token even without TLS."),
    ]
)


def connect(
    address: str | None, models: Iterable[str] = (), device: str = "auto", **settings: Any
) -> AbstractContextManager[Client]:
    """A client for the `connecting` options, and for `hosting` if the server is to be private."""
    if address:
        return Client(address, **settings)
    specs = {}
    for model in models:
        name, _, location = model.partition("=")
        if name in specs:
            raise InvalidInput(f"two models are named {name!r}")
        specs[name] = location
    return embedded(models=specs, device=device, timeout=settings["timeout"])


def load_for(model: ModelInfo, paths: list[Path], size: int | None) -> HostArray:
    """The pictures as the model takes them: at `size`, else at its own size, else at 512."""
    channels = model.pixel_channels or model.channels
    if model.takes_latents and not model.pixel_channels:
        raise InvalidInput(f"model {model.name!r} takes latents, and is hosted without its VAE")
    if channels not in (None, 1, 3):
        raise InvalidInput(f"model {model.name!r} takes {channels} channels, not pictures")
    own_size = model.size and tuple(side * (model.pixels_per_latent or 1) for side in model.size)
    sides = size or own_size or (_PIPELINE_SIDE if model.pixel_channels else None)
    return load_images(paths, size=sides, channels=channels)
