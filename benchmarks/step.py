"""What a DDPM-PA step costs the trainer, beside plain fine-tuning and in-process DDPM-PA.

The models are google/ddpm-cifar10-32 and a small UNet, at batch 4. Each trainer is a process pinned
to one core, and the server is pinned to another. The trainers take turns, a few steps at a time.

With the argument `cuda`, all weights are random and nothing is pinned. The server takes the second
GPU if there is one, and else shares the trainers'.
"""

import argparse
import copy
import tempfile
import time
from pathlib import Path

import diffusers
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks import trainers
from benchmarks.timing import describe_machine
from benchmarks.trainers import IN_PROCESS, PLAIN, REPLAYED, Turns
from ddpm_prep import Client, replay
from examples import finetune
from examples.losses import ddpm_pa
from tests.support import models

BATCH, SIZE = 4, 32
BATCHES, EACH, IN_LOOP = "DDPM-PA, batches", "DDPM-PA, prepare_each", "DDPM-PA, prepare in the loop"
ON_A_SET, ON_CROPS = "an image set", "a DataLoader with random crops"
MODES = {
    ON_A_SET: (PLAIN, REPLAYED, BATCHES, IN_PROCESS),
    ON_CROPS: (PLAIN, EACH, IN_LOOP, IN_PROCESS),
}

SMALL = {"sample_size": SIZE, "block_out_channels": (32, 64), "layers_per_block": 2}


class Crops(Dataset):
    """One epoch that outlasts the benchmark."""

    def __init__(self):
        self.photos = models.photographs(2 * SIZE)

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        top, left = torch.randint(SIZE + 1, (2,))
        return self.photos[index % len(self.photos), :, top : top + SIZE, left : left + SIZE]


def pixel_batches(data):
    if data == ON_CROPS:
        yield from DataLoader(Crops(), BATCH, shuffle=True)
    photos = models.photographs(SIZE)
    while True:
        yield photos[torch.randperm(len(photos))[:BATCH]]


def open_stream(client, data, seed, device=None):
    settings = {"seed": seed, "source": "m", "device": device}
    if data == ON_CROPS:
        return client.prepare_each(pixel_batches(data), **settings)
    return client.batches(client.upload(models.photographs(SIZE)), batch_size=BATCH, **settings)


def prepared_in_the_loop(client, data, seed, device):
    for step, images in enumerate(pixel_batches(data)):
        began = time.perf_counter()
        batch = client.prepare(images, step=step, seed=seed, source="m", device=device)
        yield batch, time.perf_counter() - began


def local_steps(mode, unet, pixels):
    source = copy.deepcopy(unet).eval().requires_grad_(False) if mode == IN_PROCESS else None
    scheduler = diffusers.DDPMScheduler()
    for images in pixels:
        x0 = images.to(unet.device) / 127.5 - 1
        noise, t = torch.randn_like(x0), torch.randint(1000, (BATCH,), device=unet.device)
        x_t = scheduler.add_noise(x0, noise, t)
        frozen = source(x_t, t).sample if source else None
        prediction = unet(x_t, t).sample
        if source:
            alpha_bar = scheduler.alphas_cumprod[t].view(-1, 1, 1, 1)
            hats = (
                (x_t - (1 - alpha_bar).sqrt() * p) / alpha_bar.sqrt() for p in (prediction, frozen)
            )
            snr = alpha_bar / (1 - alpha_bar)
            yield ddpm_pa(prediction, noise, *hats, x0, snr)["total"], None
        else:
            yield torch.nn.functional.mse_loss(prediction, noise), None


def start(model, data, mode, device, address, seed, recording):
    unet = finetune.load_unet(model).to(device).train()
    if mode in (PLAIN, IN_PROCESS):
        return unet, local_steps(mode, unet, pixel_batches(data))
    if mode == REPLAYED:
        batches = trainers.with_waits(replay(recording, device=device))
    elif mode == IN_LOOP:
        batches = prepared_in_the_loop(Client(address), data, seed, device)
    else:
        batches = trainers.with_waits(open_stream(Client(address), data, seed, device))
    return unet, ((finetune.batch_losses(unet, b)["total"], waited) for b, waited in batches)


def compare(name, model, data, device, server, turns):
    with tempfile.TemporaryDirectory() as recording, server.client() as client:
        block = client.info().models["m"].samples_ahead((BATCH, 3, SIZE, SIZE))
        turns = turns.in_whole_blocks(block // BATCH)
        if REPLAYED in MODES[data]:
            stream = open_stream(client, data, next(trainers.seeds))
            recording_a_step = trainers.record(stream, recording, turns)
        contenders = {
            mode: (
                start,
                model,
                data,
                mode,
                device,
                server.address,
                next(trainers.seeds),
                recording,
            )
            for mode in MODES[data]
        }
        means = trainers.compare(f"{name} on {data}", contenders, device, server, turns)
    if REPLAYED in means:
        trainers.print_whole_cost(means, recording_a_step, server)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--small", action="store_true", help="leave out the CIFAR model")
    parser.add_argument("--rounds", type=int, default=2, help="turns of each trainer (%(default)s)")
    args = parser.parse_args()
    describe_machine("torch", "diffusers")
    on_gpu, pinned = args.device == "cuda", trainers.share_cores(args.device)
    its_device = f"cuda:{min(1, torch.cuda.device_count() - 1)}" if on_gpu else "cpu"
    if on_gpu:
        print(f"{torch.cuda.get_device_name()}: trainers on cuda:0, the server on {its_device}")

    def measure(name, model, datas, steps):
        turns = Turns(args.rounds, 128, 4) if on_gpu else Turns(args.rounds, steps)
        hosting = f"--model=m={model}", f"--device={its_device}"
        with trainers.TimedServer(*hosting, prefix=pinned) as server:
            for data in datas:
                compare(name, model, data, args.device, server, turns)

    with tempfile.TemporaryDirectory() as folder:

        def saved(name, unet):
            return str(models.save(Path(folder, name), unet, flat=True))

        if not args.small:
            cifar = saved("cifar", models.cifar_shaped()) if on_gpu else models.CIFAR
            measure("The CIFAR model", cifar, MODES, steps=3)
        small = saved("small", models.small_unet(**SMALL))
        measure("A small UNet", small, MODES if args.small else [ON_CROPS], steps=16)


if __name__ == "__main__":
    main()
