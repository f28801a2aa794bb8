"""Streams whose servers and trainers start, fork, stop and die."""

import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from ddpm_prep import Schedule, Unavailable
from tests.support.harness import (
    ROOT,
    Server,
    free_port,
    pixels,
    run,
    run_python,
    torchrun,
    wait_until,
)

SETTINGS = {"batch_size": 6, "seed": 0, "schedule": Schedule.linear()}
PREAMBLE = """
import json, os, sys
import numpy as np
import ddpm_prep
client = ddpm_prep.Client(sys.argv[1])
photos = client.upload(np.random.default_rng(0).integers(0, 256, (10, 3, 4, 4), np.uint8))
settings = {"batch_size": 6, "seed": 0, "schedule": ddpm_prep.Schedule.linear()}
"""


def open_stream(client, **settings):
    return client.batches(client.upload(pixels(10, 3, 4, 4)), **SETTINGS | settings)


@pytest.fixture(scope="module")
def unbroken(client):
    return [batch.x_t.tobytes() for batch in open_stream(client, steps=30)]


def test_a_new_process_resumes_at_what_was_consumed(server, client, unbroken):
    before = server.metric("calls_total", method="Draw")
    with open_stream(client, prefetch=8) as stream:
        for _ in range(5):
            next(stream)
        wait_until(lambda: server.metric("calls_total", method="Draw") - before >= 13)
        state = json.dumps(stream.state_dict())
    code = """
stream = client.batches(photos, **settings)
stream.load_state_dict(json.loads(sys.argv[2]))
print(next(stream).x_t.tobytes().hex())
"""
    result = run_python(PREAMBLE + code, server.address, state)
    assert (result.stdout.strip(), result.stderr) == (unbroken[5].hex(), "")


def test_a_server_that_dies_and_restarts(unbroken):
    address = f"127.0.0.1:{free_port()}"
    with Server(listen=address) as first, first.client() as client:
        stream = open_stream(client, steps=30)
        found = [next(stream) for _ in range(7)]
        first.kill()
        with Server(listen=address, wait=False):
            found += stream
    assert [batch.x_t.tobytes() for batch in found] == unbroken


@pytest.mark.extended
def test_a_dead_server_is_an_error_in_time_and_the_stream_can_go_on(unbroken):
    address = f"127.0.0.1:{free_port()}"
    with Server(listen=address) as first, first.client(timeout=2) as client:
        stream, found = open_stream(client, steps=30), []
        found.append(next(stream))
        first.kill()
        began = time.monotonic()
        with pytest.raises(Unavailable, match=f"no result from {address}"):
            found.extend(stream)
        assert time.monotonic() - began < 2 + 2
        with Server(listen=address):
            found += stream
    assert [batch.x_t.tobytes() for batch in found] == unbroken


@pytest.mark.extended
def test_an_outage_within_a_pause_goes_unnoticed(unbroken):
    address = f"127.0.0.1:{free_port()}"
    with Server(listen=address) as first, first.client(timeout=2) as client:
        stream = open_stream(client, steps=30)
        found = [next(stream)]
        wait_until(lambda: first.metric("calls_total", method="Draw") == 6)
        first.kill()
        found.append(next(stream))  # This makes room, so the stream tries to fetch more.
        time.sleep(2.5)
        with Server(listen=address):
            found += stream
    assert [batch.x_t.tobytes() for batch in found] == unbroken


@pytest.mark.extended
def test_a_forked_child_gets_an_error_and_the_parent_goes_on(server, unbroken):
    code = """
import torch
stream = client.batches(photos, steps=30, **settings)
next(stream)

class Use(torch.utils.data.IterableDataset):
    def __init__(self, use):
        self.use = use

    def __iter__(self):
        yield self.use()

for use in lambda: next(stream), client.info, lambda: ddpm_prep.Client(sys.argv[1]):
    try:
        list(torch.utils.data.DataLoader(Use(use), num_workers=1, multiprocessing_context="fork"))
    except ddpm_prep.Error as error:
        print("main process" in str(error))
print(len(list(torch.utils.data.DataLoader(range(8), num_workers=2))))
print(list(stream)[-1].x_t.tobytes().hex())
"""
    result = run_python(PREAMBLE + code, server.address)
    assert result.stdout.split() == ["True"] * 3 + ["8", unbroken[-1].hex()], result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("first_import", ["ddpm_prep", "grpc"])
def test_a_stream_runs_beside_a_loader_that_forks_every_epoch(server, first_import):
    code = """
import faulthandler, time, torch
photos = client.upload(np.zeros((10, 3, 64, 64), np.uint8))
stream = client.batches(photos, **settings, prefetch=8)
loader = torch.utils.data.DataLoader(range(8), num_workers=2, multiprocessing_context="fork")
end, steps = time.monotonic() + 120, 0
while time.monotonic() < end:
    faulthandler.dump_traceback_later(20, exit=True)  # a stall
    assert len([next(stream) for _ in loader]) == 8
    steps += 8
print(steps, next(stream).step)
"""
    # This process has set the variable by importing ddpm_prep, and a user's shell has not.
    script = f"import {first_import}\n{PREAMBLE}{code}"
    result = run(
        ["env", "-u", "GRPC_ENABLE_FORK_SUPPORT", sys.executable, "-c", script, server.address]
    )
    assert (result.returncode, result.stderr) == (0, "")
    steps, next_step = map(int, result.stdout.split())
    assert steps == next_step > 400


@pytest.mark.parametrize("ending", ["break", "interrupt", "kill"])
def test_leaving_the_loop_ends_the_process_and_the_servers_work(host, ending):
    code = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
stream = client.batches(photos, batch_size=32, seed=os.getpid(), source="slow_witness", prefetch=99)
for batch in stream:
    print(flush=True)
    if sys.argv[2] == "break":
        break
"""
    command = [sys.executable, "-c", PREAMBLE + code, host.address, ending]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        if ending != "break":
            trainer.send_signal(signal.SIGINT if ending == "interrupt" else signal.SIGKILL)
        assert trainer.wait(5) == {"break": 0, "interrupt": -2, "kill": -9}[ending]
    wait_until(lambda: host.metric("model_calls_waiting") == host.metric("bytes_in_flight") == 0, 2)


def test_ctrl_c_in_prepare_withdraws_the_call_and_spares_the_client(host):
    code = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
images = np.zeros((1, 3, 4, 4), np.uint8)
input("ready\\n")
try:
    client.prepare(images, seed=0, source="sleeper")
except KeyboardInterrupt:
    input(f"{len(client.prepare(images, seed=0, alpha_bar_t=0.5))}\\n")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    command = [sys.executable, "-c", PREAMBLE + code, host.address]
    with subprocess.Popen(command, **pipes) as trainer, host.client() as client:
        assert trainer.stdout.readline() == b"ready\n"
        slow = {"seed": 0, "source": "sleeper", "conditions": {"per_pass": np.array([3.0])}}
        with ThreadPoolExecutor() as pool:
            ahead = pool.submit(client.prepare, pixels(1, 3, 4, 4), **slow)
            wait_until(lambda: host.metric("model_calls_waiting") == 1)
            trainer.stdin.write(b"\n")
            wait_until(lambda: host.metric("model_calls_waiting") == 2)
            trainer.send_signal(signal.SIGINT)
            assert trainer.stdout.readline() == b"1\n"
            wait_until(lambda: host.metric("model_calls_waiting") < 2)
            assert not ahead.done()
        trainer.stdin.write(b"\n")
    assert trainer.returncode == 0


@pytest.mark.extended
def test_two_gloo_ranks_see_the_samples_of_one(server, unbroken, tmp_path):
    code = """
import torch.distributed as dist
dist.init_process_group("gloo")
del os.environ["RANK"], os.environ["WORLD_SIZE"]
stream = client.batches(photos, **settings | {"batch_size": 3}, steps=30, device="cpu")
np.save(f"{sys.argv[2]}/{dist.get_rank()}.npy", np.stack([batch.x_t for batch in stream]))
dist.destroy_process_group()
"""
    (tmp_path / "train.py").write_text(PREAMBLE + code)
    result = run([*torchrun(), tmp_path / "train.py", server.address, tmp_path])
    assert result.returncode == 0, result.stderr
    joined = np.concatenate([np.load(tmp_path / f"{rank}.npy") for rank in (0, 1)], axis=1)
    assert [step.tobytes() for step in joined] == unbroken


def test_an_embedded_server_is_private_and_dies_with_its_parent():
    code = """
import ddpm_prep, ddpm_prep_server
with ddpm_prep_server.embedded() as client:
    try:
        ddpm_prep.Client(client.address).info()
    except ddpm_prep.Unauthenticated:
        print("private", flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-c", code], cwd=ROOT, **pipes) as parent:
        assert parent.stdout.readline() == b"private\n"
        [child] = parent.children()
        parent.kill()
        wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
