"""Hosts a model in this process, and runs its stages as a server does."""

import json

import numpy as np
import torch

from ddpm_prep_server.models.host import ModelHost
from ddpm_prep_server.models.spec import parse
from ddpm_prep_server.models.stage import Inputs
from tests.support import pipelines
from tests.support.harness import normal
from tests.support.models import relative_error


class Hosted:
    def __init__(self, spec, device="cpu"):
        self._host = ModelHost([parse(f"m={spec}")], device)
        self.model = self._host.models["m"]
        self.info = self.model.info

    def run(self, stage, *arguments, **keywords):
        inputs = Inputs(
            tuple(map(np.asarray, arguments)), {n: np.asarray(v) for n, v in keywords.items()}
        )
        outputs = self._host.device.run(0, getattr(self.model, stage), inputs)
        return {name: torch.from_numpy(array) for name, array in outputs.items()}

    def embed(self, prompts):
        return self.run("embed", np.array(prompts, object))


def assert_computes_as(hosted, pipeline, **options):
    """From a prompt to a picture, in one step of the pipeline's `__call__` with these options."""
    x_t, time, prompt = torch.from_numpy(normal(1, 4, 8, 8)), 500, "a photo of a cat"
    conditions = hosted.embed([prompt]) | hosted.info.default_conditions(x_t.shape)
    prediction = hosted.run("predict", x_t, [time], **conditions)["prediction"]
    schedule = hosted.info.schedule
    if schedule.prediction_type == "flow_prediction":
        x0_hat = x_t - time / 1000 * prediction
    else:
        alpha_bar = schedule.alpha_bar[time]
        x0_hat = (x_t - (1 - alpha_bar) ** 0.5 * prediction) / alpha_bar**0.5
    assert relative_error(x0_hat, pipelines.x0_hat(pipeline, x_t, time, prompt, **options)) < 1e-5
    picture = (hosted.run("decode", x0_hat)["pixels"] / 2 + 0.5).clamp(0, 1)
    assert relative_error(picture, pipelines.picture(pipeline, x_t, time, prompt, **options)) < 1e-4


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
