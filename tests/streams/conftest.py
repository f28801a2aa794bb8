import pytest

from tests.support.loaders import SETTINGS, images_of


@pytest.fixture
def each(client):
    return lambda items, **settings: client.prepare_each(items, **SETTINGS | settings)


@pytest.fixture
def numbered(each):
    return lambda loader, **settings: each(loader, arguments=images_of, **settings)


@pytest.fixture
def prepared():
    """What `accelerator.prepare` makes of a loader, on one of `world_size` ranks."""
    from accelerate.data_loader import prepare_data_loader
    from accelerate.state import AcceleratorState, GradientState

    def prepare(loader, rank=0, world_size=1, **options):
        return prepare_data_loader(loader, None, world_size, rank, **options)

    yield prepare
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
