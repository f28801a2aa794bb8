"""Hosts a model in this process, and runs its stages as a server does."""

import json

import numpy as np
import torch

from ddpm_prep_server.models.host import ModelHost
from ddpm_prep_server.models.spec import parse
from ddpm_prep_server.models.stage import Inputs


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


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
