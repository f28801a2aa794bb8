"""The shared formulas, applied in the trainer to arrays of any library on any device."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from ddpm_prep._core import arrays, families, formulas, rules
from ddpm_prep._core.arrays import NUMPY, Kind
from ddpm_prep._core.denoising import Denoising
from ddpm_prep._core.dtypes import FLOAT64
from ddpm_prep._core.formulas import Array, HostArray
from ddpm_prep._core.layout import Layout
from ddpm_prep._core.schedules.levels import Levels
from ddpm_prep.errors import InvalidInput


class Noising(NamedTuple):
    """How one batch was noised, and the form of its tensors."""

    denoising: Denoising
    levels: Levels
    layout: Layout
    kind: Kind

    def export(self, array: HostArray | None) -> Array:
        """A copy for the trainer."""
        with self.kind.lasting():
            return None if array is None else self.kind.from_host(array.copy())

    def timesteps(self) -> Array:
        """Whole ones as int64, and a flow's in the working dtype."""
        times = self.levels.timesteps
        if times is not None and times.dtype == FLOAT64:
            times = times.astype(self.layout.working)
        return self.export(times)

    def predict(self, name: str, model: Any, x_t: Array, conditions: Mapping[str, Array]) -> Array:
        """The model gets copies, so that whatever it writes into them reaches nobody else."""
        if not callable(model):
            raise InvalidInput(f"{name} is a {type(model).__name__}; it must be callable")
        if module_of(model) is not None and not isinstance(self.kind, arrays.TorchKind):
            raise InvalidInput(
                f"{name} is a torch module, so the batch must be a torch tensor; pass device=, "
                "or see torch.from_numpy"
            )
        copies = {key: arrays.kind_of(rows).copy(rows) for key, rows in conditions.items()}
        arguments = self.kind.copy(x_t), self.timesteps()
        if families.denoiser_class(families.unwrap_model(model)):
            return families.predict(model, *arguments, copies)
        return self.read_prediction(name, model(*arguments, **copies))

    def read_prediction(self, name: str, output: Any) -> Array:
        """A denoiser's output as a floating array in the batch's shape."""
        prediction = arrays.unwrap(output)
        if arrays.kind_of(prediction) is NUMPY or "float" not in str(prediction.dtype):
            prediction = self.kind.from_host(arrays.to_host_samples(name, prediction).copy())
        return rules.mean_channels(name, prediction, self.layout.shape)

    def reconstruct(self, x_t: Array, prediction: Array) -> Array:
        kind, layout = arrays.kind_of(prediction), self.layout
        working = FLOAT64 if kind.is_float64(prediction) else layout.working
        x0_hat = formulas.RECONSTRUCT[self.denoising.prediction_type](
            kind.cast(kind.adopt(x_t), working),
            kind.cast(prediction, working),
            *map(kind.from_host, self.levels.scales(working)),
        )
        return x0_hat if layout.asked is None else kind.cast(x0_hat, layout.asked)


def module_of(denoiser: Any) -> Any:
    """The torch module behind a denoiser, or None."""
    torch = sys.modules.get("torch")
    owner = getattr(denoiser, "func", denoiser)  # a functools.partial
    owner = getattr(owner, "__self__", owner)  # a bound method, such as unet.forward
    return owner if torch and isinstance(owner, torch.nn.Module) else None
