"""`embedded()`: a server that lives exactly as long as its client."""

import gc
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from ddpm_prep import Client, Error, InvalidInput, Schedule
from ddpm_prep_server import embedded
from tests.support.harness import ROOT, pixels, wait_until

# Runs in the server before anything else, and stands for a library that crashes it.
CRASH = """
import os, signal, sys

def crash(*_):
    print(*(f"line {n}" for n in range(100)), sep="\\n", file=sys.stderr, flush=True)
    os._exit(7)

signal.signal(signal.SIGUSR1, crash)
"""
FORKING_TRAINER = """
import os, sys, ddpm_prep_server
with ddpm_prep_server.embedded() as client:
    if not os.fork():
        sys.exit()
    assert os.wait()[1] == 0
    if not (worker := os.fork()):
        os.read(0, 1)
        os._exit(0)
    print(worker, client.info().device, flush=True)
    os.wait()
"""


def start(**settings):
    """A client, and its server's process."""
    before = set(psutil.Process().children())
    client = embedded(**settings)
    [server] = set(psutil.Process().children()) - before
    return client, server


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def open_stream(client):
    photos = client.upload(pixels(4, 3, 2, 2))
    return client.batches(photos, batch_size=2, seed=0, schedule=Schedule.linear(), steps=50)


@pytest.fixture
def server_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return (tmp_path / "sitecustomize.py").write_text


def test_it_shows_its_models_loading_and_then_keeps_quiet(capfd):
    with embedded(models={"m": "tests.support.factories:awkward"}, device="cpu") as client:
        with pytest.raises(InvalidInput, match="failed on this batch"):
            client.prepare(pixels(1, 3, 2, 2), seed=0, timesteps=14, source="m")
        client.info()
    events = re.findall(r'"event": "(.*?)"', capfd.readouterr().err)
    assert events[:3] == ["device chosen", "model loading", "model loaded"]
    assert "call failed" not in events


def test_it_is_a_client_that_ends_its_server_when_closed():
    client, server = start()
    assert isinstance(client, Client)
    with client as entered:
        assert entered.info().device == "cpu"
    assert not server.is_running()
    client.close()
    with pytest.raises(Error, match="the client is closed"):
        client.info()


def test_a_forgotten_client_ends_its_server_once_its_streams_are_gone():
    client, server = start()
    stream = open_stream(client)
    del client
    gc.collect()
    assert len(list(stream)) == 50
    del stream
    wait_until(lambda: gc.collect() >= 0 and not server.is_running())


def test_it_ends_with_a_killed_trainer_and_not_with_the_trainers_forks():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-c", FORKING_TRAINER], cwd=ROOT, **pipes) as trainer:
        worker, device = trainer.stdout.readline().split()
        assert device == b"cpu"
        [server] = (child for child in trainer.children() if child.pid != int(worker))
        trainer.kill()
        wait_until(lambda: has_ended(server), 10)
        assert not has_ended(psutil.Process(int(worker)))  # It ends when its stdin closes.


@pytest.mark.timeout(100)
def test_a_dead_server_is_named_at_once_with_its_status_and_log(server_runs, capsys):
    server_runs(CRASH)
    client, server = start(timeout=1000)
    with client:
        stream = open_stream(client)
        next(stream)
        server.send_signal(signal.SIGUSR1)
        wait_until(lambda: has_ended(server))
        for use in lambda: list(stream), client.info:
            with pytest.raises(Error, match=r"(?s)status 7; .*lines:\nline 80\n.*line 99$"):
                use()
    assert "line 0\nline 1\n" in capsys.readouterr().err


def test_a_death_during_start_up_is_named_too(server_runs):
    server_runs(CRASH + "input(), crash()")
    with pytest.raises(Error, match=r"(?s)status 7 during start-up.*line 99$"):
        embedded()


@pytest.mark.parametrize(
    ("device", "rank", "chosen"),
    [
        ("auto", 198, 98),
        pytest.param("cuda", 97, 97, marks=pytest.mark.slow),
        pytest.param("cuda:99", 98, 99, marks=pytest.mark.slow),
    ],
)
def test_each_rank_asks_for_its_own_gpu(monkeypatch, device, rank, chosen):
    """Only the trainer believes in these GPUs, so the server names the one that it was given."""
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 100)
    with (
        pytest.raises(InvalidInput, match=f"is cuda:{chosen} but"),
        embedded(models={"m": "tests.support.factories:tiny"}, device=device),
    ):
        pass
