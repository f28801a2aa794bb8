"""The server's compute alone, against torch and against a memory copy."""

from functools import partial

import numpy as np
import torch

from benchmarks.peers import in_process
from benchmarks.timing import SHAPES, describe_machine, ms, race, table
from ddpm_prep import ImageSet, Schedule
from ddpm_prep._core import formulas
from ddpm_prep._core.conditioning import Conditioning
from ddpm_prep._core.denoising import Choices, Denoising
from ddpm_prep._core.dtypes import FLOAT32
from ddpm_prep._core.layout import Layout
from ddpm_prep._core.price import Price
from ddpm_prep_server.compute import kernels, native, philox, pipeline, sampling
from ddpm_prep_server.compute.job import Job, SampleSeeds
from ddpm_prep_server.runtime import process
from tests.support.harness import normal

L = SHAPES["L"]


def seeded_batch(photos, schedule):
    positions = sampling.positions(0, L[0])
    indices = sampling.image_indices(0, positions, len(photos), L[0])
    timesteps = sampling.timesteps(0, positions, Choices(range(len(schedule))))
    denoising = Denoising(schedule, "epsilon")
    job = Job(
        Layout(L, FLOAT32, None, outputs=frozenset({"x_t", "noise"})),
        Price(0, 0),
        denoising,
        denoising.levels(L[0], None, timesteps),
        {"images": photos.gather(indices, np.zeros(L[0], bool))},
        Conditioning(),
        SampleSeeds(0, sampling.positions(0, L[0])),
    )
    tensors = {name: np.empty(L, FLOAT32) for name in job.layout.outputs}
    pipeline.run(job, None, tensors)
    return tensors


def rows():
    def row(work, peer, ours, theirs, bytes_ratio=1):
        times = race({"ours": ours, "theirs": theirs}, seconds=1.5)
        ratio = times["theirs"] / times["ours"] * bytes_ratio
        return work, ms(times["ours"]), peer, ms(times["theirs"]), f"{ratio:.2f}x"

    photos, schedule = ImageSet(in_process.photos(L), {}), Schedule.linear()
    draw = in_process.drawer(L)
    yield row(
        "gather, noise and x_t, L",
        "torch + diffusers",
        lambda: seeded_batch(photos, schedule),
        draw,
    )

    torch.set_num_threads(1)
    native.CORES = 1
    yield row(
        "noise, L, one core",
        "torch.randn",
        lambda: philox.fill(np.empty(L, FLOAT32), 0, 0),
        lambda: torch.randn(L),
    )
    kernel = kernels.FUSED[formulas.add_noise]
    for label, shape in ("one piece of L", (2, *L[1:])), ("all of XL", SHAPES["XL"]):
        images, noise, out = normal(3, *shape).reshape(3, -1)
        scales = [scale.ravel() for scale in formulas.scales(np.full(shape[0], 0.5), FLOAT32)]
        yield row(
            f"the noising kernel, {label}, one core, by bytes moved",
            "memory copy",
            partial(kernel, 0, out.size, images, noise, *scales, out),
            partial(np.copyto, out, images),
            bytes_ratio=3 / 2,  # The kernel moves three arrays and a copy two.
        )


if __name__ == "__main__":
    describe_machine("numba", "torch")
    process.reuse_freed_memory()  # as the server does; torch gains from it too
    table("Median ms", ["Work", "ours", "Against", "theirs", "Ratio"], rows())
