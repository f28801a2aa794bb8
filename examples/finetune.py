"""DDPM-PA (Zhu et al., arXiv 2211.03264): adapt a pretrained DDPM to about ten photos.

    python examples/finetune.py                          a short run on bundled photographs
    python examples/finetune.py photos/ --steps 3000     the same command again resumes
    torchrun --nproc-per-node 2 examples/finetune.py photos/ --address gpu-host:50051

The server runs the frozen source model, so this process only ever holds the adapted one.
"""

import argparse
import os
import sys
from contextlib import AbstractContextManager
from pathlib import Path

import diffusers
import numpy as np
import skimage
import torch
import torch.distributed as dist
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

import ddpm_prep
import ddpm_prep_server

# The authors' weights.
WEIGHTS = {"noise": 1.0, "pairwise": 4.0, "pairwise_hf": 4.0, "hf_mse": 1.0}
BUNDLED_PHOTOS = [
    *("astronaut.png", "camera.png", "chelsea.png", "coffee.png", "coins.png"),
    *("hubble_deep_field.jpg", "ihc.png", "motorcycle_left.png", "retina.jpg", "rocket.jpg"),
]


def high_frequencies(images: Tensor) -> Tensor:
    """LH + HL + HH of a Haar wavelet transform."""
    a, b, c, d = (images[..., row::2, column::2] for row in (0, 1) for column in (0, 1))
    return ((c + d - a - b) + (b + d - a - c) + (a + d - b - c)) / 2


def pairwise_kl(adapted: Tensor, source: Tensor) -> Tensor:
    """KL(adapted || source) between each sample's softmax of cosine similarities to the others."""

    def log_softmax(images: Tensor) -> Tensor:
        unit = functional.normalize(images.flatten(1))
        count = len(unit)
        off_diagonal = (unit @ unit.T).flatten()[1:].view(count - 1, count + 1)[:, :-1]
        return off_diagonal.reshape(count, count - 1).log_softmax(dim=1)

    log_p, log_q = log_softmax(adapted), log_softmax(source)
    return (log_p.exp() * (log_p - log_q)).sum(dim=1).mean()


def losses(
    prediction: Tensor, target: Tensor, adapted_x0_hat: Tensor, source_x0_hat: Tensor, x0: Tensor
) -> dict[str, Tensor]:
    adapted_hf = high_frequencies(adapted_x0_hat)
    terms = {
        "noise": functional.mse_loss(prediction, target),
        "pairwise": pairwise_kl(adapted_x0_hat, source_x0_hat),
        "pairwise_hf": pairwise_kl(adapted_hf, high_frequencies(source_x0_hat)),
        "hf_mse": functional.mse_loss(adapted_hf, high_frequencies(x0)),
    }
    return {"total": torch.stack([WEIGHTS[name] * terms[name] for name in terms]).sum(), **terms}


def batch_losses(unet: torch.nn.Module, batch: ddpm_prep.Batch) -> dict[str, Tensor]:
    prediction = unet(batch.x_t, batch.timesteps).sample[:, : batch.shape[1]]
    x0_hat = batch.reconstruct(prediction)
    return losses(prediction, batch.target, x0_hat, batch.source_x0_hat, batch.images)


def descend(unet: torch.nn.Module, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    loss.backward()
    # Equation 15 magnifies errors at late timesteps, and with them the gradient of hf_mse.
    torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def sample(
    unet: diffusers.UNet2DModel, schedule: ddpm_prep.Schedule, shape: tuple[int, ...], steps: int
) -> np.ndarray:
    """uint8 DDIM samples, always from the same starting noise."""
    scheduler = diffusers.DDIMScheduler(
        len(schedule),
        trained_betas=schedule.betas.tolist(),
        prediction_type=schedule.prediction_type,
    )
    scheduler.set_timesteps(steps)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(unet.device)
    unet.eval()
    for t in tqdm(scheduler.timesteps, "sampling", leave=False):
        prediction = unet(x, t).sample[:, : shape[1]]
        x = scheduler.step(prediction, t, x, use_clipped_model_output=True).prev_sample
    return ((x.clamp(-1, 1) + 1) * 127.5).round().byte().cpu().numpy()


def save_grid(rows: dict[str, np.ndarray], path: Path) -> None:
    side = max(96, *(images.shape[-1] for images in rows.values())) + 4
    grid = Image.new("RGB", (64 + side * max(map(len, rows.values())), side * len(rows)), "white")
    for row, (label, images) in enumerate(rows.items()):
        ImageDraw.Draw(grid).text(
            (6, (row + 0.5) * side), label, "black", anchor="lm", font_size=14
        )
        for column, image in enumerate(images):
            tile = Image.fromarray(image.transpose(1, 2, 0).squeeze())
            tile = tile.resize((side - 4, side - 4), Image.Resampling.NEAREST)
            grid.paste(tile, (64 + column * side, row * side + 2))
    grid.save(path)


def load_unet(model: str) -> diffusers.UNet2DModel:
    try:
        return diffusers.UNet2DModel.from_pretrained(model)
    except OSError:
        return diffusers.UNet2DModel.from_pretrained(model, subfolder="unet")


def load_photos(folder: Path | None, unet: diffusers.UNet2DModel) -> np.ndarray:
    paths = [folder] if folder else [Path(skimage.data_dir, name) for name in BUNDLED_PHOTOS]
    size, channels = unet.config.sample_size, unet.config.in_channels
    return np.concatenate([ddpm_prep.load_images(p, size=size, channels=channels) for p in paths])


def connect(args: argparse.Namespace) -> AbstractContextManager[ddpm_prep.Client]:
    if args.address:
        return ddpm_prep.Client(args.address, tls_ca=args.tls_ca)
    return ddpm_prep_server.embedded(models={args.source: args.model}, device=args.device)


def train(args: argparse.Namespace, client: ddpm_prep.Client, unet: diffusers.UNet2DModel) -> None:
    rank = dist.get_rank() if dist.is_initialized() else 0
    photos = load_photos(args.photos, unet)
    stream = client.batches(
        client.upload(photos),
        batch_size=args.batch_size,
        seed=args.seed,
        steps=args.steps,
        source=args.source,
        flip=True,
        device=args.device,
    )
    optimizer = torch.optim.AdamW(unet.parameters(), args.lr, weight_decay=0, fused=True)
    checkpoint = args.out / "checkpoint.pt"
    parts = {"stream": stream, "unet": unet, "optimizer": optimizer}
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved.pop(name))

    model = torch.nn.parallel.DistributedDataParallel(unet) if dist.is_initialized() else unet
    model.train()
    done = stream.state_dict()["step"]
    progress = tqdm(stream, "training", args.steps, initial=done, disable=rank > 0)
    for batch in progress:
        # Dropout follows the step too, so a resumed run ends where an unbroken one would.
        torch.manual_seed(hash((args.seed, batch.step, rank)))
        terms = batch_losses(model, batch)
        descend(model, optimizer, terms["total"])
        progress.set_postfix({name: terms[name].item() for name in WEIGHTS}, refresh=False)
        if rank == 0 and ((batch.step + 1) % args.save_every == 0 or len(stream) == 0):
            unfinished = checkpoint.with_suffix(".tmp")
            torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
            unfinished.replace(checkpoint)

    if rank == 0:
        unet.save_pretrained(args.out / "unet")
        schedule = client.info().models[args.source].schedule
        settings = schedule, (args.samples, *photos.shape[1:]), args.sampling_steps
        after = sample(unet, *settings)
        before = sample(load_unet(args.model).to(args.device), *settings)
        save_grid(
            {"photos": photos[:10], "before": before, "after": after}, args.out / "samples.png"
        )
        print(f"wrote checkpoint.pt, unet/ and samples.png in {args.out}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("photos", nargs="?", type=Path, help="a folder; the default is scikit-image's photographs")
    add("--model", default="google/ddpm-cifar10-32", help="a hub id or folder (%(default)s)")
    add("--address", default=os.environ.get("DDPM_PREP_ADDRESS"), help="a server that hosts it")
    add("--source", default="cifar10", help="its name on that server (%(default)s)")
    add("--tls-ca", help="use TLS, with these roots")
    add("--out", type=Path, default=Path("runs/finetune"), help="(%(default)s)")
    add("--steps", type=int, default=20, help="(%(default)s)")
    add("--batch-size", type=int, default=4, help="for each rank (%(default)s)")
    add("--lr", type=float, default=5e-5, help="(%(default)s)")
    add("--seed", type=int, default=0, help="(%(default)s)")
    add("--save-every", type=int, default=100, help="steps between checkpoints (%(default)s)")
    add("--samples", type=int, default=6, help="in each row of samples.png (%(default)s)")
    add("--sampling-steps", type=int, default=20, help="(%(default)s)")
    gpu = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    add("--device", default=gpu if torch.cuda.is_available() else "cpu", help="(%(default)s)")
    args = parser.parse_args()
    if args.batch_size < 3:
        parser.error("--batch-size must be at least 3, or the pairwise losses are always 0")
    return args


def main() -> None:
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    on_gpu = args.device.startswith("cuda")
    if on_gpu:
        torch.cuda.set_device(torch.device(args.device).index or 0)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if on_gpu else "gloo")
    try:
        unet = load_unet(args.model).to(args.device)
        with connect(args) as client:
            train(args, client, unet)
    except ddpm_prep.Error as error:
        advice = "; use another --out to start afresh" if "cannot resume" in str(error) else ""
        sys.exit(f"error: {error}{advice}")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
