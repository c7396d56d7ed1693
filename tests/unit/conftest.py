import pytest
from support.model import Model


@pytest.fixture
def new_model():
    """A pilot of 1000 MiB at factor 2. Keywords stand for policy keys: `pool_burst=2`."""
    models = []

    def make(mode="delegated", plan=None, **keys):
        settings = {"pool.overbook": "2"} | {k.replace("_", ".", 1): str(v).lower() for k, v in keys.items()}
        models.append(Model(**{"settings": settings, "mode": mode, **(plan or {})}))
        return models[-1]

    yield make
    for model in models:
        model.close()


@pytest.fixture
def model(new_model):
    return new_model()
