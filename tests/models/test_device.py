"""The device: its faults, its memory and its precision. The `gpu` tests meet the real things."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from ddpm_prep import InvalidInput, Schedule, TooLarge
from ddpm_prep._core import arrays
from ddpm_prep.errors import Unavailable
from ddpm_prep_server.models.device import Device
from ddpm_prep_server.models.fingerprints import fingerprint
from ddpm_prep_server.models.spec import parse
from ddpm_prep_server.models.stage import Inputs, Stage
from ddpm_prep_server.models.tuning import tuned
from tests.support import factories, models
from tests.support.harness import Server, normal, pixels, run_python, wait_until
from tests.support.models import relative_error

HERE = "tests.models.test_device"
IMAGES = torch.from_numpy(normal(4, 3, 32, 32))
PREDICTION = {"seed": 0, "outputs": ["x_t", "source_prediction"]}


def run(device, function, count=4):
    return device.run(0, Stage("m", "denoiser", function), Inputs((normal(count, 8),)))


class Wide(nn.Module):
    """Wide enough for tensor cores. It keeps a gigabyte a sample for each of its `gigabytes`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle = nn.Conv2d(3, 128, 1), nn.Conv2d(128, 128, 3, padding=1)
        self.table, self.last = nn.Embedding(10, 128), nn.Linear(128, 128)

    def forward(self, x, timesteps, index=None, gigabytes=None):
        if gigabytes is not None:
            torch.empty(int(gigabytes.sum()) << 30, dtype=torch.uint8, device=x.device)
        hidden = self.first(x)
        if index is not None:
            hidden = hidden + self.table(index)[:, :, None, None]
            time.sleep(0.5)  # so that the fault surfaces in cuDNN, with another call waiting
        return self.last(self.middle(hidden).movedim(1, 3)).movedim(3, 1)[:, :3]


def wide():
    torch.backends.fp32_precision = "tf32"  # as a training repository may on import
    return Wide(), Schedule.linear()


@pytest.fixture(scope="module")
def on_gpu():
    specs = f"--model=full={HERE}:wide,tf32=false", f"--model=tf32={HERE}:wide"
    with Server(*specs, "--device=cuda") as server, server.client() as client:
        yield client


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "GET was unable to find an engine to execute this computation",
        "Unable to find a valid cuDNN algorithm to run convolution",
    ],
)
def test_a_library_that_lacks_memory_counts_as_out_of_memory(text):
    def fail(_):
        raise RuntimeError(text)

    with pytest.raises(MemoryError):
        run(Device(torch.device("cpu")), fail)


def test_a_failure_that_may_not_be_memory_keeps_its_cause_once_one_sample_is_left():
    def fail(_):
        raise RuntimeError("GET was unable to find an engine to execute this computation")

    with pytest.raises(RuntimeError, match="unable to find an engine"):
        run(Device(torch.device("cpu")), fail, count=1)


def test_only_the_pass_that_lost_the_device_is_blamed(monkeypatch):
    def fail(_):
        raise RuntimeError("CUDA error: device-side assert triggered")

    def fatal(x):  # Its launches succeed, as they do when the bad kernel is the last.
        monkeypatch.setattr(torch.cpu.Event, "synchronize", fail)
        return {"x": x}

    device = Device(torch.device("cpu"))
    with pytest.raises(InvalidInput, match="device-side assert"):
        run(device, fatal)
    assert "device-side assert" in device.fault
    with pytest.raises(Unavailable):
        run(device, lambda x: {"x": x})


def test_a_stock_model_runs_channels_last_with_its_fingerprint_and_its_results():
    unet, timesteps = models.small_unet(), torch.arange(4)
    before, expected = fingerprint(unet), unet(IMAGES, timesteps).sample
    found = tuned(unet, parse("m=unet"), IMAGES.device)(IMAGES, timesteps).sample
    assert unet.conv_in.weight.is_contiguous(memory_format=torch.channels_last)
    assert fingerprint(unet) == before
    assert relative_error(found, expected) < 1e-5


def test_an_operators_model_keeps_its_layout():
    class Flattens(factories.Tiny):
        def forward(self, x):
            return self.first(x).view(len(x), -1)

    forward = tuned(Flattens(), parse("m=my:factory"), IMAGES.device)
    assert torch.equal(forward(IMAGES), Flattens()(IMAGES))


def test_a_model_has_one_precision():
    with pytest.raises(InvalidInput, match="both tf32 and autocast"):
        parse("m=my:factory,tf32=true,autocast=float16")


@pytest.mark.gpu
def test_the_default_matches_a_default_trainer_and_tf32_can_be_turned_off(on_gpu):
    info = on_gpu.info().models
    assert (info["full"].precision, info["tf32"].precision) == ("float32", "tf32 convolutions")
    tf32, full = (on_gpu.prepare(IMAGES, source=name, **PREDICTION) for name in ("tf32", "full"))
    exact = Wide().double()(full.x_t.double(), None)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        trainers = Wide().cuda()(full.x_t.cuda(), None).cpu()
    assert relative_error(full.source_prediction, exact) < 1e-5
    assert relative_error(trainers, exact) > 1e-4
    assert relative_error(tf32.source_prediction, trainers) < 1e-5


@pytest.mark.gpu
def test_a_full_gpu_shrinks_the_micro_batch(on_gpu):
    def prepare(share):
        gigabytes = [int(share * torch.cuda.mem_get_info()[1]) >> 30] * 4
        conditions = {"gigabytes": gigabytes}
        return on_gpu.prepare(IMAGES, source="full", conditions=conditions, **PREDICTION)

    expected = prepare(0).source_prediction
    assert relative_error(prepare(0.3).source_prediction, expected) < 1e-5
    with pytest.raises(TooLarge, match="out of memory on one sample"):
        prepare(1.1)
    assert relative_error(prepare(0).source_prediction, expected) < 1e-5


def starve_cublas_and_go_on():
    def hoard_and_multiply(x):
        hoard, size = [], torch.cuda.mem_get_info()[0]
        while size >= 1 << 20:
            try:
                hoard.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
            except torch.OutOfMemoryError:
                size //= 2
        del hoard
        return {"x": x @ x.T}

    device = Device(torch.device("cuda", 0))
    with ThreadPoolExecutor(1) as lane:  # A new thread needs a new cuBLAS handle.
        with pytest.raises(MemoryError):
            lane.submit(run, device, hoard_and_multiply).result()
        assert torch.cuda.memory_reserved() < 1 << 30
        found = lane.submit(run, device, lambda x: {"x": x @ x.T}).result()["x"]
    np.testing.assert_allclose(found, normal(4, 8) @ normal(4, 8).T, atol=1e-5)


@pytest.mark.gpu
def test_a_library_gets_the_memory_that_torch_had_cached():
    # In a process of its own, where no earlier test has left a cuBLAS handle to reuse.
    result = run_python(f"import {HERE} as tests; tests.starve_cublas_and_go_on()")
    assert result.returncode == 0, result.stderr


@pytest.mark.gpu
def test_a_bad_index_fails_its_own_call_and_the_server_drains():
    with (
        Server(f"--model=m={HERE}:wide", "--device=cuda") as server,
        server.client() as client,
        server.client(timeout=3) as bystander,
        ThreadPoolExecutor() as threads,
    ):
        photos = client.upload(pixels(4, 3, 32, 32))
        list(client.batches(photos, batch_size=4, seed=0, steps=3, source="m"))  # fills the cache
        bad = {"conditions": {"index": [0, 0, 10, 0]}}
        fatal = threads.submit(client.prepare, IMAGES, seed=0, source="m", **bad)
        wait_until(lambda: server.metric("model_calls_waiting"))
        with pytest.raises(Unavailable):
            bystander.prepare(IMAGES, seed=0, source="m")
        with pytest.raises(InvalidInput, match="device-side assert"):
            fatal.result()
        assert server.process.wait(30) == 1
    assert "device-side assert" in server.events("device lost")[0]["cause"]


@pytest.mark.gpu
def test_a_lane_sleeps_while_the_gpu_works():
    def slow(x):
        torch.cuda._sleep(10**9)  # cycles
        return {"x": x}

    device = Device(torch.device("cuda", 0))
    run(device, slow)
    began, used = time.monotonic(), time.thread_time()
    run(device, slow)
    assert time.thread_time() - used < (time.monotonic() - began) / 2


@pytest.mark.gpu
def test_a_trainer_captures_a_cuda_graph_while_its_stream_prefetches(on_gpu):
    photos = on_gpu.upload(pixels(4, 3, 32, 32), conditions={"index": np.arange(4)})
    with on_gpu.batches(photos, batch_size=4, seed=0, source="full", device="cuda") as batches:
        x_t, graph = next(batches).x_t, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            doubled = 2 * x_t
            time.sleep(1.5)  # The model takes 0.5 s a batch, so some arrive meanwhile.
        x_t.copy_(next(batches).x_t)
        graph.replay()
    assert torch.equal(doubled, 2 * x_t)


@pytest.mark.gpu
def test_a_callers_pinned_tensor_is_read_before_it_can_be_refilled():
    kind, buffer = arrays.kind_on("cuda"), torch.ones(1000).pin_memory()
    torch.cuda._sleep(10**9)
    adopted = kind.adopt(buffer)
    buffer.zero_()
    assert adopted.cpu().all()


@pytest.mark.gpu
def test_a_batch_reaches_a_gpu_that_is_torchs_default_device():
    with torch.device("cuda"):
        assert arrays.kind_on("cuda").from_host(np.ones(3, np.float32)).tolist() == [1, 1, 1]
