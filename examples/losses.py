"""The losses of DDPM-PA (Zhu et al., arXiv 2211.03264), on the scale of the authors' code.

They are there to keep a model that trains on ten pictures from drawing copies of them.

    ddpm_pa(...)    the form that did so in a long run, and still took on the pictures' look
    authors(...)    the terms of `training_fewshot_losses` in github.com/bbzhu-jy16/DomainStudio

Each difference between the two is an argument of `ddpm_pa`. Neither has the authors' term for a
learned variance, which is no part of the method: add yours if your sampler uses that variance.
Images are [batch, channels, height, width], and may be pixels or latents.
"""

from functools import cache, partial
from itertools import combinations

import torch
from torch import Tensor
from torch.nn import functional

# The authors' defaults. Their hf_mse_weight is 1, and their total multiplies that term by 0.05.
WEIGHTS = {"noise": 1.0, "pairwise": 4.0, "pairwise_hf": 4.0, "hf_mse": 0.05}


def damp(x0_hat: Tensor, snr: Tensor) -> Tensor:
    """The same values, with each sample's gradient scaled by min(1, snr).

    Equation 15 multiplies an error in the predicted noise by 1 / sqrt(snr), which reaches 157 on
    the linear schedule. Undamped, one noisy sample's gradient can drown the rest of its batch.
    """
    fixed = x0_hat.detach()
    return fixed + snr.clamp(max=1).view(-1, 1, 1, 1) * (x0_hat - fixed)


def without_mean_colour(images: Tensor) -> Tensor:
    return images - images.mean(dim=(2, 3), keepdim=True)


def high_frequencies(images: Tensor) -> Tensor:
    """LH + HL + HH of a Haar wavelet transform: (3d - a - b - c) / 2 of each block [a b; c d]."""
    return 2 * (images[..., 1::2, 1::2] - functional.avg_pool2d(images, 2))


@cache  # Making these on a GPU waits for the GPU.
def triples(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each sample with each two others, as indices of shape [triples, 1] and [triples, 2]."""
    pairs = list(combinations(range(count), 2))
    rows = [(sample, *pair) for sample in range(count) for pair in pairs if sample not in pair]
    return torch.tensor(rows, device=device).split([1, 2], dim=1)


def pairwise_kl(adapted: Tensor, source: Tensor) -> Tensor:
    """KL(source || adapted) between softmaxes of a sample's cosine similarities to two others.

    The mean is over the KL's elements, so its scale does not depend on the batch size.
    """
    count = len(adapted)
    if count < 3:
        raise ValueError(f"the batch has {count} samples; a pairwise loss needs at least 3")
    samples, others = triples(count, adapted.device)

    def log_softmax(images: Tensor) -> Tensor:
        unit = functional.normalize(images.flatten(1))
        return (unit @ unit.T)[samples, others].log_softmax(dim=1)

    log_p, log_q = log_softmax(source), log_softmax(adapted)
    return (log_p.exp() * (log_p - log_q)).mean()


def ddpm_pa(
    prediction: Tensor,
    target: Tensor,
    adapted_x0_hat: Tensor,
    source_x0_hat: Tensor,
    x0: Tensor,
    snr: Tensor,
    *,
    centre: bool = True,
    all_triples: bool = True,
    damp_hf_mse: bool = True,
    damp_pairwise: bool = False,
) -> dict[str, Tensor]:
    """Each term of `WEIGHTS`, unweighted, and their weighted sum as "total".

    Args:
        centre: Take each picture's mean colour out before comparing whole pictures. Bright
            pictures are all alike by raw cosine, and with the authors' term a model that was
            trained on white sketches stayed dark.
        all_triples: Average the pairwise terms over every three samples, where the authors draw
            three. That has the same expectation, and needs no random numbers.
        damp_hf_mse: `damp` the term that reconstructs high frequencies. Its gradient grows with
            1 / snr, so it would come almost wholly from samples that show nothing of the picture.
        damp_pairwise: `damp` the pairwise terms too. That all but turns them off: a short run
            adapts sooner, and a long one ends in copies, as plain fine-tuning does.
    """
    damped = damp(adapted_x0_hat, snr)
    adapted, source = damped if damp_pairwise else adapted_x0_hat, source_x0_hat
    if not all_triples:
        triple = torch.randperm(len(source))[:3]
        adapted, source = adapted[triple], source[triple]
    if centre:  # The high frequencies have no mean colour, so this leaves them as they are.
        adapted, source = without_mean_colour(adapted), without_mean_colour(source)
    details = high_frequencies(damped if damp_hf_mse else adapted_x0_hat)
    terms = {
        "noise": functional.mse_loss(prediction, target),
        "pairwise": pairwise_kl(adapted, source),
        "pairwise_hf": pairwise_kl(high_frequencies(adapted), high_frequencies(source)),
        "hf_mse": functional.mse_loss(details, high_frequencies(x0)),
    }
    return {"total": torch.stack([WEIGHTS[name] * terms[name] for name in terms]).sum(), **terms}


authors = partial(ddpm_pa, centre=False, all_triples=False, damp_hf_mse=False)
