"""Takes a model's parts to their device one by one, so that the host holds about one at a time."""

import logging
import time
from collections.abc import Callable, Set
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from ddpm_prep_server.models import fingerprints
from ddpm_prep_server.models.precision import Precision, Role
from ddpm_prep_server.telemetry import logs


@dataclass(frozen=True)
class StoredPart:
    """A module that has been found, and not yet read."""

    types: Set[torch.dtype]  # of its floating tensors
    read: Callable[[torch.dtype], Any]
    origin: str  # for the log


class Placer:
    """Each part's weights are hashed in a thread of their own, while the next part loads."""

    def __init__(self, precision: Precision, device: torch.device) -> None:
        self._precision, self._device = precision, device
        self._threads = ThreadPoolExecutor(thread_name_prefix="hashing")
        self._hashes: dict[str, Future[str]] = {}

    def place(self, name: str, role: Role, stored: StoredPart) -> Any:
        began, precision = time.monotonic(), self._precision
        read_as = precision.read_as(role, stored.types)
        runs_as = precision.weights(role, stored.types)
        device = torch.device("cpu") if precision.spec.offload and role != "vae" else self._device
        module = stored.read(read_as).eval().requires_grad_(False)
        if read_as == runs_as:
            module.to(device)
            self._hashes[name] = self._hash(module)
        else:  # The fingerprint is of the weights as they are stored, so it comes first.
            self._hashes[name] = self._hash(module)
            self._hashes[name].result()
            _narrow(module, runs_as, device)
        logs.log(
            logging.INFO,
            "part loaded",
            model=precision.spec.name,
            part=name,
            origin=stored.origin,
            weights=str(runs_as).removeprefix("torch."),
            seconds=round(time.monotonic() - began, 1),
        )
        return module

    def hashes(self) -> dict[str, str]:
        """Waits for the hash of each part's weights. After that the weights may change."""
        self._threads.shutdown()
        return {name: digest.result() for name, digest in self._hashes.items()}

    def _hash(self, module: torch.nn.Module) -> Future[str]:
        return self._threads.submit(fingerprints.hash_weights, fingerprints.bare_state(module))


def _narrow(module: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Gives what `from_pretrained` would have given in `dtype`, a tensor at a time."""
    # T5 names the layers that overflow float16.
    overflowing = getattr(module, "_keep_in_fp32_modules", None) if dtype == torch.float16 else None
    for name, tensor in module.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            stays_wide = set(overflowing or ()) & set(name.split("."))
            tensor.data = tensor.data.to(device).to(torch.float32 if stays_wide else dtype)
    module.to(device)
