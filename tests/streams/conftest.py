import pytest

from tests.support.loaders import SETTINGS, images_of


@pytest.fixture
def each(client):
    return lambda items, **settings: client.prepare_each(items, **SETTINGS | settings)


@pytest.fixture
def numbered(each):
    return lambda loader, **settings: each(loader, arguments=images_of, **settings)
