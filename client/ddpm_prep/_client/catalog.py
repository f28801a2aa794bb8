"""What a client knows of its server: the models and the limits, asked for when first needed."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ddpm_prep._batches.embeddings import Embeddings
from ddpm_prep._core import arrays, rules
from ddpm_prep._core.formulas import HostArray
from ddpm_prep._core.info import Info, Limits, ModelInfo
from ddpm_prep._files.images import read_pictures
from ddpm_prep._transport import server_info
from ddpm_prep._transport.connection import Connection
from ddpm_prep.errors import TooLarge

_FEW_ELEMENTS = 1 << 12  # Any server has room for these, even as a sample each.


class Catalog:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._has_asked = False
        self._models: dict[str, tuple[ModelInfo, Embeddings | None]] = {}

    def info(self) -> Info:
        info = server_info.ask(self._connection)
        self._has_asked = True
        return info

    def model(self, source: Any) -> tuple[ModelInfo | None, Embeddings | None]:
        """The model that `source` names. The first answer is kept, to hold all replicas to it."""
        if not isinstance(source, str):
            return None, None
        if source not in self._models:
            models = self.info().models
            rules.check_model_name(source, models)
            model = models[source]
            self._models.setdefault(
                source, (model, Embeddings(model) if model.takes_prompts else None)
            )
        return self._models[source]

    def read_batch(self, name: str, value: Any) -> HostArray:
        """`value` on the host. Samples past the limit are refused before any is converted."""
        if len(shape := tuple(getattr(value, "shape", ()))) == 4:
            self.check_samples(name, shape)
        array = arrays.to_host_samples(name, value if shape else read_pictures(value))
        rules.check_batch(name, array.shape)
        if name == "images":
            rules.check_channels_first(array.shape, array.dtype)
        if not shape:
            self.check_samples(name, array.shape)
        return array

    def check_samples(self, name: str, shape: tuple[int, ...]) -> None:
        if math.prod(shape) > _FEW_ELEMENTS:
            self._check(lambda limits: limits.check_samples(name, shape))

    def check_set(self, images: HostArray) -> None:
        if images.size > _FEW_ELEMENTS:
            self._check(lambda limits: limits.check_set(len(images), images.nbytes))

    def _check(self, check: Callable[[Limits], None]) -> None:
        """The server is asked once, and again before a refusal, in case it has changed."""
        if self._has_asked:
            with suppress(TooLarge):
                return check(self._connection.limits)
        check(self.info().limits)
