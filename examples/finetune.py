"""DDPM-PA (Zhu et al., arXiv 2211.03264): adapt a pretrained DDPM to about ten photos.

    python examples/finetune.py                          a short run on ten bundled sketches
    python examples/finetune.py photos/ --out runs/mine  your own; the same command resumes
    torchrun --nproc-per-node 2 examples/finetune.py photos/ --address gpu-host:50051

A server runs the frozen source model, so this process only trains the adapted one. Without
--address, that work is recorded first: see frozen_work.py.

losses.py says where the losses depart from the authors'. The recipe departs too, to fit a few
minutes on a CPU. They train a 256-pixel model on eight GPUs, at batch 24 and learning rate 1e-4,
and keep a moving average of the weights. This takes 80 steps at batch 4, clips the gradient,
anneals the rate in place of the average, and adds `tint_loss`. So short a run shows a model adapt,
but not what the method is for. For that, on a GPU: --steps 1200 --batch-size 12.
"""

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import diffusers
import numpy as np
import skimage
import torch
import torch.distributed as dist
from PIL import Image, ImageDraw
from torch import Tensor
from tqdm import tqdm

import ddpm_prep

if __package__:
    from . import frozen_work, losses
else:  # Run as a script, so its own folder is on the path.
    import frozen_work
    import losses

BUNDLED_PHOTOS = [
    *("astronaut.png", "camera.png", "chelsea.png", "coffee.png", "coins.png"),
    *("hubble_deep_field.jpg", "ihc.png", "motorcycle_left.png", "retina.jpg", "rocket.jpg"),
]
# Up to this many steps even plain fine-tuning draws no copies, so there are none to prevent.
SHORT_RUN = 300
COPY = 0.8  # A sample that correlates more than this with a target is a copy of it.


def noise_loss_alone(prediction: Tensor, target: Tensor, *_: Tensor) -> dict[str, Tensor]:
    return {"total": torch.nn.functional.mse_loss(prediction, target)}


LOSSES = {
    "ddpm-pa": losses.ddpm_pa,
    # For short runs. Undamped, 80 steps on the sketches give grey photos on white, and no drawings.
    "damped": partial(losses.ddpm_pa, centre=False, damp_pairwise=True),
    "authors": losses.authors,
    "plain": noise_loss_alone,
}


def tint_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """More weight on the mean of each channel of the noise loss. Its optimum stays the same.

    A sample's colour is settled at the noisiest timesteps, where a tiny bias in the predicted noise
    is a strong tint. The noise loss counts that as one error among a channel's thousand, so in a
    short run the tint would follow the last few batches.
    """
    return 30 * (prediction - target).mean(dim=(2, 3)).square().mean()


def batch_losses(
    unet: torch.nn.Module,
    batch: ddpm_prep.Batch,
    method: Callable[..., dict[str, Tensor]] = losses.ddpm_pa,
) -> dict[str, Tensor]:
    prediction = batch.predict(unet)
    x0_hat = batch.reconstruct(prediction)
    terms = method(prediction, batch.target, x0_hat, batch.source_x0_hat, batch.images, batch.snr)
    return terms | {"tint": tint_loss(prediction, batch.target)}


def anneal(optimizer: torch.optim.Optimizer, lr: float, share_done: float) -> None:
    """Lower the rate in a line to 0."""
    for group in optimizer.param_groups:
        group["lr"] = lr * (1 - share_done)


def descend(unet: torch.nn.Module, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    loss.backward()
    torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def sample(
    unet: diffusers.UNet2DModel, schedule: ddpm_prep.Schedule, shape: tuple[int, ...], steps: int
) -> np.ndarray:
    """uint8 samples from DDPM's ancestral sampler (DDIM at eta 1), always from the same noise.

    The result is [2, *shape]: the samples, and their twins from the negated noise. A sample's
    brightness follows its noise, so the mean colour of both has far less sampling error.
    """
    scheduler = diffusers.DDIMScheduler(
        len(schedule),
        trained_betas=schedule.betas.tolist(),
        prediction_type=schedule.prediction_type,
    )
    scheduler.set_timesteps(steps)
    generator = torch.Generator().manual_seed(0)

    def noise() -> Tensor:
        half = torch.randn(shape, generator=generator).to(unet.device)
        return torch.cat([half, -half])

    x = noise()
    unet.eval()
    for t in tqdm(scheduler.timesteps, "sampling", leave=False):
        prediction = unet(x, t).sample[:, : shape[1]]
        x = scheduler.step(
            prediction, t, x, eta=1, use_clipped_model_output=True, variance_noise=noise()
        ).prev_sample
    return ((x.clamp(-1, 1) + 1) * 127.5).round().byte().cpu().numpy().reshape(2, *shape)


def colour_gap(images: np.ndarray, targets: np.ndarray) -> float:
    """The distance between two sets' mean colours, in levels of 255."""
    ours, theirs = (np.vstack(each.mean(axis=(-2, -1))).mean(axis=0) for each in (images, targets))
    return float(np.linalg.norm(ours - theirs))


def patterns(images: np.ndarray) -> Tensor:
    """Unit vectors, whose products are correlations. A shared tint or contrast does not count."""
    centred = images - images.mean(axis=(2, 3), keepdims=True)
    return torch.nn.functional.normalize(torch.from_numpy(centred).flatten(1))


def likeness(images: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Each picture's highest correlation with a target, or with a target's mirror image."""
    with_mirrors = np.concatenate([targets, targets[..., ::-1]])
    return (patterns(images) @ patterns(with_mirrors).T).amax(dim=1).numpy()


def share_of_copies(images: np.ndarray, targets: np.ndarray) -> float:
    return float((likeness(images, targets) > COPY).mean())


def diversity(images: np.ndarray) -> float:
    """The mean over pairs of 1 - correlation. It shows a collapse, but ten copies pass it."""
    return (torch.pdist(patterns(images)) ** 2 / 2).mean().item()


def summary(targets: np.ndarray, before: np.ndarray, after: np.ndarray) -> str:
    was, now = colour_gap(before, targets), colour_gap(after, targets)
    return (
        f"mean colour: moved {1 - now / was:.0%} of the way to the targets' "
        f"(from {was:.0f} levels away to {now:.0f})\n"
        f"copies: {share_of_copies(after[0], targets):.0%} of the samples. The nearest correlates "
        f"{likeness(after[0], targets).max():.2f} with a target, and over {COPY} is a copy\n"
        f"diversity: {diversity(before[0]):.2f} before, {diversity(after[0]):.2f} after "
        "(0 is one picture repeated, 1 is unrelated pictures)"
    )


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


def load_unet(model: str, dtype: torch.dtype = torch.float32) -> diffusers.UNet2DModel:
    try:
        return diffusers.UNet2DModel.from_pretrained(model, torch_dtype=dtype)
    except OSError:
        return diffusers.UNet2DModel.from_pretrained(model, torch_dtype=dtype, subfolder="unet")


def bundled_photos(size: int | tuple[int, int], channels: int) -> np.ndarray:
    paths = [Path(skimage.data_dir, name) for name in BUNDLED_PHOTOS]
    return np.concatenate([ddpm_prep.load_images(p, size=size, channels=channels) for p in paths])


def sketch(photos: np.ndarray) -> np.ndarray:
    """Each photo's edges, as dark lines on white."""
    edges = np.stack([skimage.filters.sobel(photo.mean(axis=0)) for photo in photos])[:, None]
    ink = (edges / np.quantile(edges, 0.97, axis=(2, 3), keepdims=True)).clip(max=1) ** 1.5
    return (255 * (1 - ink)).round().astype(np.uint8).repeat(photos.shape[1], axis=1)


def load_photos(folder: Path | None, unet: diffusers.UNet2DModel) -> np.ndarray:
    size, channels = unet.config.sample_size, unet.config.in_channels
    if folder is None:
        return sketch(bundled_photos(size, channels))
    return ddpm_prep.load_images(folder, size=size, channels=channels)


def train(
    args: argparse.Namespace, unet: diffusers.UNet2DModel, stream: frozen_work.Batches
) -> None:
    rank = dist.get_rank() if dist.is_initialized() else 0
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
    progress = tqdm(stream, f"training ({args.losses})", args.steps, initial=done, disable=rank > 0)
    for batch in progress:
        # Dropout follows the step too, so a resumed run ends where an unbroken one would.
        torch.manual_seed(hash((args.seed, batch.step, rank)))
        terms = batch_losses(model, batch, LOSSES[args.losses])
        anneal(optimizer, args.lr, batch.step / args.steps)
        descend(model, optimizer, terms["total"] + terms["tint"])
        progress.set_postfix({name: term.item() for name, term in terms.items()}, refresh=False)
        if rank == 0 and ((batch.step + 1) % args.save_every == 0 or batch.step + 1 == args.steps):
            unfinished = checkpoint.with_suffix(".tmp")
            torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
            unfinished.replace(checkpoint)


def adapt(args: argparse.Namespace) -> tuple[diffusers.UNet2DModel, np.ndarray, ddpm_prep.Schedule]:
    """Returns the trained model, its photos and its schedule."""
    args.out.mkdir(parents=True, exist_ok=True)
    unet = load_unet(args.model)
    photos, recording = load_photos(args.photos, unet), frozen_work.recording_folder(args)
    with frozen_work.connect(args, args.device) as client:
        info = frozen_work.hosted_model(args, client)
        frozen_work.check_same_model(args, info, partial(load_unet, args.model))
        open_stream = partial(
            client.batches,
            client.upload(photos),
            batch_size=args.batch_size,
            seed=args.seed,
            steps=args.steps,
            source=args.source,
            flip=True,
        )
        stream = frozen_work.Batches(open_stream, recording, args.device)
        if recording:
            client.close()  # A server of our own ends here, and leaves the device to the trainer.
        train(args, unet.to(args.device), stream)
    return unet, photos, info.schedule


def report(
    args: argparse.Namespace,
    unet: diffusers.UNet2DModel,
    photos: np.ndarray,
    schedule: ddpm_prep.Schedule,
) -> None:
    unet.save_pretrained(args.out / "unet")
    settings = schedule, (args.samples, *photos.shape[1:]), args.sampling_steps
    after = sample(unet, *settings)
    before = sample(load_unet(args.model).to(args.device), *settings)
    rows = {"targets": photos[:10], "before": before[0], "after": after[0]}
    save_grid(rows, args.out / "samples.png")
    print(summary(photos, before, after))
    print(f"wrote checkpoint.pt, unet/ and samples.png in {args.out}")


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("photos", nargs="?", type=Path, help="a folder; the default is ten bundled sketches")
    add("--model", default="google/ddpm-cifar10-32", help="a hub id or folder (%(default)s)")
    add("--out", type=Path, default=Path("runs/finetune"), help="(%(default)s)")
    add("--steps", type=int, default=80, help="(%(default)s)")
    add("--batch-size", type=int, default=4, help="for each rank (%(default)s)")
    add("--lr", type=float, default=1.5e-4, help="at the first step (%(default)s)")
    add("--losses", choices=LOSSES, help=f"(ddpm-pa, or damped for up to {SHORT_RUN} steps)")
    add("--seed", type=int, default=0, help="(%(default)s)")
    add("--save-every", type=int, default=100, help="steps between checkpoints (%(default)s)")
    add("--samples", type=int, default=10, help="in each row of samples.png (%(default)s)")
    add("--sampling-steps", type=int, default=20, help="(%(default)s)")
    gpu = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    add("--device", default=gpu if torch.cuda.is_available() else "cpu", help="(%(default)s)")
    frozen_work.add_arguments(parser, source="cifar10")
    args = parser.parse_args(argv)
    args.losses = args.losses or ("damped" if args.steps <= SHORT_RUN else "ddpm-pa")
    if args.batch_size < 3:
        parser.error(
            "--batch-size must be at least 3, or the pairwise losses have nothing to compare"
        )
    if args.samples < 2:
        parser.error("--samples must be at least 2, to measure their diversity")
    return args


def main() -> None:
    args = parse_arguments()
    on_gpu = args.device.startswith("cuda")
    if on_gpu:
        torch.cuda.set_device(torch.device(args.device).index or 0)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if on_gpu else "gloo")
    try:
        adapted = adapt(args)
        if not dist.is_initialized() or dist.get_rank() == 0:
            report(args, *adapted)
    except ddpm_prep.Error as error:
        advice = "; use another --out to start afresh" if "cannot resume" in str(error) else ""
        sys.exit(f"error: {error}{advice}")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
