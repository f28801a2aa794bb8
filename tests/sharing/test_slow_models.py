"""A healthy server that is slow or crowded fails no trainer, and a real timeout says why."""

import numpy as np
import pytest

from benchmarks import crowd
from ddpm_prep import Unavailable
from tests.support.harness import pixels, wait_until

IMAGES = pixels(24, 3, 4, 4)


@pytest.fixture(autouse=True)
def _idle(host):
    """Each test begins and ends with no call in flight."""
    wait_until(lambda: host.metric("bytes_in_flight") == 0)
    yield
    wait_until(lambda: host.metric("bytes_in_flight") == 0)


def test_a_slow_stream_is_not_late_for_having_asked_ahead(host):
    outcome = crowd.run(host, crowd.Crowd(1, sleeps="per_sample", timeout=1.5, steps=3))
    assert (outcome.faults(), outcome.waste) == ([], 0)


def test_a_batch_may_take_longer_than_the_timeout_if_each_pass_does_not(host):
    with host.client(timeout=1.5) as client:
        slow = {"per_pass": np.full(24, 0.7)}
        batch = client.prepare(IMAGES, seed=0, source="sleeper", conditions=slow)
    assert np.array_equal(batch.source_x0_hat, batch.reconstruct(batch.x_t / 2))


def test_a_timeout_says_where_the_time_went_and_throws_no_work_away(host):
    before = host.metric("model_samples_total")
    with host.client(timeout=1.5) as client:
        photos = client.upload(IMAGES, conditions={"per_pass": np.full(24, 2.5)})
        stream = client.batches(photos, batch_size=4, seed=70, steps=1, source="sleeper")
        cause = r"unanswered for \d.\d s; 1 in the queue .* has run for [12]\.\d\d s and.*raise"
        with pytest.raises(Unavailable, match=cause):
            next(stream)
        assert [batch.step for batch in stream] == [0]
    assert host.metric("model_samples_total") - before == 4


@pytest.mark.parametrize(("loop", "steps"), [("batches", 4), ("blocks", 8)])
@pytest.mark.extended
def test_more_trainers_than_the_queue_holds_advance_together(host, loop, steps):
    """Their passes take a third of the timeout, which leaves a busy machine time for the rest."""
    trainers = crowd.Crowd(40, loop, timeout=6, steps=steps, load=0.3)
    before = host.metric("calls_total", code="RESOURCE_EXHAUSTED")
    assert crowd.run(host, trainers).faults() == []
    assert host.metric("calls_total", code="RESOURCE_EXHAUSTED") > before


@pytest.mark.slow
@pytest.mark.parametrize(
    "trainers",
    [c for c in crowd.CROWDS if c.trainers <= 120],
    ids=lambda c: f"{c.trainers}-{c.loop}-{c.sleeps}",
)
def test_trainers_whose_round_takes_most_of_the_timeout_advance_together(host, trainers):
    assert crowd.run(host, trainers).faults() == []
