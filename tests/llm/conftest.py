import pytest
from support import scripted, tiny

import ggjit as gg


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("untied"), config=scripted.LONG)


@pytest.fixture
def model(folder):
    with gg.load(folder, device="cpu") as model:
        yield model


@pytest.fixture
def saying(tmp_path):
    """Loads a model that follows a newline with the given text."""
    return lambda answer, **options: gg.load(scripted.build(tmp_path, answer), device="cpu", **options)
