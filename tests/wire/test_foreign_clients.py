"""Clients made from proto/ alone work against a real server, at gRPC's default limits."""

import base64
import hashlib
import json
import os
import shutil
import subprocess
import sys

import grpc
import numpy as np
import pytest

import ddpm_prep
from ddpm_prep.v1 import prep_pb2, schedule_pb2
from tests.support.harness import ROOT, Server, free_port, pixels, run, tensor

TOKEN = "conformance"
PATH = os.pathsep.join([os.environ["PATH"], str(ROOT / ".venvs/grpcurl/bin")])
VECTORS = ROOT / "conformance/vectors.json"
DEFAULT_LIMIT_BYTES = 4 << 20
SEED = 2**64 - 1  # a JavaScript number cannot hold it


def require(present, what):
    if not present:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{what} is missing; .ci/foreign_clients.sh installs the toolchains")


def require_programs(*names):
    for name in names:
        require(shutil.which(name, path=PATH), name)


# Each client's fixture is a function from the name of one of its programs to a command.
@pytest.fixture(scope="module")
def node():
    require_programs("node")
    require((ROOT / "examples/node/node_modules").is_dir(), "examples/node/node_modules")
    return lambda program: ["node", f"examples/node/{program}.js"]


@pytest.fixture(scope="module")
def cpp():
    require_programs("make", "g++", "pkg-config", "protoc", "grpc_cpp_plugin")
    require(run(["pkg-config", "grpc++", "protobuf"]).returncode == 0, "libgrpc++-dev")
    output_of(["make", "-j2", "-C", "examples/cpp"])
    return lambda program: [f"examples/cpp/build/{program}"]


@pytest.fixture(scope="module")
def grpcurl():
    require_programs("grpcurl")
    return lambda program: [f"examples/grpcurl/{program}.sh"]


@pytest.fixture(scope="module")
def python():
    return lambda _: [sys.executable, "conformance/python_stub.py"]


@pytest.fixture
def command(request):
    return request.getfixturevalue(request.param)


every_client = pytest.mark.parametrize(
    "command", ["node", "cpp", "grpcurl", "python"], indirect=True
)


@pytest.fixture(scope="module")
def env():
    """The environment of a client whose server demands a token."""
    with Server(env={"DDPM_PREP_TOKEN": TOKEN}) as guarded:
        yield environment(guarded.address)


def environment(address):
    return {
        "PATH": PATH,
        "DDPM_PREP_ADDRESS": address,
        "DDPM_PREP_TOKEN": TOKEN,
        "no_grpc_proxy": "127.0.0.1",
    }


def output_of(command, env=None):
    finished = run(command, env)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def runner(command, vectors=VECTORS):
    return [sys.executable, "conformance/run.py", "--vectors", vectors, *command("conformance")]


@every_client
def test_client_passes_the_vectors(command, env):
    count = len(json.loads(VECTORS.read_text()))
    assert output_of(runner(command), env) == f"{count} of {count} vectors passed\n"


@every_client
def test_runner_names_each_corrupted_vector(command, env, tmp_path):
    vectors = [json.loads(VECTORS.read_text())[0] | {"name": str(index)} for index in range(6)]
    bit, scale, absent, extra, _, _ = (vector["response"]["batch"] for vector in vectors)
    data = base64.b64decode(bit["x_t"]["data"])
    bit["x_t"]["data"] = base64.b64encode(bytes([data[0] ^ 1]) + data[1:]).decode()
    scale["noise_scale"][1] *= 1 + 1e-10
    absent["timesteps"] = ["0", "0"]
    del extra["source_x0_hat"]
    vectors[4]["code"] = "NOT_FOUND"
    (tmp_path / "vectors.json").write_text(json.dumps(vectors))

    finished = run(runner(command, tmp_path / "vectors.json"), env)
    assert finished.returncode == 1
    assert [line.partition(" is ")[0] for line in finished.stdout.splitlines()] == [
        "FAIL 0: response.batch.x_t.data",
        "FAIL 1: response.batch.noise_scale[1]",
        "FAIL 2: response.batch.timesteps",
        "FAIL 3: response.batch.source_x0_hat",
        "FAIL 4: the status",
        "1 of 6 vectors passed",
    ]


def test_runner_fails_a_client_that_answers_nothing():
    finished = run(runner(lambda _: [sys.executable, "-c", "pass"]))
    assert finished.returncode == 1
    assert "the client answered 0 of" in finished.stderr


def check_prepared(x_t, source_x0_hat, adapted_x0_hat):
    images, noise = np.array([-1, -0.5, 0.5, 1]), np.array([0.5, -1, 2, 0.25])
    noised = 0.8 * images + 0.6 * noise
    actual = np.array([x_t, source_x0_hat, adapted_x0_hat], float)
    np.testing.assert_allclose(actual, [noised, images, noised / 0.8], rtol=1e-5)


@pytest.mark.parametrize("command", ["node", "cpp"], indirect=True)
def test_prepare_example_prints_the_right_numbers(command, env):
    lines = map(str.split, output_of(command("prepare"), env).splitlines())
    check_prepared(**{name: numbers for name, *numbers in lines})


def test_grpcurl_example_prints_the_right_values(grpcurl, env):
    batch = json.loads(output_of(grpcurl("prepare"), env))["batch"]
    check_prepared(*(batch[name]["values"] for name in ("x_t", "source_x0_hat", "adapted_x0_hat")))


@pytest.mark.parametrize("command", ["node", "cpp", "grpcurl"], indirect=True)
def test_prepare_example_reports_a_wrong_token(command, env):
    finished = run(command("prepare"), env | {"DDPM_PREP_TOKEN": "another"})
    assert finished.returncode != 0
    assert "the token is wrong" in finished.stderr


def node_stream(node, folder, images, batch_size, steps):
    images.tofile(folder / "images")
    shape = ",".join(map(str, images.shape))
    options = f"--shape {shape} --batch-size {batch_size} --seed {SEED} --steps {steps}"
    return [*node("stream"), "--images", folder / "images", *options.split()]


def python_stream(client, images, batch_size, steps):
    """The Python client's batches, as the Node example prints them."""
    settings = {"seed": SEED, "schedule": ddpm_prep.Schedule.linear(), "flip": True}
    return [
        {
            "step": batch.step,
            "timesteps": batch.timesteps.tolist(),
            "x_t": hashlib.sha256(batch.x_t.tobytes()).hexdigest(),
            "target": hashlib.sha256(batch.target.tobytes()).hexdigest(),
        }
        for batch in client.batches(
            client.upload(images), batch_size=batch_size, steps=steps, **settings
        )
    ]


@pytest.mark.parametrize(
    ("shape", "batch_size"),
    [
        pytest.param((30, 3, 256, 256), 24, id="the paper's batch"),
        pytest.param((10, 3, 32, 32), 2000, id="many small samples"),
        pytest.param((3, 1, 1016, 1032), 8, id="one tensor of a sample is 256 bytes under 4 MB"),
    ],
)
@pytest.mark.extended
def test_node_streams_pythons_bytes_in_batches_far_over_its_limit(
    node, env, client, tmp_path, shape, batch_size
):
    images = pixels(*shape)
    assert 2 * batch_size * images[0].size * 4 > 8 * DEFAULT_LIMIT_BYTES
    lines = output_of(node_stream(node, tmp_path, images, batch_size, 2), env).splitlines()
    assert list(map(json.loads, lines)) == python_stream(client, images, batch_size, 2)


def test_node_keeps_the_default_limit(node, env, tmp_path):
    images = pixels(1, 1, 1024, 1024)
    finished = run(node_stream(node, tmp_path, images, 1, 1), env)
    assert finished.returncode != 0
    assert "RESOURCE_EXHAUSTED" in finished.stderr
    assert str(DEFAULT_LIMIT_BYTES) in finished.stderr


@pytest.mark.extended
def test_node_stream_survives_a_restart_that_loses_its_images(node, client, tmp_path):
    # This prints more than a pipe holds, so it cannot end before its output is read.
    images, steps, address = pixels(5, 3, 4, 4), 600, f"127.0.0.1:{free_port()}"
    with (
        Server(listen=address) as first,
        subprocess.Popen(
            node_stream(node, tmp_path, images, 4, steps),
            cwd=ROOT,
            env=os.environ | environment(address),
            stdout=subprocess.PIPE,
        ) as stream,
    ):
        lines = [stream.stdout.readline()]
        first.kill()
        with Server(listen=address) as second:
            lines += stream.stdout
            assert second.events("call failed")[0]["code"] == "NOT_FOUND"
    assert list(map(json.loads, lines)) == python_stream(client, images, 4, steps)


def test_reply_has_each_field_once(server):
    """Some parsers, protobuf.js among them, keep only the last occurrence of a message field."""
    request = prep_pb2.PrepareRequest(images=tensor(pixels(2, 3, 4, 4)), seed=0, alpha_bar_t=[0.5])
    prepare = server.channel().unary_unary("/ddpm_prep.v1.PrepService/Prepare")
    reply = prepare(request.SerializeToString(), timeout=60)
    assert len(reply) == prep_pb2.PrepareResponse.FromString(reply).ByteSize()


def test_reply_stays_within_the_documented_bound(client, stub):
    """Samples of one element are mostly metadata, which docs/wire.md puts at 64 bytes each."""
    count = (DEFAULT_LIMIT_BYTES - 512) // (2 * 4 + 64)
    request = prep_pb2.DrawRequest(
        image_set_id=client.upload(pixels(20_000, 1, 1, 1)).id,
        global_batch_size=count,
        count=count,
        schedule=schedule_pb2.Schedule(preset=schedule_pb2.PRESET_LINEAR, num_timesteps=100_000),
    )
    assert len(stub.Draw(request, timeout=60).batch.timesteps) == count

    # The stub does have the limit.
    request.image_set_id = client.upload(pixels(1, 3, 4, 4)).id
    with pytest.raises(grpc.RpcError, match=str(DEFAULT_LIMIT_BYTES)):
        stub.Draw(request, timeout=60)
