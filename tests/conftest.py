import os

import pytest
from hypothesis import settings

from tests.support.harness import Server

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")

# The developer's own server, token or rank must not reach the tests.
for name in list(os.environ):
    if name.startswith("DDPM_PREP_") or name in ("RANK", "WORLD_SIZE"):
        del os.environ[name]


@pytest.fixture(scope="session")
def server():
    """A server with default settings and no model."""
    with Server() as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with server.client() as connected:
        yield connected


@pytest.fixture(scope="session")
def stub(server):
    return server.stub()


def pytest_addoption(parser):
    parser.addoption("--wire", action="store_true", help="start servers that share no memory")


def pytest_configure(config):
    if config.getoption("--wire"):
        os.environ["DDPM_PREP_MAX_SHARED_BYTES"] = "0"


def pytest_runtest_setup(item):
    if item.get_closest_marker("shares_memory") and item.config.getoption("--wire"):
        pytest.skip("it is about shared memory")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("torch finds no CUDA device")


@pytest.fixture(scope="session")
def hosting(tmp_path_factory):
    """The arguments of a server with every small model."""
    from tests.support import models

    def saved(name, unet, **options):
        return f"{name}={models.save(tmp_path_factory.mktemp(name), unet, **options)}"

    factories = ["tiny", "learned_variance", "velocity", "awkward"]
    specs = [f"{name}=tests.support.factories:{name}" for name in factories]
    specs += [
        f"{name}=tests.support.factories:{name},micro_batch=8"
        for name in ("witness", "slow_witness", "sleeper", "glitch", "constant")
    ]
    specs += [
        "ahead=tests.support.factories:seated,look_ahead=16",
        "awkward_ahead=tests.support.factories:awkward,look_ahead=2",
        "sleeper_ahead=tests.support.factories:sleeper,look_ahead=8",
        "flow=tests.support.factories:flow,size=8",
        "tiny_bf16=tests.support.factories:tiny,autocast=bfloat16",
        saved("unet", models.small_unet(dropout=0.5), flat=True),
        saved("any_size", models.small_unet()) + ",size=any",
        saved("labelled", models.small_unet(**models.LABELLED), safe_serialization=False),
        saved("text", models.small_unet(**models.TEXT), prediction_type="v_prediction"),
        saved("sdxl", models.small_unet(**models.SDXL)),
    ]
    return [word for spec in specs for word in ("--model", spec)]


@pytest.fixture(scope="session")
def host(hosting):
    """A server that hosts the small models on the CPU."""
    with Server(*hosting, "--device", "cpu") as running:
        yield running


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def hosted(request, hosting):
    """A client of such a server, on each device."""
    if request.param == "cpu":
        with request.getfixturevalue("host").client() as connected:
            yield connected
    else:
        exact = [word if word == "--model" else f"{word},tf32=false" for word in hosting]
        with Server(*exact, "--device", "cuda") as running, running.client() as connected:
            yield connected


@pytest.fixture(scope="session")
def pipeline_folders(tmp_path_factory):
    from tests.support import pipelines

    return {
        name: pipelines.save(name, tmp_path_factory.mktemp(name)) for name in pipelines.FAMILIES
    }


@pytest.fixture(scope="session")
def cpu_studio(pipeline_folders, tmp_path_factory):
    """A server with a small pipeline of each family, and one around Stable Diffusion's real VAE."""
    from tests.support import models

    real = models.save_with_real_vae(pipeline_folders["sd"], tmp_path_factory.mktemp("real"))
    specs = pipeline_folders | {
        "real_vae": real,
        "sd_alone": f"{pipeline_folders['sd']},encoders=false",
        "sd_without_denoiser": f"{pipeline_folders['sd']},denoiser=false",
    }
    specs |= {f"{n}_ahead": f"{pipeline_folders[n]},look_ahead=8" for n in ("sd", "sdxl", "flux")}
    with Server(
        *(f"--model={name}={spec}" for name, spec in specs.items()), "--device=cpu"
    ) as running:
        yield running


@pytest.fixture(scope="session")
def cuda_studio(pipeline_folders):
    models = (f"--model={name}={folder},tf32=false" for name, folder in pipeline_folders.items())
    with Server(*models, "--device=cuda") as running:
        yield running
