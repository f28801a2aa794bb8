"""`ddpm-prep record`: a recording, from a folder of photos and their captions."""

import re
from pathlib import Path
from typing import Any

import click

import ddpm_prep
from ddpm_prep._core import dtypes, rules
from ddpm_prep._recordings.record import check_folder
from ddpm_prep.errors import printable
from ddpm_prep_server.cli.options import connect, connecting, load_for, option


@click.command()
@click.argument("photos", type=click.Path(path_type=Path))
@click.option("--output", "-o", "folder", required=True, metavar="FOLDER", help="Where to record.")
@click.option(
    "--model",
    "spec",
    metavar="SPEC[,OPTION=VALUE]",
    help="The source model, on a private server: a hub id, a folder or package.module:factory.",
)
@option("--device", default="auto", help="Where that model runs: auto, cpu, cuda or cuda:N.")
@option("--source", help="The name of a model on the server at --address.")
@option("--steps", type=click.IntRange(1), default=1000, help="How many batches to record.")
@option("--batch-size", type=click.IntRange(1), default=4, help="Samples a step, over all ranks.")
@option("--seed", default=0, help="Chooses each sample's picture, flip, timestep and noise.")
@option("--flip", is_flag=True, help="Mirror each picture with probability one half.")
@option(
    "--size",
    type=int,
    help="The side to crop photos to. The default is a pixel model's own, else 512.",
)
@option("--prompt", help="The prompt of every picture. The default is each one's caption.")
@option("--source-prompt", help="What the source is told in place of that.")
@option("--label", type=int, help="The class, for a model that takes class_labels.")
@option("--source-label", type=int, help="The class that the source is told in place of that.")
@option("--timestep-range", type=(int, int), metavar="START STOP", help="STOP is excluded.")
@option("--outputs", metavar="NAME,...", help="The default is x_t,target,source_x0_hat.")
@option("--dtype", type=click.Choice(list(dtypes.FLOATS)), help="The default is float32.")
@connecting
def record(
    photos: Path,
    folder: str,
    spec: str | None,
    source: str | None,
    steps: int,
    batch_size: int,
    seed: int,
    flip: bool,
    size: int | None,
    prompt: str | None,
    source_prompt: str | None,
    label: int | None,
    source_label: int | None,
    timestep_range: tuple[int, int] | None,
    outputs: str | None,
    dtype: str | None,
    **options: Any,
) -> None:
    """Do a run's frozen work on PHOTOS beforehand, for ddpm_prep.replay(FOLDER).

    Give either --model, or --address and --source. After an interruption, the same command goes on
    from where it stopped.
    """
    origin = click.get_current_context().get_parameter_source("address")
    if spec and origin is not click.core.ParameterSource.COMMANDLINE:
        # As for `serve`, the spec may begin with a name.
        named = spec if re.match(r"[\w./-]+=", spec) else f"source={spec}"
        options["address"], options["models"], source = None, [named], named.partition("=")[0]
    elif spec or not (options["address"] and source):
        raise click.UsageError("give either --model SPEC, or --address and --source")
    assert source

    paths = ddpm_prep.find_images(photos)  # These mistakes show before a model takes time to load.
    check_folder(folder)
    with connect(**options) as client:
        models = client.info().models
        rules.check_model_name(source, models)
        needs_captions = prompt is None and models[source].takes_prompts
        images = load_for(models[source], paths, size)
        count, _, height, width = images.shape
        click.echo(f"Making the first batch from {count} pictures of {width}x{height}", err=True)
        image_set = client.upload(
            images,
            prompts=ddpm_prep.load_captions(paths) if needs_captions else prompt,
            source_prompts=source_prompt,
            conditions=_labels(label, len(paths)),
            source_conditions=_labels(source_label, len(paths)),
        )
        stream = client.batches(
            image_set,
            batch_size=batch_size,
            seed=seed,
            steps=steps,
            source=source,
            flip=flip,
            timestep_range=timestep_range,
            world_size=1,  # A replay splits each batch over its own ranks.
            outputs=None if outputs is None else outputs.split(","),
            dtype=dtype,
        )
        ddpm_prep.record(stream, folder)
    click.echo(printable(f"{folder} holds {steps} steps of {batch_size} samples"))


def _labels(label: int | None, count: int) -> dict[str, list[int]] | None:
    return None if label is None else {"class_labels": [label] * count}
