import pytest

from tests.support.harness import pixels
from tests.support.loaders import SETTINGS


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "frozen"


@pytest.fixture
def drawn(client):
    """Makes a stream over five pictures, each large enough for a file of its own."""

    def make(images=None, **settings):
        photos = client.upload(pixels(5, 3, 20, 20) if images is None else images)
        return client.batches(photos, **SETTINGS | {"batch_size": 2, "flip": True} | settings)

    return make


@pytest.fixture
def short_parts(monkeypatch):
    monkeypatch.setattr("ddpm_prep._recordings.writing._PART_STEPS", 4)
    monkeypatch.setattr("ddpm_prep._recordings.writing._PART_SECONDS", 3600)
