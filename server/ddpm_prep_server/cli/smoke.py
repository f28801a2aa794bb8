"""`ddpm-prep smoke`: checks a server's answers against values worked out without its code."""

import hashlib
from collections.abc import Callable
from typing import Any

import click
import numpy as np

from ddpm_prep import Client, InvalidInput, Schedule
from ddpm_prep_server.cli.options import connect, connecting

# Of the noise for seed 0 and shape [2, 3, 32, 32], as docs/seeds.md lists it.
_NOISE_SHA256 = "54c7f0967f381bbe6b364e85fd913b1e529abe2bd29e42c176c3a1de12a244bf"


def _worked_example(client: Client) -> bool:
    batch = client.prepare(
        [[[[0.5]]]], noise=[[[[-1]]]], alpha_bar_t=0.64, source=[[[[-1]]]], adapted=[[[[0]]]]
    )
    found = [batch.x_t.item(), batch.source_x0_hat.item(), batch.adapted_x0_hat.item()]
    return np.allclose(found, [-0.2, 0.5, -0.25], rtol=0, atol=1e-12)


def _half_precision(client: Client) -> bool:
    zeros = np.zeros((1, 1, 2, 2), np.float16)
    batch = client.prepare(zeros, noise=zeros + 1, timesteps=0, schedule=Schedule.linear())
    return np.allclose(batch.x_t, 0.01, rtol=1e-6, atol=0)


def _batch_in_pieces(client: Client) -> bool:
    images, noise = np.random.default_rng(0).standard_normal((2, 24, 3, 128, 128), np.float32)
    alpha_bar = np.linspace(0.05, 1, 24).reshape(-1, 1, 1, 1)
    batch = client.prepare(images, noise=noise, alpha_bar_t=alpha_bar.ravel(), source=noise)
    expected = alpha_bar**0.5 * images + (1 - alpha_bar) ** 0.5 * noise
    return np.allclose(batch.x_t, expected, atol=1e-5) and np.allclose(
        batch.source_x0_hat, images, atol=1e-5
    )


def _seeded_noise(client: Client) -> bool:
    images = np.zeros((2, 3, 32, 32), np.float32)
    noise = client.prepare(images, seed=0, world_size=1, alpha_bar_t=0.5).target
    return hashlib.sha256(noise.tobytes()).hexdigest() == _NOISE_SHA256


def _stream_resumes(client: Client) -> bool:
    photos = client.upload(np.arange(5 * 48, dtype=np.uint8).reshape(5, 3, 4, 4))
    settings: dict[str, Any] = {"batch_size": 4, "seed": 0, "steps": 3, "world_size": 1}
    first, _, third = client.batches(photos, schedule=Schedule.linear(), **settings)
    [resumed] = client.batches(photos, schedule=Schedule.linear(), start_step=2, **settings)
    return np.array_equal(resumed.x_t, third.x_t) and not np.array_equal(first.x_t, third.x_t)


def _refuses_nan(client: Client) -> bool:
    try:
        client.prepare([[[[np.nan]]]], noise=[[[[0]]]], alpha_bar_t=0.5)
    except InvalidInput:
        return True
    return False


_CHECKS: dict[str, Callable[[Client], bool]] = {
    "x_t and both reconstructions of a worked example": _worked_example,
    "float16 input gets its noise at t = 0": _half_precision,
    "a batch that travels in pieces": _batch_in_pieces,
    "seeded noise has the specified bits": _seeded_noise,
    "a stream resumes bit for bit": _stream_resumes,
    "NaN is refused": _refuses_nan,
}


@click.command()
@connecting
def smoke(**options: Any) -> None:
    """Check that a server gives the right values. Exits 1 if it does not."""
    wrong = 0
    with connect(**options) as client:
        for name, check in _CHECKS.items():
            passed = check(client)
            wrong += not passed
            click.echo(f"{'ok   ' if passed else 'WRONG'} {name}")
    click.echo(f"{len(_CHECKS) - wrong} of {len(_CHECKS)} checks passed")
    if wrong:
        raise click.exceptions.Exit(1)
