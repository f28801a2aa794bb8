"""A hosted model against the bare forward pass, and what each model option gains and costs.

On the CPU the model is google/ddpm-cifar10-32 at batches 2 and 8. On CUDA, which needs no download,
they are UNets with random weights: one of that shape, and one of google/ddpm-celebahq-256's at
batch 24.
"""

import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import diffusers
import torch

from benchmarks.timing import describe_machine, ms, race, table
from tests.support.harness import Server
from tests.support.models import CIFAR, cifar_shaped, photographs, save

NO_CACHE = "--max-cache-bytes=0"  # or repeated calls would not run the model
TIMESTEPS = (499, 900, 999)
HEADER = ["Options", "Bare float32, ms", "Hosted, ms", "Ratio", "Images a second"]
HEADER += [f"RMS error, t={t}" for t in TIMESTEPS]
OPTIONS = ["", ",autocast=bfloat16", ",compile=true", ",autocast=bfloat16,compile=true"]
CUDA_OPTIONS = ["", ",tf32=false", ",tf32=true", ",autocast=float16", *OPTIONS[1:]]


def unet_256():
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        sample_size=256,
        block_out_channels=(128, 128, 256, 256, 512, 512),
        attention_head_dim=None,
        down_block_types=("DownBlock2D",) * 4 + ("AttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "AttnUpBlock2D") + ("UpBlock2D",) * 4,
    )
    return unet.eval()


def measure(unet, client, count):
    images = photographs(unet.config.sample_size).repeat(count, 1, 1, 1)[:count]
    hosted, errors = partial(client.prepare, images, seed=0, source="m"), []
    for _ in range(3):
        hosted()
    for t in TIMESTEPS:
        batch = hosted(timesteps=t)
        inputs = batch.x_t.to(unet.device), batch.timesteps.to(unet.device)
        exact = batch.reconstruct(unet(*inputs)).cpu()
        errors.append(f"{(batch.source_x0_hat - exact).square().mean().sqrt():.2g}")
    contenders = {"bare": lambda: unet(*inputs).sample.sum().item(), "hosted": hosted}
    bare, hosted = race(contenders, seconds=1, rounds=9, warm_up=0).values()
    return ms(bare), ms(hosted), f"{hosted / bare:.2f}x", f"{count / hosted:.1f}", *errors


def rows(unet, location, count, options):
    with ExitStack() as stack, torch.no_grad():
        # The servers compile side by side, and all are idle before any is timed.
        model, device = f"--model=m={location},micro_batch={count}", f"--device={unet.device}"
        servers = [
            stack.enter_context(Server(model + o, device, NO_CACHE, wait=False)) for o in options
        ]
        for server in servers:
            server.await_serving(seconds=1800)
        for option, server in zip(options, servers, strict=True):
            with server, server.client() as client:
                yield option[1:] or "default", *measure(unet, client, count)


def main(devices):
    describe_machine("torch", "diffusers")
    torch.backends.cudnn.allow_tf32 = False  # The reference is full float32 too.
    if "cuda" in devices and not torch.cuda.is_available():
        print("\nSkipped CUDA: torch finds no CUDA device")
    elif "cuda" in devices:
        for make, count in (cifar_shaped, 8), (unet_256, 24):
            with tempfile.TemporaryDirectory() as folder:
                unet = make().cuda()
                title = f"{unet.config.sample_size} pixels a side on {torch.cuda.get_device_name()}"
                table(title, HEADER, rows(unet, save(Path(folder), unet), count, CUDA_OPTIONS))
    if "cpu" in devices:
        unet = diffusers.UNet2DModel.from_pretrained(CIFAR)
        for count, options in (2, [""]), (8, OPTIONS):
            table(f"{CIFAR} on the CPU, batch {count}", HEADER, rows(unet, CIFAR, count, options))


if __name__ == "__main__":
    main(sys.argv[1:] or ["cuda", "cpu"])
