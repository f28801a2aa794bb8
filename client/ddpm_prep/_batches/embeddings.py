"""A model's embeddings of the trainer's prompts. Each is fetched once, and then cached."""

import threading
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, TypeVar

from ddpm_prep._batches import pieces
from ddpm_prep._core import layout, price
from ddpm_prep._core.arrays import Kind
from ddpm_prep._core.formulas import Array, Tensors
from ddpm_prep._core.info import ModelInfo
from ddpm_prep._transport.calls import Sender
from ddpm_prep._wire import codec, framing
from ddpm_prep._wire.info import check_same_model, naming_mismatches
from ddpm_prep.errors import Error
from ddpm_prep.v1 import prep_pb2

V = TypeVar("V")

_HOST_BYTES = 512 << 20  # 2,000 prompts of Stable Diffusion's, or 60 of Flux's
_DEVICE_BYTES = 32 << 20  # It is the trainer's memory, so this is just enough for a few captions.


class Embeddings:
    """Threads may share it. An embedding is a dict of the denoiser's conditions, one row each."""

    def __init__(self, model: ModelInfo) -> None:
        self.some_prompt_was_cut = False
        self._model = model
        self._on_host = _Recent[Tensors](_HOST_BYTES // model.embedding_bytes)
        self._on_device = _Recent[dict[str, Array]](_DEVICE_BYTES // model.embedding_bytes)
        self._fetching = threading.Lock()
        self._has_warned = False

    def fetch(self, sender: Sender, caller_id: str, prompts: Sequence[str]) -> dict[str, Tensors]:
        """Each prompt's embedding. The server is asked only for those that are not cached."""
        found = self._cached(prompts)
        if len(found) == len(set(prompts)):
            return found
        # The calls in flight tend to need the same prompts, so one fetches while the others wait.
        has_lock = self._fetching.acquire(timeout=min(sender.connection.timeout, 3600))
        try:
            found |= self._cached(prompts)
            missing = [prompt for prompt in dict.fromkeys(prompts) if prompt not in found]
            for rows in layout.cut(len(missing), self._prompts_per_call(sender)):
                found |= self._call(sender, caller_id, missing[rows])
                sender.heartbeat.beat()
        finally:
            if has_lock:
                self._fetching.release()
        return found

    def stack(
        self, prompts: Sequence[str], fetched: Mapping[str, Tensors], kind: Kind
    ) -> dict[str, Array]:
        """New arrays with a row for each prompt. Recent prompts are not sent to a GPU again."""
        rows = []
        for prompt in prompts:
            if (row := self._on_device.get((kind, prompt))) is None:
                row = {name: kind.from_host(array) for name, array in fetched[prompt].items()}
                self._on_device.put((kind, prompt), row)
            rows.append(row)
        return {name: kind.concatenate([row[name] for row in rows]) for name in rows[0]}

    def warn_if_cut(self) -> None:
        """Call this in the trainer's thread, where its filters for warnings apply."""
        if self.some_prompt_was_cut and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"a prompt is longer than model {self._model.name!r} reads, so its end is cut off, "
                "as in the pipeline itself; this is said only once",
                stacklevel=5,
            )

    def _cached(self, prompts: Sequence[str]) -> dict[str, Tensors]:
        return {prompt: found for prompt in prompts if (found := self._on_host.get(prompt))}

    def _prompts_per_call(self, sender: Sender) -> int:
        model, limits = self._model, sender.connection.limits
        server_bytes = price.of_conditions(model, 0, prompts=1)
        most = pieces.max_samples_with_model(model.embedding_bytes, server_bytes, limits)
        return min(most, model.micro_batch)

    def _call(self, sender: Sender, caller_id: str, prompts: list[str]) -> dict[str, Tensors]:
        model = self._model
        wanted = prep_pb2.ModelCall(
            name=model.name, caller_id=caller_id, full_fingerprint=model.full_fingerprint
        )
        request = prep_pb2.EmbedRequest(model=wanted, prompts=prompts)
        with naming_mismatches(model):
            raw = sender.call("Embed", request.SerializeToString())
        reply, _ = framing.decode(prep_pb2.EmbedResponse, raw)
        check_same_model(model, reply)
        if reply.prompt_cut:
            self.some_prompt_was_cut = True
        arrays = {name: codec.read_tensor(name, rows) for name, rows in reply.conditions.items()}
        if any(len(rows) != len(prompts) for rows in arrays.values()):
            raise Error(f"the server's reply does not hold the {len(prompts)} embeddings asked for")
        fetched = {}
        for at, prompt in enumerate(prompts):
            fetched[prompt] = {name: rows[at : at + 1].copy() for name, rows in arrays.items()}
            self._on_host.put(prompt, fetched[prompt])
        return fetched


class _Recent(Generic[V]):
    """A cache that keeps the `size` most recently used values."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: dict[Hashable, V] = {}  # least recently used first
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> V | None:
        if (value := self._values.get(key)) is not None:
            self.put(key, value)
        return value

    def put(self, key: Hashable, value: V) -> None:
        with self._lock:
            self._values.pop(key, None)
            self._values[key] = value
            while len(self._values) > self._size:
                del self._values[next(iter(self._values))]
