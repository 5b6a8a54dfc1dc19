import pytest
from support import whisper

import ggjit as gg


@pytest.fixture(scope="session")
def whisper_folder(tmp_path_factory):
    return whisper.build(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="session")
def listener(whisper_folder):
    with gg.load(whisper_folder, device="cpu", threads=1) as model:
        yield model
