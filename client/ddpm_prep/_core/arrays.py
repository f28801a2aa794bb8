"""Carries arrays between the caller's library and NumPy.

torch and JAX are looked up in sys.modules, never imported: whoever holds such an array has already
imported its library.
"""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from ddpm_prep._core import dtypes
from ddpm_prep._core.dtypes import BFLOAT16, BOOL, FLOAT32, FLOAT64, INT64, UINT8, DType
from ddpm_prep._core.formulas import Array, HostArray
from ddpm_prep.errors import InvalidInput, needs_extra

_WHOLE = {INT64, BOOL}
_TRAVELS = {*dtypes.FLOATS.values(), UINT8, *_WHOLE}
_MAX_PINNED_BYTES = 256 << 20  # torch keeps pinned memory for good, so huge results go without


@dataclass(frozen=True)
class Kind:
    """A library and a device that results are handed back in. This base class is NumPy."""

    device: Any = None

    def from_host(self, array: HostArray) -> Array:
        """Take ownership of `array`, without waiting for the device."""
        return array

    def adopt(self, array: Array) -> Array:
        """An array of any kind, here. It is not copied if it is here already."""
        if type(kind_of(array)) is type(self):
            return array
        return self.from_host(to_host("the array", array).copy())

    def take_in(self, array: Array) -> Array:
        """`adopt`, except that an array stays in its library if a gradient would be lost."""
        kind = kind_of(array)
        return (
            array
            if type(kind) is not type(self) and kind.needs_gradient(array)
            else self.adopt(array)
        )

    def lasting(self) -> AbstractContextManager[Any]:
        """Arrays made in this block stay usable after the caller's trace or inference mode ends."""
        return nullcontext()

    def cast(self, array: Array, dtype: DType) -> Array:
        return dtypes.cast(array, dtype)

    def copy(self, array: Array) -> Array:
        return array.copy()

    def concatenate(self, parts: list[Array]) -> Array:
        return np.concatenate(parts)

    def detach(self, array: Array) -> Array:
        return array

    def is_float64(self, array: Array) -> bool:
        return bool(array.dtype == FLOAT64)

    def needs_gradient(self, array: Array) -> bool:
        return False

    def known_nonfinite(self, array: Array) -> bool:
        return not np.isfinite(array).all()


class TorchKind(Kind):
    def from_host(self, array: HostArray) -> Array:
        torch = sys.modules["torch"]
        if array.dtype == BFLOAT16:  # NumPy's is not one that torch knows.
            return self.from_host(array.view(np.int16)).view(torch.bfloat16)
        if self.device.type == "cuda" and array.nbytes <= _MAX_PINNED_BYTES:
            return self._pinned_copy(array).to(self.device, non_blocking=True)
        if array.dtype == FLOAT64 and self.device.type == "mps":  # which has no float64
            array = array.astype(FLOAT32)
        return torch.from_numpy(array).to(self.device)

    def _pinned_copy(self, array: HostArray) -> Array:
        """NumPy makes the copy. torch would wake all its threads for it, which takes far longer."""
        torch = sys.modules["torch"]
        dtype = getattr(torch, array.dtype.name)
        with torch.cuda.device(self.device):  # or each rank would open a context on GPU 0
            # The CPU is named, because the trainer may have made the GPU torch's default device.
            pinned = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=True)
        pinned.numpy()[...] = array
        return pinned

    def adopt(self, array: Array) -> Array:
        if not isinstance(array, sys.modules["torch"].Tensor):
            return super().adopt(array)
        if self.device.type != "cuda":
            return array.to(self.device)
        if array.is_pinned():  # The GPU would read it later, when the caller may have refilled it.
            array = array.clone()
        return array.to(self.device, non_blocking=True)

    def lasting(self) -> Any:
        return sys.modules["torch"].inference_mode(False)

    def cast(self, array: Array, dtype: DType) -> Array:
        return array.to(getattr(sys.modules["torch"], dtype.name))

    def copy(self, array: Array) -> Array:
        return array.clone()

    def concatenate(self, parts: list[Array]) -> Array:
        return sys.modules["torch"].cat(parts)

    def detach(self, array: Array) -> Array:
        return array.detach()

    def is_float64(self, array: Array) -> bool:
        return array.dtype is sys.modules["torch"].float64

    def needs_gradient(self, array: Array) -> bool:
        return bool(array.requires_grad)

    def known_nonfinite(self, array: Array) -> bool:
        return not array.isfinite().all()


class JaxKind(Kind):
    def from_host(self, array: HostArray) -> Array:
        return sys.modules["jax"].device_put(array, self.device)

    def lasting(self) -> Any:
        return sys.modules["jax"].ensure_compile_time_eval()

    def cast(self, array: Array, dtype: DType) -> Array:
        return array.astype(dtype)

    def copy(self, array: Array) -> Array:
        return array  # immutable

    def concatenate(self, parts: list[Array]) -> Array:
        return sys.modules["jax"].numpy.concatenate(parts)

    def detach(self, array: Array) -> Array:
        return sys.modules["jax"].lax.stop_gradient(array)

    def needs_gradient(self, array: Array) -> bool:
        return isinstance(array, sys.modules["jax"].core.Tracer)

    def known_nonfinite(self, array: Array) -> bool:
        return not self.needs_gradient(array) and super().known_nonfinite(array)


NUMPY = Kind()


def kind_of(value: object) -> Kind:
    if isinstance(value, np.ndarray):
        return NUMPY
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and isinstance(value, torch.Tensor):
        return TorchKind(value.device)
    if jax and isinstance(value, jax.core.Tracer):
        return JaxKind()
    if jax and isinstance(value, jax.Array):
        first, *others = value.devices()
        return JaxKind(None if others else first)
    return NUMPY


def kind_on(device: Any) -> Kind:
    """torch tensors on `device`."""
    with needs_extra("models", "device="):
        import torch
    try:
        # Allocating proves that the device exists, and fixes which GPU a bare "cuda" means.
        return TorchKind(torch.empty(0, device=device).device)
    except (AssertionError, RuntimeError, TypeError) as error:
        raise InvalidInput(f"device is {device!r}, which torch cannot use: {error}") from None


def unwrap(output: Any) -> Any:
    """The tensor in a diffusers output object, or in the 1-tuple of `return_dict=False`."""
    if isinstance(output, tuple) and len(output) == 1 and getattr(output[0], "ndim", 0) == 4:
        return output[0]
    return getattr(output, "sample", output)


def to_host(name: str, value: object) -> HostArray:
    """`value` as a NumPy array of a type that travels. It may share the caller's memory."""
    if type(value) is np.ndarray and value.dtype in _TRAVELS:
        return value
    try:
        array = _from_torch(value) if isinstance(kind_of(value), TorchKind) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInput(f"{name} is not a rectangular array of numbers: {error}") from None
    if array.dtype in _TRAVELS:
        return array
    if array.dtype.kind == "f":
        return array.astype(f"<f{np.clip(array.dtype.itemsize, 2, 8)}")
    if array.dtype.kind in "iu":
        return array.astype(INT64 if array.max(initial=0) < 2**63 else FLOAT64)
    holds = {"U": "text", "S": "text", "O": type(value).__name__ + " objects"}
    raise InvalidInput(
        f"{name} holds {holds.get(array.dtype.kind, array.dtype)}; it must hold real numbers"
    )


def to_host_samples(name: str, value: object) -> HostArray:
    """`to_host` for images, noise and predictions, where Python's ints count as floats."""
    array = to_host(name, value)
    if array.dtype in _WHOLE:
        return array.astype(FLOAT64 if isinstance(value, list | tuple) else FLOAT32)
    return array


def _from_torch(tensor: Any) -> HostArray:
    torch = sys.modules["torch"]
    if tensor.dtype is torch.bfloat16:
        return _from_torch(tensor.detach().view(torch.int16)).view(BFLOAT16)
    array: HostArray = tensor.numpy(force=True)
    return array
