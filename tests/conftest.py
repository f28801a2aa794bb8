import os

import pytest
from hypothesis import settings

from tests.harness import Server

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
