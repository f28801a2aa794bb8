"""The models of one server. Without any, it never imports torch."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ddpm_prep.errors import InvalidInput, needs_extra
from ddpm_prep_server.models.spec import ModelSpec
from ddpm_prep_server.telemetry import logs

if TYPE_CHECKING:
    from ddpm_prep_server.models.device import Device
    from ddpm_prep_server.models.hosted import HostedModel


class ModelHost:
    def __init__(self, specs: Sequence[ModelSpec], device: str) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
            raise InvalidInput(f"--device is {device!r}; it must be auto, cpu, cuda or cuda:N")
        self.device: Device | None = None
        self.device_name = "cpu"
        self.models: dict[str, HostedModel] = {}
        if specs or device.startswith("cuda"):
            self._load(specs, device)
        else:
            logs.log(logging.INFO, "device chosen", device="cpu", asked=device)

    def _load(self, specs: Sequence[ModelSpec], device_name: str) -> None:
        if any(spec.compile for spec in specs):
            _keep_compiled_code()
        with needs_extra("models", "hosting a model"):
            from ddpm_prep_server.models.device import Device, choose
            from ddpm_prep_server.models.hosted import HostedModel
            from ddpm_prep_server.models.warm_up import warm_up

        chosen = choose(device_name)
        self.device, self.device_name = Device(chosen), str(chosen)
        logs.log(logging.INFO, "device chosen", device=self.device_name, asked=device_name)
        for spec in specs:
            logs.log(logging.INFO, "model loading", model=spec.name, location=spec.location)
            try:
                self.models[spec.name] = loaded = HostedModel(spec, chosen)
                warm_up(loaded, self.device, spec.compile)
            except Exception as error:  # A factory or a download can raise anything.
                cause = _cause(error, chosen.type)
                raise InvalidInput(
                    f"cannot load model {spec.name!r} from {spec.location}: {cause}"
                ) from error
            logs.log(
                logging.INFO,
                "model loaded",
                model=spec.name,
                family=loaded.info.family,
                parts=loaded.info.parts,
                fingerprint=loaded.info.fingerprint,
                precision=loaded.info.precision,
                prediction_type=loaded.info.schedule.prediction_type,
                look_ahead=loaded.info.look_ahead,
            )


def _cause(error: Exception, device_type: str) -> str:
    if isinstance(error, InvalidInput):
        return str(error)
    kind = type(error).__name__
    # A pass that lacks memory raises a bare MemoryError.
    if kind == "OutOfMemoryError" or (kind == "MemoryError" and device_type == "cuda"):
        return (
            "the GPU ran out of memory; add the option offload=true to keep the weights on the "
            "host, or denoiser=false if no source output is needed"
        )
    return f"{kind}: {error}"


def _keep_compiled_code() -> None:
    """torch's own place is the temporary folder, which a reboot empties. Call before its import."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(caches / "ddpm-prep" / "compiled"))
