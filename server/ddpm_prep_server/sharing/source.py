"""A hosted model as one call uses it: each pass comes from the cache, or runs in its turn."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ddpm_prep._core import layout
from ddpm_prep._core.conditioning import Conditioning
from ddpm_prep._core.formulas import HostArray, Tensors
from ddpm_prep._core.layout import Padding
from ddpm_prep.errors import InvalidInput
from ddpm_prep_server.compute.job import overflow_advice
from ddpm_prep_server.models.stage import Inputs, Stage, stack
from ddpm_prep_server.sharing.cache import OutputCache
from ddpm_prep_server.sharing.turns import ForwardPass, QueuedCall, Turns

if TYPE_CHECKING:
    from ddpm_prep_server.models.hosted import HostedModel


@dataclass(frozen=True)
class SharedSource:
    """The VAE and the text encoders take one sample a pass.

    So a picture's latents and a prompt's embedding are cached singly, and have the same bits
    whatever batch they come in. Only the denoiser gains much from large passes.
    """

    model: HostedModel
    call: QueuedCall
    turns: Turns
    cache: OutputCache

    def encode(self, pixels: HostArray) -> tuple[HostArray, HostArray]:
        posterior = self._run(self.model.encode, Inputs((pixels,)), samples_per_pass=1)
        return posterior["mean"], posterior["std"]

    def decode(self, x0_hat: HostArray) -> HostArray:
        return self._run(self.model.decode, Inputs((x0_hat,)), samples_per_pass=1)["pixels"]

    def embed(self, prompts: Sequence[str]) -> Tensors:
        inputs, info = Inputs((np.array(prompts, object),)), self.model.info
        embeddings = self._run(self.model.embed, inputs, samples_per_pass=1)
        if not all(np.isfinite(rows).all() for rows in embeddings.values()):
            raise InvalidInput(
                f"model {info.name!r} gave a prompt NaN or infinity{overflow_advice(info)}"
            )
        return embeddings

    def predict(
        self, x_t: HostArray, timesteps: HostArray, given: Conditioning, padding: Padding
    ) -> HostArray:
        info, count = self.model.info, len(x_t)
        conditions = info.default_conditions(x_t.shape) | dict(given.arrays)
        if given.prompts:
            conditions |= self.embed(given.prompts)
        inputs = Inputs((x_t, timesteps), conditions)
        if any(padding):
            inputs = inputs[[0] * padding.before + [*range(count)] + [0] * padding.after]
        outputs = self._run(self.model.predict, inputs, info.samples_per_pass(x_t.shape))
        return outputs["prediction"][padding.before : padding.before + count]

    def cuts_any(self, prompts: Iterable[str]) -> bool:
        return any(map(self.model.is_cut, set(prompts)))

    def _run(self, stage: Stage | None, inputs: Inputs, samples_per_pass: int) -> Tensors:
        assert stage
        # Copies, because the inputs may lie in shared memory. A client that changed them between
        # the hash and the pass would leave a wrong result in the cache for others.
        parts = [inputs[rows].copy() for rows in layout.cut(len(inputs), samples_per_pass)]
        started = [self._start(stage, part) for part in parts]
        return stack([self._finish(*each) for each in started])

    def _start(self, stage: Stage, inputs: Inputs) -> tuple[ForwardPass, bool]:
        """The pass, and whether it is this call's own. If not, another call runs it or has."""
        outputs, is_own = self.cache.find_or_add(stage, inputs)
        forward_pass = ForwardPass(stage, inputs, outputs)
        if is_own:
            self.turns.submit(self.call, forward_pass)
        return forward_pass, is_own

    def _finish(self, forward_pass: ForwardPass, is_own: bool) -> Tensors:
        while not is_own:
            either: list[Future[Any]] = [forward_pass.outputs, self.call.dismissed]
            wait(either, return_when=FIRST_COMPLETED)
            if self.call.dismissed.done():
                self.call.dismissed.result()  # raises the reason
            if not forward_pass.outputs.exception():
                break
            # The other call may just have been cancelled, so its failure is not ours.
            forward_pass, is_own = self._start(forward_pass.stage, forward_pass.inputs)
        return forward_pass.outputs.result()
