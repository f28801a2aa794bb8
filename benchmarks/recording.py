"""Recordings: their rate against the stream's own, their size, and a long one's memory and start.

The sizes and the second rate use a stand-in with Stable Diffusion's shapes at 512 pixels and next
to no arithmetic, which is the hardest case for the recorder. With the argument `small`, everything
is cut down to a check that it runs.
"""

import contextlib
import io
import itertools
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import diffusers
import numpy as np
import psutil
import torch

import ddpm_prep
from benchmarks.timing import describe_machine, ms, table
from tests.support import pipelines
from tests.support.harness import Server, pixels
from tests.support.models import CIFAR
from tests.support.recordings import bytes_in

IS_SMALL = sys.argv[1:] == ["small"]
BATCH_SIZE = 4
ROUNDS, RATE_STEPS = (1, 2) if IS_SMALL else (3, 40)
SIZE_STEPS = 3 if IS_SMALL else 250
LONG_STEPS = 1000 if IS_SMALL else 100_000
CAPTIONS = [f"a photo of thing {letter}" for letter in "abcdefghij"]


def save_stand_in(folder):
    """It takes 3x512x512 pixels to 4x64x64 latents, and gives embeddings of 77x768."""
    pipeline = pipelines.build("sd")
    torch.manual_seed(0)
    pipeline.vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[2] * 4,
        norm_num_groups=1,
        mid_block_add_attention=False,
    )
    text = pipeline.text_encoder.config
    text.update({"hidden_size": 768, "max_position_embeddings": 77, "num_hidden_layers": 1})
    pipeline.text_encoder = type(pipeline.text_encoder)(text)
    pipeline.tokenizer.model_max_length = 77
    pipeline.unet = diffusers.UNet2DConditionModel(
        sample_size=64,
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
        mid_block_type=None,
        block_out_channels=[8],
        layers_per_block=1,
        norm_num_groups=1,
        cross_attention_dim=768,
    )
    pipeline.save_pretrained(folder)
    return folder


def image_set(client, source, side, seed=0):
    prompts = CAPTIONS if source == "sd" else None
    photos = client.upload(pixels(10, 3, side, side), prompts=prompts)
    return client.batches(photos, batch_size=BATCH_SIZE, seed=seed, source=source, flip=True)


def fresh_crops(client, source, side, seed=0, **settings):
    photos, draw = pixels(10, 3, side + 64, side + 64), np.random.default_rng(seed)

    def crops():
        while True:
            rows, (top, left) = draw.integers(10, size=BATCH_SIZE), draw.integers(64, size=2)
            images = photos[rows, :, top : top + side, left : left + side]
            prompts = [CAPTIONS[row] for row in rows] if source == "sd" else None
            yield {"images": images, "prompts": prompts}

    return client.prepare_each(crops(), arguments=dict, seed=seed, source=source, **settings)


def record(stream, folder, steps, **options):
    with contextlib.redirect_stderr(io.StringIO()):
        ddpm_prep.record(stream, folder, steps=steps, **options)


def rates(client):
    seeds = itertools.count(1)  # so that the server's cache has no prediction
    sources = {"google/ddpm-cifar10-32": ("cifar", 32), "The stand-in": ("sd", 512)}
    for (name, source), make in itertools.product(sources.items(), [image_set, fresh_crops]):
        seconds = {"alone": [], "recorded": []}
        for _ in range(ROUNDS + 1):  # The first round warms up.
            for way, taken in seconds.items():
                stream = make(client, *source, next(seeds))
                with stream, tempfile.TemporaryDirectory() as folder:
                    began = time.perf_counter()
                    if way == "recorded":
                        record(stream, folder, RATE_STEPS)
                    else:
                        for _ in itertools.islice(stream, RATE_STEPS):
                            pass
                    taken.append((time.perf_counter() - began) / RATE_STEPS)
        alone, recorded = (statistics.median(taken[1:]) for taken in seconds.values())
        kind = make.__name__.replace("_", " ")
        yield name, kind, ms(alone), ms(recorded), f"{alone / recorded:.0%}"


def sizes(client):
    with_pixels = ["x_t", "target", "source_x0_hat", "pixels"]
    streams = {
        "An image set of ten, with flips": image_set,
        "Fresh crops": fresh_crops,
        "Fresh crops, with `pixels`": partial(fresh_crops, outputs=with_pixels),
    }
    for name, make in streams.items():
        with make(client, "sd", 512) as stream, tempfile.TemporaryDirectory() as folder:
            record(stream, folder, SIZE_STEPS)
            total, parts = bytes_in(Path(folder)), bytes_in(Path(folder) / "parts")
            began = time.perf_counter()
            for _ in ddpm_prep.replay(folder):
                pass
            seconds = (time.perf_counter() - began) / SIZE_STEPS
        samples = SIZE_STEPS * BATCH_SIZE
        yield name, f"{total / samples / 1e3:.1f}", f"{parts / samples / 1e3:.1f}", ms(seconds)


def long_run(client):
    """Every picture is new, so whatever remembers pictures is tried too."""
    process, marks = psutil.Process(), [LONG_STEPS // 10, LONG_STEPS // 2, LONG_STEPS - 1]
    megabytes = []

    def measure(batch):
        if batch.step in marks:
            megabytes.append(f"{process.memory_info().rss / 1e6:.0f}")
        return {}

    items = (pixels(1, 3, 20, 20, seed=step) for step in itertools.count())
    stream = client.prepare_each(items, seed=0, schedule=ddpm_prep.Schedule.linear())
    with stream, tempfile.TemporaryDirectory() as folder:
        record(stream, folder, LONG_STEPS, keep=measure)
        for batch in ddpm_prep.replay(folder):
            measure(batch)
        began, late = time.perf_counter(), LONG_STEPS * 9 // 10
        resumed = ddpm_prep.replay(folder)
        resumed.load_state_dict(resumed.state_dict() | {"step": late})
        assert next(resumed).step == late
        seconds, size = time.perf_counter() - began, bytes_in(Path(folder))
    rows = [("Recording", *megabytes[:3]), ("Replay", *megabytes[3:])]
    title = f"Resident MB over {LONG_STEPS:,} steps, which take {size / 1e6:.0f} MB of disk"
    table(title, ["", *(f"At step {mark:,}" for mark in marks)], rows)
    print(f"\nOpening it and taking step {late:,}: {ms(seconds)} ms")


def main():
    describe_machine("safetensors", "torch")
    with tempfile.TemporaryDirectory() as folder:
        models = f"--model=cifar={CIFAR}", f"--model=sd={save_stand_in(folder)}"
        with Server(*models) as server, server.client() as client:
            header = ["Source", "Stream", "Alone, ms a step", "Recorded, ms", "Rate"]
            table(f"Recording at batch {BATCH_SIZE}", header, rates(client))
            header = ["Stream", "KB a sample", "Without shared rows", "Replay alone, ms a step"]
            title = f"Stable Diffusion's shapes, over {SIZE_STEPS * BATCH_SIZE} samples"
            table(title, header, sizes(client))
            long_run(client)


if __name__ == "__main__":
    main()
