"""Conditions that are given to `batch.predict` in place of the batch's own."""

import numpy as np
import pytest
import torch

from ddpm_prep import InvalidInput, Schedule
from tests.support import models
from tests.support.harness import normal


@pytest.fixture
def batch(client):
    conditions = {"encoder_hidden_states": normal(4, 7, 12)}
    images = torch.from_numpy(normal(4, 3, 16, 16))
    return client.prepare(images, seed=0, schedule=Schedule.linear(), conditions=conditions)


def test_given_conditions_replace_the_batchs_own_and_get_a_gradient(batch):
    unet = models.small_unet(**models.TEXT)
    trained = torch.from_numpy(normal(4, 7, 12, seed=1)).requires_grad_()
    prediction = batch.predict(unet, encoder_hidden_states=trained)
    assert torch.equal(prediction, unet(batch.x_t, batch.timesteps, trained).sample)
    assert not torch.equal(prediction, batch.predict(unet))
    prediction.sum().backward()
    assert trained.grad.abs().sum() > 0


def test_a_number_holds_for_every_sample(batch):
    seen = {}

    def model(x_t, timesteps, **conditions):
        seen.update(conditions)
        return x_t

    batch.predict(model, guidance=3.5, label=2, weights=np.arange(4.0))
    assert torch.equal(seen["guidance"], torch.full((4,), 3.5))
    assert (seen["guidance"].dtype, seen["label"].dtype) == (torch.float32, torch.int64)
    assert seen["label"].tolist() == [2] * 4
    assert torch.equal(seen["weights"], torch.arange(4.0).double())
    assert torch.equal(seen["encoder_hidden_states"], batch.conditions["encoder_hidden_states"])
    assert list(batch.conditions) == ["encoder_hidden_states"]


@pytest.mark.parametrize(
    ("value", "message"),
    [(torch.ones(1, 7), r"y has shape \[1, 7\] for 4 samples"), ("a cat", "y holds text")],
)
def test_a_bad_condition_is_named(batch, value, message):
    with pytest.raises(InvalidInput, match=message):
        batch.predict(lambda x_t, timesteps, **_: x_t, y=value)
