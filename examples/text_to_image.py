"""Adapt a text-to-image pipeline to about ten photos, in the manner of DomainStudio.

    python examples/text_to_image.py photos/ houses/ --source-prompt "a house" --model MODEL
    accelerate launch examples/text_to_image.py ... --lora 16 --address gpu-host:50051

MODEL is Stable Diffusion 1 or 2, SDXL, SD3, Flux or DiT, whose prompts are class numbers. The
server runs the text encoders, the VAE's encoder and the frozen source model. This process holds
the denoiser that it trains, and a VAE to decode the predictions. The same command resumes.
Without --address, the server's work is recorded first: see frozen_work.py.

A step noises photos and priors, half of each on average, to one timestep. The adapted model gets
each photo's caption where the source gets --source-prompt, and both get that prompt for a prior.

The authors (Zhu et al., arXiv 2306.14153) take the noise loss from a second forward pass. This
takes all of losses.py from one, at the weights that they use for pixel models.
"""

import argparse
import os
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from safetensors import safe_open
from safetensors.torch import save_file
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

import ddpm_prep

if __package__:
    from . import frozen_work, losses
else:  # Run as a script, so its own folder is on the path.
    import frozen_work
    import losses

DTYPES = {"no": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def told(info: ddpm_prep.ModelInfo, mine: list[str], sources: list[str]) -> dict[str, Any]:
    """The keywords that give each branch its prompts, or its class numbers."""
    if info.takes_prompts:
        return {"prompts": mine, "source_prompts": sources}
    if not all(text.isdecimal() for text in mine + sources):
        sys.exit(f"error: {info.name} has no text encoder, so each prompt must be a class number")
    return {
        "conditions": {"class_labels": [int(text) for text in mine]},
        "source_conditions": {"class_labels": [int(text) for text in sources]},
    }


def upload(args: argparse.Namespace, client: ddpm_prep.Client) -> ddpm_prep.ImageSet:
    """The photos and then the priors. The fewer are repeated, so that each kind is about half."""
    paths = ddpm_prep.find_images(args.photos)
    photos = ddpm_prep.load_images(paths, size=args.size, channels=3)
    priors = ddpm_prep.load_images(args.priors, size=args.size, channels=3)
    most = max(len(photos), len(priors))
    photo_copies, prior_copies = round(most / len(photos)), round(most / len(priors))
    pictures = np.concatenate([photos] * photo_copies + [priors] * prior_copies)
    sources, captions = (
        [args.source_prompt] * len(pictures),
        captions_of(args, paths) * photo_copies,
    )
    info = client.info().models[args.source]
    return client.upload(pictures, **told(info, captions + sources[len(captions) :], sources))


def open_batches(
    args: argparse.Namespace, client: ddpm_prep.Client, device: Any
) -> frozen_work.Batches:
    open_stream = partial(
        client.batches,
        upload(args, client),
        batch_size=2 * args.batch_size,
        seed=args.seed,
        steps=args.steps,
        source=args.source,
        flip=True,
        shared_timestep=True,
    )
    return frozen_work.Batches(open_stream, frozen_work.recording_folder(args), device)


def captions_of(args: argparse.Namespace, paths: list[Path]) -> list[str]:
    return [args.prompt] * len(paths) if args.prompt else ddpm_prep.load_captions(paths)


def batch_losses(denoiser: Any, vae: Any, batch: ddpm_prep.Batch) -> dict[str, torch.Tensor]:
    def decode(latents: torch.Tensor) -> torch.Tensor:
        # A VAE's activations take gigabytes a picture, so only one picture's exist at a time.
        rows = latents.split(1)
        return torch.cat([checkpoint(batch.decode, row, vae, use_reentrant=False) for row in rows])

    prediction = batch.predict(denoiser)
    pixels, source_pixels = decode(batch.reconstruct(prediction)), decode(batch.source_x0_hat)
    return losses.ddpm_pa(prediction, batch.target, pixels, source_pixels, batch.pixels, batch.snr)


def denoiser_name(info: ddpm_prep.ModelInfo) -> str:
    return "unet" if "unet" in info.parts else "transformer"


def load_part(model: str, name: str, dtype: torch.dtype) -> Any:
    return diffusers.AutoModel.from_pretrained(model, subfolder=name, torch_dtype=dtype)


def load_models(args: argparse.Namespace, info: ddpm_prep.ModelInfo) -> tuple[Any, Any]:
    """The denoiser and the VAE. Weights that are trained are float32, and the others narrow."""
    narrow = DTYPES[args.mixed_precision]
    # Some VAEs overflow in float16.
    vae = load_part(args.model, "vae", torch.float32 if narrow == torch.float16 else narrow)
    denoiser = load_part(args.model, denoiser_name(info), narrow if args.lora else torch.float32)
    if args.gradient_checkpointing:
        denoiser.enable_gradient_checkpointing()
        vae.enable_gradient_checkpointing()
    if args.lora:
        import peft

        attention = ["to_q", "to_k", "to_v", "to_out.0"]
        config = peft.LoraConfig(r=args.lora, lora_alpha=args.lora, target_modules=attention)
        denoiser = peft.get_peft_model(denoiser, config)
    if args.float8:
        denoiser.enable_layerwise_casting(torch.float8_e4m3fn, compute_dtype=narrow)
    # In eval mode, as the source is. In train mode, each block of a DiT drops labels at random.
    return denoiser.eval(), vae.requires_grad_(False)


def keep_the_adapter(_models: object, weights: list[dict[str, Any]], _folder: object) -> None:
    weights[:] = [{name: w for name, w in each.items() if "lora_" in name} for each in weights]


def checkpoints(out: Path) -> list[Path]:
    """Oldest first."""
    return sorted(out.glob("checkpoint-" + "[0-9]" * 8))


def save_checkpoint(accelerator: Accelerator, out: Path, step: int) -> None:
    """It gets its name only once it is whole, and only then does the one before it go."""
    accelerator.save_state(out / "unfinished")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        (out / "unfinished").rename(out / f"checkpoint-{step:08}")
        for older in checkpoints(out)[:-1]:
            shutil.rmtree(older)
    accelerator.wait_for_everyone()


def check_checkpoint(args: argparse.Namespace, folder: Path) -> None:
    """Refuse to resume a run that trained other weights."""
    if not (weights := folder / "model.safetensors").exists():  # FSDP and DeepSpeed save others.
        return
    with safe_open(weights, "pt") as saved:
        names = saved.keys()
        ranks = {saved.get_slice(name).get_shape()[0] for name in names if "lora_A" in name}
    if (rank := max(ranks, default=None)) != args.lora:
        run = f"with --lora {rank}" if rank else "without --lora"
        sys.exit(f"error: {folder} is from a run {run}; use another --out to start afresh")


def save_result(args: argparse.Namespace, info: ddpm_prep.ModelInfo, denoiser: Any) -> None:
    """Write the adapted weights, and say how to draw with them."""
    name = denoiser_name(info)
    folder = args.out / ("lora" if args.lora else name)
    denoiser.save_pretrained(folder)
    path = repr(str(folder))
    if not args.lora:
        load = f"pipeline.{name} = diffusers.AutoModel.from_pretrained({path}, torch_dtype=dtype)"
    elif info.family == "dit":  # Its pipeline has no load_lora_weights.
        load = f"import peft; peft.PeftModel.from_pretrained(pipeline.{name}, {path})"
    else:
        import peft

        # PEFT's own file names each weight from the denoiser, and a pipeline from itself.
        weights = {
            key.replace("base_model.model", name, 1): weight
            for key, weight in peft.get_peft_model_state_dict(denoiser).items()
        }
        save_file(weights, folder / "pytorch_lora_weights.safetensors", {"format": "pt"})
        load = f"pipeline.load_lora_weights({path})"

    prompt = captions_of(args, ddpm_prep.find_images(args.photos))[0]
    ask = f"{prompt!r}, height={args.size}, width={args.size}"
    lines = [
        "import diffusers, torch",
        f"model, dtype = {args.model!r}, {DTYPES[args.mixed_precision]}",
        "pipeline = diffusers.DiffusionPipeline.from_pretrained(model, torch_dtype=dtype)",
        load,
        *(["pipeline.enable_model_cpu_offload()"] if denoiser.device.type == "cuda" else []),
        f"picture = pipeline({ask if info.takes_prompts else [int(prompt)]}).images[0]",
    ]
    print(f"wrote {folder}. To draw with it:", *lines, sep="\n    ")


def train(args: argparse.Namespace, client: ddpm_prep.Client, accelerator: Accelerator) -> None:
    if saved := checkpoints(args.out):
        check_checkpoint(args, saved[-1])
    info = frozen_work.hosted_model(args, client)
    if "vae" not in info.parts:
        sys.exit(f"error: the server hosts no whole pipeline named {args.source!r}; see --source")
    frozen_work.check_same_model(args, info, partial(load_part, args.model, denoiser_name(info)))
    stream = open_batches(args, client, accelerator.device)
    if saved:  # Before the weights: a checkpoint of another model is then refused by name.
        stream.load_state_dict(torch.load(saved[-1] / "custom_checkpoint_0.pkl"))
    if frozen_work.recording_folder(args):
        client.close()  # A server of our own ends here, and leaves the device to the trainer.

    set_seed(args.seed, device_specific=True)
    denoiser, vae = load_models(args, info)
    vae.to(accelerator.device)
    trained = [weight for weight in denoiser.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, args.lr or (1e-4 if args.lora else 5e-6))
    denoiser, optimizer = accelerator.prepare(denoiser, optimizer)
    accelerator.register_for_checkpointing(stream)
    if args.lora:
        accelerator.register_save_state_pre_hook(keep_the_adapter)
    if saved:
        accelerator.load_state(saved[-1], strict=not args.lora)

    done, quiet = stream.state_dict()["step"], not accelerator.is_main_process
    with tqdm(stream, "training", args.steps, initial=done, disable=quiet) as progress:
        for batch in progress:
            terms = batch_losses(denoiser, vae, batch)
            accelerator.backward(terms["total"])
            accelerator.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            progress.set_postfix({name: terms[name].item() for name in losses.WEIGHTS}, False)
            if (done := batch.step + 1) % args.save_every == 0 or done == args.steps:
                save_checkpoint(accelerator, args.out, done)
    if accelerator.is_main_process:
        save_result(args, info, accelerator.unwrap_model(denoiser))


def default_precision() -> str:
    """What `accelerate launch` was told, or else half precision on a GPU."""
    launched_with = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if launched_with != "no" or not torch.cuda.is_available():
        return launched_with
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("photos", type=Path, help="a folder, with captions in NAME.txt or metadata.jsonl")
    add("priors", type=Path, help="a folder of pictures that the model drew for --source-prompt")
    add("--source-prompt", required=True, help="what the photos show, in words the model knows")
    add("--prompt", help="one caption for all photos, in place of their own")
    add("--model", required=True, help="a hub id or folder")
    add("--out", type=Path, default=Path("runs/text_to_image"), help="(%(default)s)")
    add("--size", type=int, default=512, help="the side that pictures are cut to (%(default)s)")
    add("--lora", type=int, metavar="RANK", help="train an adapter, which needs peft")
    add("--steps", type=int, default=1000, help="(%(default)s)")
    add("--batch-size", type=int, default=2, help="a rank takes twice as many (%(default)s)")
    add("--lr", type=float, help="(5e-6, or 1e-4 with --lora)")
    add("--seed", type=int, default=0, help="(%(default)s)")
    add("--save-every", type=int, default=200, help="steps between checkpoints (%(default)s)")
    add("--mixed-precision", choices=DTYPES, default=default_precision(), help="(%(default)s)")
    add("--float8", action="store_true", help="with --lora, store the frozen weights in 8 bits")
    add(
        "--gradient-checkpointing",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="compute activations twice, to save most of their memory (on)",
    )
    frozen_work.add_arguments(parser, source="sd")
    args = parser.parse_args(argv)
    if args.float8 and not args.lora:
        parser.error("--float8 needs --lora, since weights of 8 bits cannot be trained")
    if args.batch_size < 2:
        parser.error("--batch-size must be at least 2, or the pairwise losses have too few samples")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    accelerator = Accelerator(mixed_precision=args.mixed_precision)
    try:
        with frozen_work.connect(args, accelerator.device) as client:
            train(args, client, accelerator)
    except ddpm_prep.Error as error:
        advice = f"; that state is from the checkpoint in {args.out}, so use another --out"
        sys.exit(f"error: {error}{advice if 'cannot resume' in str(error) else ''}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
