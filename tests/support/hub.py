import pytest

import ggjit as gg


def load(name):
    """A published model on the CPU. The test is skipped where the hub cannot be reached."""
    try:
        return gg.load(name, device="cpu")
    except gg.FileError as error:
        if any(cause in str(error) for cause in ("the hub cannot be reached", "HF_HUB_OFFLINE", "try again later")):
            pytest.skip(str(error))
        raise
