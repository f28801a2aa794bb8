"""What examples/finetune.py makes of ten pictures, beside plain fine-tuning on the same batches.

short   The example's defaults: how far 80 steps adapt.
long    1,200 steps at batch 12: whether the samples become copies. It needs a GPU, or many hours.

Each run has one thread, and several run at once. The sets, and a grid of samples for each, go to
--out. Any other option goes to the example, so `long --steps 2 --samples 2` shows that it runs.
"""

import argparse
import multiprocessing
import os
import tempfile
from pathlib import Path

import diffusers
import numpy as np
from PIL import Image

from benchmarks.timing import describe_machine, table
from ddpm_prep import Schedule
from examples import finetune

LENGTHS = {
    "short": ["--losses=damped"],
    "long": [
        *("--losses=ddpm-pa", "--steps=1200", "--batch-size=12"),
        *("--samples=64", "--sampling-steps=50"),
    ],
}
SETS = "sketches", "sepia", "blue"
MOST_AT_ONCE = 3  # They may share one GPU.


def picture_sets():
    photos = finetune.bundled_photos(32, 3)
    grey = photos.mean(axis=1, keepdims=True)

    def tint(images, black, white):
        black, white = (np.reshape(colour, (3, 1, 1)) for colour in (black, white))
        return (black + (white - black) * images / 255).round().astype(np.uint8)

    return {
        "sketches": finetune.sketch(photos),
        "sepia": tint(grey, (70, 35, 5), (255, 225, 165)),
        "blue": tint(photos, (0, 20, 130), (90, 170, 255)),
    }


def draw(args, unet):
    schedule = Schedule.from_diffusers(diffusers.DDPMScheduler.from_pretrained(args.model))
    return finetune.sample(unet, schedule, (args.samples, 3, 32, 32), args.sampling_steps)


def adapt(options):
    """The samples of the example's losses and of plain fine-tuning, both from one recording."""
    samples = {}
    with tempfile.TemporaryDirectory() as folder:
        for more in [], ["--losses=plain"]:
            args = finetune.parse_arguments([*options, *more, f"--recording={folder}/recording"])
            args.out = Path(folder, args.losses)
            unet, *_ = finetune.adapt(args)
            samples[args.losses] = draw(args, unet)
    return samples


def main():
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("length", nargs="?", choices=LENGTHS, default="short")
    add("--sets", nargs="+", choices=SETS, default=SETS)
    add("--seeds", nargs="+", type=int, default=[0, 1])
    add("--out", type=Path, default=Path("runs/adaptation"))
    own, options = parser.parse_known_args()
    options, out = [*LENGTHS[own.length], *options], own.out / own.length
    args = finetune.parse_arguments(options)
    describe_machine("torch", "diffusers")
    sets = {name: pictures for name, pictures in picture_sets().items() if name in own.sets}
    for name, pictures in sets.items():
        (out / name).mkdir(parents=True, exist_ok=True)
        for index, picture in enumerate(pictures):
            Image.fromarray(picture.transpose(1, 2, 0)).save(out / name / f"{index}.png")

    def rows(results):
        before = draw(args, finetune.load_unet(args.model).to(args.device))
        for name, targets in sets.items():
            grid = {"targets": targets, "source": before[0][:12]}
            gap = finetune.colour_gap(before, targets)
            for seed in own.seeds:
                for method, after in next(results).items():
                    grid[f"{method.removeprefix('ddpm-')} {seed}"] = after[0][:12]
                    finetune.save_grid(grid, out / f"{name}.png")
                    copies = finetune.share_of_copies(after[0], targets)
                    moved = 1 - finetune.colour_gap(after, targets) / gap
                    diversity = finetune.diversity(after[0])
                    yield name, seed, method, f"{copies:.0%}", f"{moved:.0%}", f"{diversity:.2f}"
        print(f"\nThe source model's diversity is {finetune.diversity(before[0]):.2f}.")
        print(f"The grids are in {out}.")

    os.environ["OMP_NUM_THREADS"] = "1"  # For the processes below.
    runs = [[str(out / name), *options, f"--seed={seed}"] for name in sets for seed in own.seeds]
    title = f"{args.steps} steps at batch {args.batch_size}, then {args.samples} samples"
    header = ["Set", "Seed", "Losses", "Copies", "Colour moved", "Diversity"]
    at_once = min(len(runs), len(os.sched_getaffinity(0)), MOST_AT_ONCE)
    with multiprocessing.get_context("spawn").Pool(at_once) as pool:
        table(title, header, rows(pool.imap(adapt, runs)))


if __name__ == "__main__":
    main()
