"""The trainers that `pipeline` compares: the same model and precision, with batches four ways."""

from dataclasses import dataclass
from pathlib import Path

import diffusers
import peft
import torch
from diffusers.training_utils import cast_training_params
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, Dataset

from benchmarks import trainers
from ddpm_prep import Client, replay
from examples import losses
from tests.support import models

CAPTIONS, SOURCE_PROMPT = ["an astronaut", "a cat", "a cup of coffee", "a rocket"], "a photo"
LORA_RANK = 16


@dataclass(frozen=True)
class Training:
    folder: Path  # of the pipeline, and of the cache that `save_cache` writes
    device: str
    dtype: torch.dtype  # of frozen weights, and of autocast
    pixels: int
    batch_size: int = 1
    lora: bool = False
    crops: bool = False

    def load(self, part, dtype):
        model = diffusers.AutoModel.from_pretrained(
            str(self.folder), subfolder=part, torch_dtype=dtype
        )
        return model.to(self.device)

    def unet_to_train(self):
        unet = self.load("unet", self.dtype if self.lora else torch.float32)
        if self.lora:
            attention = ["to_q", "to_k", "to_v", "to_out.0"]
            unet.requires_grad_(False)
            unet.add_adapter(peft.LoraConfig(r=LORA_RANK, target_modules=attention))
            cast_training_params(unet, torch.float32)
        return unet.train()

    def autocast(self):
        return torch.autocast(self.device, self.dtype, enabled=self.dtype != torch.float32)


class Crops(Dataset):
    """One epoch that outlasts the benchmark. An item is a fresh crop, and its photo's number."""

    def __init__(self, side):
        self.side, self.photos = side, models.photographs(2 * side)

    def __len__(self):
        return 5000  # Shuffling many more would show in a short stream's time.

    def __getitem__(self, index):
        row, (top, left) = index % len(self.photos), torch.randint(self.side + 1, (2,))
        return self.photos[row, :, top : top + self.side, left : left + self.side], row


@torch.no_grad()
def encode(vae, images):
    posterior = vae.encode((images.to(vae.device) / 127.5 - 1).to(vae.dtype)).latent_dist
    return posterior.sample().float() * vae.config.scaling_factor


@torch.no_grad()
def save_cache(pipeline, folder, pixels):
    """Each photo's latents, and the embeddings of the captions and then of the source's prompt."""
    prompts = [*CAPTIONS, SOURCE_PROMPT]
    hidden, _, *pooled = pipeline.encode_prompt(
        prompts, device=pipeline.device, num_images_per_prompt=1, do_classifier_free_guidance=False
    )
    added = {}
    if pooled:  # SDXL
        time_ids = torch.tensor([[pixels, pixels, 0.0, 0.0, pixels, pixels]] * len(prompts))
        added = {"text_embeds": pooled[0], "time_ids": time_ids}
    latents = encode(pipeline.vae, models.photographs(pixels))
    torch.save((latents, hidden, added), folder / "cache.pt")


class Cache:
    """What a trainer without a server keeps on its device."""

    def __init__(self, training):
        self._training, device = training, training.device
        self.latents, self._hidden, self._added = torch.load(training.folder / "cache.pt", device)
        scheduler = diffusers.DDPMScheduler.from_pretrained(training.folder, subfolder="scheduler")
        self._alpha_bars = scheduler.alphas_cumprod.to(device)
        self.source_rows = torch.full((training.batch_size,), len(CAPTIONS), device=device)

    def samples(self):
        """Endless batches of latents, with their captions' numbers."""
        while True:
            shape = (self._training.batch_size,)
            rows = torch.randint(len(CAPTIONS), shape, device=self._training.device)
            yield self.latents[rows], rows

    def noised(self, x0):
        noise, t = torch.randn_like(x0), torch.randint(1000, (len(x0),), device=x0.device)
        alpha_bar = self._alpha_bars[t].view(-1, 1, 1, 1)
        return alpha_bar.sqrt() * x0 + (1 - alpha_bar).sqrt() * noise, t, noise, alpha_bar

    def predict(self, unet, x_t, t, rows):
        dtype = unet.conv_in.weight.dtype  # unet.dtype walks through every module.
        added = {name: each[rows].to(dtype) for name, each in self._added.items()}
        hidden = self._hidden[rows].to(dtype)
        return unet(x_t.to(dtype), t, hidden, added_cond_kwargs=added).sample.float()


def total_loss(prediction, target, x0_hat, source_x0_hat, x0, snr):
    if len(prediction) < 3:  # Too few for a pairwise loss.
        return mse_loss(prediction, target) + mse_loss(losses.damp(x0_hat, snr), source_x0_hat)
    return losses.ddpm_pa(prediction, target, x0_hat, source_x0_hat, x0, snr)["total"]


def plain(training):
    """On cached latents and embeddings, even where the others take crops."""
    unet, cache = training.unet_to_train(), Cache(training)

    def steps():
        for x0, rows in cache.samples():
            x_t, t, noise, _ = cache.noised(x0)
            with training.autocast():
                prediction = cache.predict(unet, x_t, t, rows)
            yield mse_loss(prediction, noise), None

    return unet, steps()


def in_process(training):
    """The source and the VAE have the narrow type. All that can be cached is."""
    unet, cache = training.unet_to_train(), Cache(training)
    source, samples = training.load("unet", training.dtype), cache.samples()
    if training.crops:
        vae = training.load("vae", training.dtype)
        loader = DataLoader(Crops(training.pixels), training.batch_size, shuffle=True)
        samples = ((encode(vae, images), rows.to(training.device)) for images, rows in loader)

    def steps():
        for x0, rows in samples:
            x_t, t, noise, alpha_bar = cache.noised(x0)
            with torch.no_grad():
                frozen = cache.predict(source, x_t, t, cache.source_rows)
            with training.autocast():
                prediction = cache.predict(unet, x_t, t, rows)
            x0_hats = (
                (x_t - (1 - alpha_bar).sqrt() * p) / alpha_bar.sqrt() for p in (prediction, frozen)
            )
            yield total_loss(prediction, noise, *x0_hats, x0, alpha_bar / (1 - alpha_bar)), None

    return unet, steps()


def open_stream(training, client, seed, device=None):
    settings = {"seed": seed, "source": "sd", "batch_size": training.batch_size, "device": device}
    if not training.crops:
        photos = models.photographs(training.pixels)
        image_set = client.upload(photos, prompts=CAPTIONS, source_prompts=SOURCE_PROMPT)
        return client.batches(image_set, flip=True, **settings)

    def arguments(item):
        return {"images": item[0], "prompts": [CAPTIONS[row] for row in item[1]]}

    loader = DataLoader(Crops(training.pixels), training.batch_size, shuffle=True)
    return client.prepare_each(
        loader, arguments=arguments, source_prompts=SOURCE_PROMPT, **settings
    )


def served(training, address, seed):
    return _on_stream(training, open_stream(training, Client(address), seed, training.device))


def replayed(training, recording):
    return _on_stream(training, replay(recording, device=training.device))


def _on_stream(training, stream):
    unet = training.unet_to_train()

    def steps():
        for batch, waited in trainers.with_waits(stream):
            with training.autocast():
                prediction = batch.predict(unet)
            x0_hats = batch.reconstruct(prediction), batch.source_x0_hat
            yield total_loss(prediction, batch.target, *x0_hats, batch.images, batch.snr), waited

    return unet, steps()
