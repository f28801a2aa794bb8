"""The one way from a job to its tensors: noise, x_t, the prediction, target, reconstructions.

The job's shapes and settings have been checked. Its tensors' values are checked here, because the
kernels notice a NaN for free as they compute.
"""

import numpy as np

from ddpm_prep._core import dtypes, formulas, rules
from ddpm_prep._core.formulas import Formula, HostArray, Tensors
from ddpm_prep.errors import InvalidInput
from ddpm_prep_server.compute import halves, kernels, sampling
from ddpm_prep_server.compute.job import Job, Source, overflow_advice

_BRANCHES = {"source_x0_hat": "source_prediction", "adapted_x0_hat": "adapted_prediction"}


def run(job: Job, source: Source | None, into: Tensors) -> None:
    """Fill `into` with the tensors that the job asks for. All their values are finite."""
    # Without a model, the kernels write straight into it. With one they do not: `into` may be
    # shared memory, and the model should see x_t as it was computed.
    tensors = _Pipeline(job, {} if source else into).outputs(source)
    for name, destination in into.items():
        if tensors[name] is not destination:
            destination[...] = tensors[name]


class _Pipeline:
    def __init__(self, job: Job, into: Tensors) -> None:
        self._job = job
        self._layout = layout = job.layout
        self._into = into if layout.result == layout.working else {}
        self._target = formulas.TARGET_INPUT.get(job.denoising.prediction_type)
        self._scales = job.levels.scales(layout.working)
        self._narrowed: Tensors = {}
        self._wide = dict(job.inputs)  # every tensor so far, in the working dtype
        for name, array in job.inputs.items():
            # The kernels take pixels too.
            if array.dtype != layout.working and (name, array.dtype) != ("images", dtypes.UINT8):
                self._wide[name] = halves.widen(array, layout.working)

    def outputs(self, source: Source | None) -> Tensors:
        job, wide, layout = self._job, self._wide, self._layout
        if job.seeds:
            name = "target" if self._target == "noise" and "target" in self._into else "noise"
            noise = self._empty(name, dtypes.FLOAT32)
            sampling.fill_noise(noise, *job.seeds)
            wide["noise"] = dtypes.cast(noise, layout.working)
        if source and "images" in wide:
            self._check_images()
        if source and layout.encodes:
            wide["images"] = wide["latents"] = self._encode(source)
        # Making x_t is also what checks the inputs, but an image set has been checked.
        if "images" in wide and (source or not job.drawn or "x_t" in layout.outputs):
            self._apply("x_t", formulas.add_noise, "images", "noise")
            self._round("x_t")
        if source and layout.has_source_output:
            self._predict(source)

        if "target" in layout.outputs and self._target:
            wide["target"] = kernels.widen_images(wide[self._target], layout.working)
        elif "target" in layout.outputs:
            self._apply("target", formulas.TARGET[job.denoising.prediction_type], "images", "noise")

        decodes = "source_pixels" in layout.outputs
        reconstruct = formulas.RECONSTRUCT[job.denoising.prediction_type]
        for name, prediction in _BRANCHES.items():
            if name in layout.outputs or (decodes and name == "source_x0_hat"):
                self._apply(name, reconstruct, "x_t", prediction)
            elif prediction in job.inputs:
                self._check_inputs(prediction)
        if source and decodes:
            wide["source_pixels"] = self._from_model(
                "source_pixels", source.decode(wide["source_x0_hat"])
            )
        return {name: self._narrow(name) for name in layout.outputs}

    def _check_images(self) -> None:
        """Refuse pictures that a model would take for something else."""
        images, model = self._wide["images"], self._job.denoising.model
        rules.check_scaled(images, self._job.describe)
        takes_latents = self._layout.pixel_shape or (model and model.takes_latents)
        if takes_latents and not self._layout.encodes:
            rules.check_not_rgba(images, self._job.describe)

    def _encode(self, source: Source) -> HostArray:
        self._check_inputs("images")
        x0, std = source.encode(self._wide["images"])
        if seeds := self._job.seeds:
            x0 = x0 + std * sampling.posterior_noise(*seeds, x0.shape)
        return self._from_model("latents", x0)

    def _predict(self, source: Source) -> None:
        job, wide = self._job, self._wide
        assert job.levels.timesteps is not None
        if "x_t" in job.inputs:
            self._check_inputs("x_t")
        prediction = source.predict(
            wide["x_t"], job.levels.timesteps, job.conditioning, job.padding
        )
        advice = overflow_advice(job.denoising.model)
        wide["source_prediction"] = self._from_model("source_prediction", prediction, advice)
        self._round("source_prediction")

    def _from_model(self, name: str, array: HostArray, advice: str = "") -> HostArray:
        if (row := rules.first_not_finite(array)) is not None:
            value = array[row][~np.isfinite(array[row])][0]
            raise InvalidInput(
                f"the model's {name} has {value} in {self._job.describe(row)}{advice}"
            )
        return dtypes.cast(array, self._layout.working)

    def _empty(self, name: str, dtype: dtypes.DType) -> HostArray:
        """The tensor's place in `into` if that has this type, and otherwise a new array."""
        if name in self._into and self._into[name].dtype == dtype:
            return self._into[name]
        return np.empty(self._layout.shape, dtype)

    def _apply(self, name: str, formula: Formula, a: str, b: str) -> None:
        self._wide[name] = out = self._empty(name, self._layout.working)
        row = kernels.apply(formula, self._wide[a], self._wide[b], *self._scales, out)
        if row is not None:
            # A bad input always spoils the result, so inputs are only searched after a failure.
            self._check_inputs(a, b)
            raise rules.overflow(name, self._job.describe(row), self._layout.working)

    def _round(self, name: str) -> None:
        """Go on from the values that the caller will see."""
        if self._layout.result != self._layout.working:
            self._wide[name] = halves.widen(self._narrow(name), self._layout.working)

    def _narrow(self, name: str) -> HostArray:
        result = self._layout.result
        if result == self._layout.working:
            return self._wide[name]
        if name not in self._narrowed:
            self._narrowed[name], finite = halves.narrow(self._wide[name], result)
            if not finite and (row := rules.first_not_finite(self._narrowed[name])) is not None:
                raise rules.overflow(name, self._job.describe(row), result)
        return self._narrowed[name]

    def _check_inputs(self, *names: str) -> None:
        for name in names:
            rules.check_finite(name, self._wide[name], self._job.first_index)
