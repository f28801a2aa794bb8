"""Small real models, to host by their factories. Each call gives equal weights."""

import os
import time

import torch
from torch import nn

from ddpm_prep import Schedule


class Tiny(nn.Module):
    """Has dropout and batch norm, starts in train mode, and takes guided-diffusion's `y`."""

    in_channels = 3

    def __init__(self, out_channels=3, num_classes=None, seed=0):
        super().__init__()
        self.num_classes = num_classes
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.first = nn.Conv2d(3, 8, 3, padding=1)
            self.rest = nn.Sequential(
                nn.BatchNorm2d(8), nn.SiLU(), nn.Dropout(0.5), nn.Conv2d(8, out_channels, 1)
            )
            self.labels = nn.Embedding(num_classes or 1, 8)

    def forward(self, x, timesteps, y=None):
        hidden = self.first(x) + (timesteps / 1000).view(-1, 1, 1, 1)
        if y is not None:
            hidden = hidden + self.labels(y)[:, :, None, None]
        return self.rest(hidden)


class Flowing(Tiny):
    """Takes only float32 timesteps, as a model that feeds them to a linear layer does."""

    def forward(self, x, timesteps):
        return super().forward(x, timesteps[:, None] @ x.new_ones(1))


class Witness(nn.Module):
    """Reports each forward pass: channel 0 has its size, and channel 1 its number."""

    def __init__(self, seconds):
        super().__init__()
        self.seconds, self.passes = seconds, 0

    def forward(self, x, timesteps):
        time.sleep(self.seconds)
        self.passes += 1
        output = torch.zeros_like(x)
        output[:, 0], output[:, 1] = len(x), self.passes
        return output


class Seated(nn.Module):
    """Its output depends on the pass, as a GPU's last bits do, and takes as long at any size.

    Channel 0 has the pass's size, and channel 1 the sample's row in it. Channel 2 is x's, shifted.
    """

    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def forward(self, x, timesteps, shift=None):
        time.sleep(self.seconds)
        output = x.clone() if shift is None else x + shift.view(-1, 1, 1, 1)
        output[:, 0], output[:, 1] = len(x), torch.arange(len(x)).view(-1, 1, 1)
        return output


class Awkward(nn.Module):
    """Writes into its input, and by timestep gives NaN (13), fails (14) or wants a petabyte."""

    def forward(self, x, timesteps):
        if len(x) > 2 or (timesteps == 15).any():
            torch.empty(1 << 50, dtype=torch.uint8, device=x.device)
        if (timesteps == 14).any():
            raise RuntimeError(f"cannot read /srv/secret/table.bin for {x}")
        return torch.where((timesteps == 13).view(-1, 1, 1, 1), torch.nan, x.mul_(2))


def _fail_as_a_gpu_does(_, arguments):
    """Once at timestep 1, and for good at 2 (a bad index) or 3 (hardware).

    The call that meets a lasting fault does not name it. Every later wait for the device does.
    """
    timestep = arguments[1][0]
    if not 1 <= timestep <= 3:
        return
    fault = "device-side assert triggered" if timestep == 2 else "uncorrectable ECC error"

    def fail(_):
        raise RuntimeError(f"CUDA error: {fault}")

    if timestep > 1:
        torch.cpu.Event.synchronize = fail
    raise RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED")


def tiny():
    return Tiny(), Schedule.linear()


def gated():
    """It is loading until the file $GATE exists."""
    while not os.path.exists(os.environ["GATE"]):
        time.sleep(0.05)
    return tiny()


def other_weights():
    return Tiny(seed=1), Schedule.linear()


def other_schedule():
    return Tiny(), Schedule.cosine(prediction_type="v_prediction")


def learned_variance():
    return Tiny(out_channels=6, num_classes=10), Schedule.cosine()


def velocity():
    return Tiny(), Schedule.scaled_linear(prediction_type="v_prediction", zero_terminal_snr=True)


def flow():
    return Flowing(), Schedule.flow(shift=3)


def witness():
    return Witness(0), Schedule.linear()


def slow_witness():
    return Witness(0.2), Schedule.linear()


def seated():
    return Seated(0), Schedule.linear()


def slow_seated():
    return Seated(0.03), Schedule.linear()


def awkward():
    return Awkward(), Schedule.linear()


def failing():
    """The same model as `tiny`, on a faulty device."""
    model = Tiny()
    model.register_forward_pre_hook(_fail_as_a_gpu_does)
    return model, Schedule.linear()


class Sleeper(nn.Module):
    """Takes as long as its conditions say, in seconds, so that one model plays any slow one."""

    def forward(self, x, timesteps, per_pass=None, per_sample=None):
        time.sleep(0 if per_pass is None else per_pass.max().item())
        time.sleep(0 if per_sample is None else per_sample.sum().item())
        return x / 2


class Glitch(nn.Module):
    """Gives NaN for a sample the first time that it sees its `mark`, unless that is 0."""

    def __init__(self):
        super().__init__()
        self.seen = {0}

    def forward(self, x, timesteps, mark):
        fresh = torch.tensor([m not in self.seen for m in mark.tolist()], device=x.device)
        self.seen.update(mark.tolist())
        return torch.where(fresh.view(-1, 1, 1, 1), torch.nan, x / 2)


class Constant(nn.Module):
    """Has the same weights under every version of torch, for states that name a fingerprint."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, x, timesteps):
        return self.gain * x


def sleeper():
    return Sleeper(), Schedule.linear()


def hanging():
    """The sleeper, on a device that never answers."""
    model = Sleeper()
    model.register_forward_pre_hook(lambda *_: time.sleep(3600))
    return model, Schedule.linear()


def glitch():
    return Glitch(), Schedule.linear()


def constant():
    return Constant(), Schedule.linear()
