"""Ctrl-C and Ctrl-Z, as real signals."""

import signal
import subprocess
import sys
import time

import pytest

from tests.support.harness import ROOT, run, wait_until


@pytest.mark.parametrize("count", [100, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("source", [[], ["ahead"]], ids=["no model", "in blocks"])
@pytest.mark.parametrize("loop", ["prepare", "batches", "prepare_each"])
def test_ctrl_c_always_arrives_and_costs_no_batch(host, loop, source, count):
    script = [sys.executable, "-m", "tests.support.interrupts"]
    result = run([*script, host.address, loop, str(count), *source])
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.extended
def test_a_trainer_that_is_suspended_for_longer_than_its_timeout_goes_on(host):
    code = """
import sys, numpy as np, ddpm_prep
client, images = ddpm_prep.Client(sys.argv[1], timeout=2), np.zeros((16, 3, 4, 4), np.uint8)
photos = client.upload(images, conditions={"per_pass": 0.5})
print(len(list(client.batches(photos, batch_size=48, seed=91, steps=1, source="sleeper"))))
"""
    wait_until(lambda: host.metric("model_calls_waiting") == 0)
    command = [sys.executable, "-c", code, host.address]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as trainer:
        wait_until(lambda: host.metric("model_calls_waiting"))
        trainer.send_signal(signal.SIGSTOP)
        time.sleep(2.5)
        trainer.send_signal(signal.SIGCONT)
        assert trainer.communicate(timeout=60)[0] == b"1\n"
