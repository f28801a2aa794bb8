"""`ddpm-prep preview`: what a source model makes of your photos, across timesteps."""

from pathlib import Path
from typing import Any

import click
import numpy as np

from ddpm_prep import InvalidInput, find_images
from ddpm_prep._core import rules
from ddpm_prep._core.formulas import HostArray
from ddpm_prep.errors import needs_extra
from ddpm_prep_server.cli.options import connect, connecting, hosting, load_for, option

_FRACTIONS = (0.025, 0.1, 0.2, 0.35, 0.5, 0.7, 1.0)  # of the schedule
_MIN_TILE, _GAP, _LEFT, _TOP = 96, 4, 112, 26


@click.command()
@click.argument("photos", type=click.Path(path_type=Path))
@option(
    "--source",
    required=True,
    help="A hosted model's name. With neither --address nor --model, a hub id or folder.",
)
@option("--output", "-o", type=click.Path(path_type=Path), default="grid.png", help="The picture.")
@option("--count", type=click.IntRange(1), default=3, help="How many of the photos to show.")
@option("--timestep", "timesteps", type=float, multiple=True, help="A column. Repeatable.")
@option("--prompt", help="What a pipeline is told. The default is the empty prompt.")
@option("--label", type=int, help="The class, for a model that takes class_labels.")
@option("--size", type=int, help="The side to crop photos to. The default is the model's, or 512.")
@option("--seed", default=0, help="Chooses the noise.")
@connecting
@hosting
def preview(
    photos: Path,
    source: str,
    output: Path,
    count: int,
    timesteps: tuple[float, ...],
    prompt: str | None,
    label: int | None,
    size: int | None,
    seed: int,
    **options: Any,
) -> None:
    """Draw x0, x_t and source_x0_hat for PHOTOS, an image file or a folder.

    For a pipeline, draw the photos and source_x0_hat as its VAE decodes it.
    """
    if not (options["address"] or options["models"]):
        options["models"], source = [f"source={source}"], "source"
    with connect(**options) as client:
        models = client.info().models
        rules.check_model_name(source, models)
        model = models[source]
        images = load_for(model, find_images(photos)[:count], size)
        call: dict[str, Any] = {"seed": seed, "world_size": 1, "source": source}
        call["prompts"] = "" if prompt is None and model.takes_prompts else prompt
        call["conditions"] = None if label is None else {"class_labels": [label] * len(images)}
        # The rows' labels, and the tensors that they show. Only a reconstruction is decoded.
        shown = {"x_t": "x_t", "source_x0_hat": "source_x0_hat"}
        if model.pixel_channels:
            shown = {"source_x0_hat": "source_pixels"}
        times = model.schedule.times
        entries = [min(round(part * len(times)), len(times) - 1) for part in _FRACTIONS]
        columns = {
            f"t = {t:.4g}": client.prepare(images, timesteps=t, outputs=shown.values(), **call)
            for t in timesteps or times[entries]
        }
    batches = list(columns.values())
    rows: list[tuple[str, list[HostArray | None]]] = []
    for i, x0 in enumerate(batches[0].pixels):
        for row, (name, tensor) in enumerate(shown.items()):
            rows.append((name, [None if row else x0, *(getattr(b, tensor)[i] for b in batches)]))
    _draw(["x0", *columns], rows, images.shape[2:], output)
    click.echo(f"wrote {output}")


def _draw(
    headings: list[str],
    rows: list[tuple[str, list[HostArray | None]]],
    size: tuple[int, ...],
    output: Path,
) -> None:
    with needs_extra("images", "preview"):
        from PIL import Image, ImageDraw, ImageFont

    zoom = -(-_MIN_TILE // min(size))
    height, width = (side * zoom for side in size)
    down, across = height + _GAP, width + _GAP
    canvas = Image.new("RGB", (_LEFT + across * len(headings), _TOP + down * len(rows)), "white")
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(14)
    for column, heading in enumerate(headings):
        draw.text((_LEFT + column * across + width // 2, _TOP // 2), heading, "black", font, "mm")
    for row, (label, tiles) in enumerate(rows):
        top = _TOP + row * down
        draw.text((_LEFT - 2 * _GAP, top + height // 2), label, "black", font, "rm")
        for column, tile in enumerate(tiles):
            if tile is not None:  # Clipped for display only.
                pixels = np.rint((tile.clip(-1, 1) + 1) * 127.5).astype(np.uint8)
                picture = Image.fromarray(
                    pixels[0] if len(tile) == 1 else pixels.transpose(1, 2, 0)
                )
                picture = picture.resize((width, height), Image.Resampling.NEAREST)
                canvas.paste(picture, (_LEFT + column * across, top))
    try:
        canvas.save(output)
    except (OSError, ValueError) as error:
        raise InvalidInput(f"cannot write {output}: {error}") from None
