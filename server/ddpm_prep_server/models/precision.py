"""The precision of each part. On CUDA it defaults to what the part's own users run it in."""

from collections.abc import Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ddpm_prep_server.models.spec import ModelSpec

Role = Literal["denoiser", "text encoder", "vae"]


def has_gpu_defaults(device: torch.device) -> bool:
    return device.type == "cuda"


@dataclass(frozen=True)
class Precision:
    spec: ModelSpec
    on_gpu: bool
    is_denoiser_half: bool  # by its family's default on a GPU

    def weights(self, role: Role, stored: Set[torch.dtype]) -> torch.dtype:
        """The type that a part runs in, given the types in its files."""
        spec = self.spec
        if role == "vae":  # Its latents move by 2% in bfloat16, and SDXL's overflows float16.
            return torch.float32
        if spec.weights:
            asked: torch.dtype = getattr(torch, spec.weights)
            return asked
        if not self.on_gpu or spec.tf32 is False:
            return torch.float32
        if role == "denoiser" and (spec.autocast or spec.tf32 or not self.is_denoiser_half):
            return torch.float32
        return torch.bfloat16 if torch.bfloat16 in stored else torch.float16

    def read_as(self, role: Role, stored: Set[torch.dtype]) -> torch.dtype:
        """The type that a part is read and fingerprinted in. Only `weights=` may round it."""
        running = self.weights(role, stored)
        if self.spec.weights or running == torch.float32:
            return running
        return next(iter(stored)) if len(stored) == 1 else torch.float32

    def name(self, weights: torch.dtype) -> str:
        """In words, for a model whose denoiser has such weights."""
        autocast = self.spec.autocast
        if weights != torch.float32:
            half = str(weights).removeprefix("torch.")
            return f"{half} weights" + (f", {autocast} autocast" if autocast else "")
        if autocast:
            return autocast
        if self.spec.tf32:
            return "tf32"
        return "tf32 convolutions" if self._has_tf32_convolutions else "float32"

    @contextmanager
    def applied(self, role: Role, device: torch.device) -> Iterator[None]:
        """For one pass. torch keeps its float32 precision in globals, so run one at a time."""
        autocast = self.spec.autocast if role == "denoiser" else None
        half = getattr(torch, autocast) if autocast else None
        _allow_tf32(convolutions=self._has_tf32_convolutions, products=bool(self.spec.tf32))
        try:
            with torch.autocast(device.type, half, enabled=half is not None):
                yield
        finally:
            _allow_tf32(convolutions=False, products=False)

    @property
    def _has_tf32_convolutions(self) -> bool:
        return self.on_gpu if self.spec.tf32 is None else self.spec.tf32


def _allow_tf32(convolutions: bool, products: bool) -> None:
    """Overrules whatever a factory has set. The CPU always keeps full float32."""
    backends: Any = torch.backends
    torch.set_float32_matmul_precision("high" if products else "highest")
    backends.cudnn.allow_tf32 = convolutions
    if hasattr(backends, "fp32_precision"):  # From torch 2.9 these overrule the switches above.
        backends.cudnn.conv.fp32_precision = "tf32" if convolutions else "ieee"
        backends.cudnn.rnn.fp32_precision = "tf32" if convolutions else "ieee"
        backends.mkldnn.conv.fp32_precision = backends.mkldnn.matmul.fp32_precision = "ieee"
