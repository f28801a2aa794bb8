"""What a DDPM-PA step on a text-to-image pipeline costs, beside fine-tuning on cached latents.

The trainers take turns, and compare their reconstructions as latents.

cpu     Float32 at batch 3 and 128 pixels, with stabilityai/sd-vae-ft-mse and a narrow UNet. The
        trainers are pinned to one core, and the server to another.
cuda    Bfloat16, with a LoRA at batch 1 and the whole UNet at batch 4, in the shapes of Stable
        Diffusion 1.5 and SDXL. It also times the server alone. It downloads nothing. All processes
        share one GPU, which should have 80 GB, and nothing else may use it.
small   What `cuda` does, with tiny pipelines on the CPU. It only shows that the script runs.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from benchmarks import pipeline_trainers, random_pipelines, trainers
from benchmarks.pipeline_trainers import Cache, Training, open_stream
from benchmarks.timing import describe_machine, ms, race, table
from benchmarks.trainers import IN_PROCESS, PLAIN, REPLAYED, Turns
from tests.support import pipelines

LORA, FULL = {"lora": True, "batch_size": 1}, {"lora": False, "batch_size": 4}
TORCH_THREADS = 16  # what torch takes on a GPU host, and what once made `next` slow


@dataclass(frozen=True)
class Case:
    make_pipeline: Callable
    pixels: int
    ways_to_train: list[dict]
    steps_a_turn: int
    samples_alone: int  # that a stream gives with no trainer; 0 leaves that out
    dtype: torch.dtype = torch.bfloat16
    model_options: str = ""


def small_case(family, ways_to_train):
    make = partial(pipelines.build, family)
    return Case(make, 16, ways_to_train, 2, 16, model_options="look_ahead=4")


NARROW = random_pipelines.narrow_stable_diffusion
CASES = {
    "cpu": {"sd": Case(NARROW, 128, [FULL | {"batch_size": 3}], 2, 0, torch.float32)},
    "cuda": {
        "sd": Case(random_pipelines.stable_diffusion, 512, [LORA, FULL], 64, 512),
        "sdxl": Case(random_pipelines.sdxl, 1024, [LORA], 32, 128),
    },
    "small": {"sd": small_case("sd", [LORA, FULL]), "sdxl": small_case("sdxl", [LORA])},
}


def save(case, training):
    pipeline = case.make_pipeline()
    pipeline.save_pretrained(training.folder)
    pipeline_trainers.save_cache(pipeline.to(training.device), training.folder, training.pixels)
    print(f"\nThe UNet has {pipeline.unet.num_parameters() / 1e6:.4g} million parameters.")


@torch.no_grad()
def bare_pass_seconds(training):
    """The UNet alone, in the narrow type and at batch 1."""
    unet, cache = training.load("unet", training.dtype), Cache(training)
    x0, rows = next(cache.samples())
    x_t, t, *_ = cache.noised(x0)
    contender = {"bare": lambda: cache.predict(unet, x_t, t, rows).sum().item()}
    return race(contender, seconds=2, warm_up=2)["bare"]


def others_gpu_bytes():
    """What all other processes hold on the GPU, together with this one's context."""
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def stream_alone(training, client, server, samples, server_bytes):
    """Seconds a sample from the first request to the last batch, and the server's most memory."""
    steps, most = samples // training.batch_size, 0
    for count in max(1, steps // 8), steps:  # The first stream warms the server up.
        server.seconds_until_idle()
        with open_stream(training, client, next(trainers.seeds), training.device) as stream:
            began = time.perf_counter()
            for batch in islice(stream, count):
                batch.source_x0_hat.sum().item()
                most = max(most, server_bytes())
            seconds = time.perf_counter() - began
    return seconds / (steps * training.batch_size), most


def next_seconds(training, client, server, steps):
    """Each `next` of whole blocks, when the server has had all the time that it needs."""
    threads, times = torch.get_num_threads(), []
    torch.set_num_threads(TORCH_THREADS)
    with open_stream(training, client, next(trainers.seeds), training.device) as stream:
        batches = iter(stream)
        next(batches)
        for _ in range(steps):
            time.sleep(0.05)  # for the stream to ask, and after that for the reply to arrive
            server.seconds_until_idle()
            time.sleep(0.05)
            began = time.perf_counter()
            next(batches)
            times.append(time.perf_counter() - began)
    torch.set_num_threads(threads)
    return times


def measure_server(case, training, server, bare, server_bytes):
    def row(client, crops, batch_size):
        its = replace(training, crops=crops, batch_size=batch_size)
        seconds, most = stream_alone(its, client, server, case.samples_alone, server_bytes)
        times = next_seconds(its, client, server, max(2, case.steps_a_turn // 2))
        speed = ms(seconds), f"{bare / seconds:.2f}x"
        taking = ms(statistics.median(times)), ms(statistics.mean(times))
        return (
            "crops" if crops else "an image set",
            batch_size,
            *speed,
            f"{most / 1e9:.1f}",
            *taking,
        )

    title = f"A stream with no trainer. The bare pass takes {ms(bare)} ms at batch 1"
    header = ["Data", "Batch", "A sample, ms", "Speed over the bare pass", "Server's memory, GB"]
    header += [f"`next` on a ready batch with {TORCH_THREADS} threads, median ms", "Mean"]
    with server.client(timeout=600) as client:
        streams = [(False, 1), (False, 4), (False, 16), (True, 1), (True, 4)]
        table(title, header, [row(client, *stream) for stream in streams])


def compare_trainers(training, server, turns):
    live = "DDPM-PA, prepare_each" if training.crops else "DDPM-PA, batches"
    with tempfile.TemporaryDirectory() as recording, server.client(timeout=600) as client:
        # One batch fills the server's cache of latents, and shows how long a block is.
        with open_stream(training, client, next(trainers.seeds)) as stream:
            block = client.info().models["sd"].samples_ahead(next(iter(stream)).shape)
        turns = turns.in_whole_blocks(block // training.batch_size)
        server.seconds_until_idle()
        stream = open_stream(training, client, next(trainers.seeds))
        recording_a_step = trainers.record(stream, recording, turns)
        server.seconds_until_idle()
        contenders = {
            PLAIN: (pipeline_trainers.plain, training),
            REPLAYED: (pipeline_trainers.replayed, training, recording),
            live: (pipeline_trainers.served, training, server.address, next(trainers.seeds)),
            IN_PROCESS: (pipeline_trainers.in_process, training),
        }
        title = (
            f"{'A LoRA' if training.lora else 'The whole UNet'} at batch {training.batch_size} "
            f"and {training.pixels} pixels, on {'crops' if training.crops else 'an image set'}"
        )
        means = trainers.compare(title, contenders, training.device, server, turns)
    trainers.print_whole_cost(means, recording_a_step, server)


def measure(case, training, args, pinned):
    save(case, training)
    bare = bare_pass_seconds(training) if case.samples_alone else None
    torch.cuda.empty_cache()
    before = others_gpu_bytes() if training.device == "cuda" else 0
    spec = ",".join(filter(None, [str(training.folder), case.model_options, args.model_options]))
    hosting = f"--model=sd={spec}", f"--device={training.device}"
    with trainers.TimedServer(*hosting, prefix=pinned) as server:

        def server_bytes():
            if training.device == "cuda":
                return others_gpu_bytes() - before
            return trainers.peak_resident_bytes(server.process.pid)

        if bare and "server" in args.only:
            measure_server(case, training, server, bare, server_bytes)
        for way in case.ways_to_train:
            for data in "set", "crops":
                if data in args.only:
                    its = replace(training, crops=data == "crops", **way)
                    warm_up = 4 if training.device == "cuda" else 1
                    compare_trainers(its, server, Turns(args.rounds, case.steps_a_turn, warm_up))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, parts = parser.add_argument, ["server", "set", "crops"]
    add("sizes", nargs="?", choices=CASES, default="cpu")
    add("--family", choices=CASES["cuda"], help="leave out the other")
    add("--only", nargs="+", choices=parts, default=parts, help="the tables to print")
    add("--rounds", type=int, default=2, help="turns of each trainer (%(default)s)")
    add("--model-options", help="for the server, such as compile=true")
    args = parser.parse_args()
    if args.family not in (None, *CASES[args.sizes]):
        parser.error(f"{args.sizes} has no {args.family}")
    device = "cuda" if args.sizes == "cuda" else "cpu"
    describe_machine("torch", "diffusers", "transformers")
    if device == "cuda":
        print(torch.cuda.get_device_name())
    pinned = trainers.share_cores(device)
    for family, case in CASES[args.sizes].items():
        if args.family in (None, family):
            with tempfile.TemporaryDirectory() as folder:
                measure(case, Training(Path(folder), device, case.dtype, case.pixels), args, pinned)


if __name__ == "__main__":
    main()
