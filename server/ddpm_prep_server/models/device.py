"""Runs one forward pass at a time on a torch device.

The code is the same for CPU and CUDA, since torch.cpu has streams that do nothing. On CUDA two
lanes take turns at one compute stream, and each copies on a stream of its own, so one lane's copies
overlap the other's forward pass. No memory is pinned: once the device is lost, freeing a pinned
tensor aborts the process.
"""

import re
import threading
import time

import torch

from ddpm_prep._core import arrays
from ddpm_prep._core.formulas import Array, HostArray, Tensors
from ddpm_prep.errors import InvalidInput, Unavailable
from ddpm_prep_server.models.stage import Inputs, Stage
from ddpm_prep_server.telemetry import logs

_HOST = arrays.TorchKind(torch.device("cpu"))
# What a model raises when it does not take its input.
_MISFITS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_OUT_OF_MEMORY = re.compile("OutOfMemory|out of memory|can't allocate memory|_ALLOC(ATION)?_FAILED")
# cuBLAS and cuDNN say this for lack of memory, but also of a GPU or a type that they cannot use.
_PERHAPS_MEMORY = re.compile("_NOT_INITIALIZED|_INTERNAL_ERROR|an engine|a valid cuDNN algorithm")
_OUR_FAULT = re.compile("CUDA error|cuDNN|CUBLAS|an engine|BackendCompilerFailed|InductorError")
# The faults that a kernel commits on a bad index, unlike those of the hardware.
_BAD_KERNEL = re.compile("device-side assert|illegal memory access|misaligned address")


class _FatalInput(Exception):
    """The pass that raises this is the one that lost the device."""


def choose(name: str) -> torch.device:
    """The device for `--device`."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= count:
        raise InvalidInput(
            f"--device is {name} but torch {torch.__version__} finds {count} CUDA devices"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


class Device:
    """`fault` is the cause once the device is lost. Only a new process gets it back."""

    def __init__(self, device: torch.device) -> None:
        self.lanes = 2 if device.type == "cuda" else 1
        self.fault: str | None = None
        self.compute_seconds = [0.0] * self.lanes  # of each lane's last pass, without its wait
        self._device = device
        self._backend = torch.get_device_module(device)
        self._compute = self._backend.Stream()
        self._copy = [self._backend.Stream() for _ in range(self.lanes)]
        self._computing = threading.Lock()

    def run(self, lane: int, stage: Stage, inputs: Inputs) -> Tensors:
        """One forward pass, which uses `inputs` up. Raises MemoryError if it does not fit."""
        try:
            return self._run(lane, stage, inputs)
        except _FatalInput:
            # Never Unavailable: the client would take this batch to the next replica, and end it.
            raise InvalidInput(
                f"model {stage.model!r} failed on this batch, and the server is stopping; look for "
                f"an index out of range: {self.fault}"
            ) from None
        except _MISFITS as error:
            cause = logs.summary(error)
        self._wait(self._copy[lane])
        self._refuse_if_lost()
        if _OUT_OF_MEMORY.search(cause) or (len(inputs) > 1 and _PERHAPS_MEMORY.search(cause)):
            # The libraries cannot use what torch has cached. Out here, that includes the tensors
            # of the failed pass, which its traceback held.
            with self._computing:
                torch.cuda.empty_cache()
            raise MemoryError
        if _OUR_FAULT.search(cause):
            raise RuntimeError(cause)
        raise InvalidInput(f"model {stage.model!r} failed on this batch: {cause}")

    def _run(self, lane: int, stage: Stage, inputs: Inputs) -> Tensors:
        # Each step ends before the next begins, so no stream outlives the memory that it uses.
        backend, copy = self._backend, self._copy[lane]
        backend.set_device(self._device)  # It is per thread, and a lane would start on GPU 0.
        with backend.stream(copy):
            arguments = [self._upload(array) for array in inputs.arguments]
            keywords = {name: self._upload(array) for name, array in inputs.keywords.items()}
        with self._computing, backend.stream(self._compute), torch.no_grad():
            self._refuse_if_lost()
            began = time.monotonic()
            try:
                results = stage.function(*arguments, **keywords)
            finally:
                # A fault shows in whichever call comes next, under that call's own message. The
                # wait names it, and under the lock it can be no other pass's.
                self._wait(self._compute)
                if self.fault and _BAD_KERNEL.search(self.fault):
                    raise _FatalInput
            self.compute_seconds[lane] = time.monotonic() - began
            self._refuse_if_lost()
        with backend.stream(copy):
            return {name: tensor.cpu().numpy() for name, tensor in results.items()}

    def _upload(self, array: HostArray) -> Array:
        """Prompts stay as they are."""
        return array if array.dtype == object else _HOST.from_host(array).to(self._device)

    def _wait(self, stream: torch.Stream) -> None:
        """Sleep until `stream` is idle. Only a lost device fails at that."""
        on_cuda = self._device.type == "cuda"
        try:
            # Any other way of waiting for CUDA spins a core.
            idle = torch.cuda.Event(blocking=True) if on_cuda else torch.cpu.Event()
            idle.record(stream)
            idle.synchronize()
        except RuntimeError as error:
            self.fault = self.fault or logs.summary(error)

    def _refuse_if_lost(self) -> None:
        if self.fault:
            raise Unavailable("the server has lost its device, and is stopping")
