"""Which device a model goes on when the user does not say."""

from ggjit.backends import Device, devices, get_device


def best_gpu(*kinds: str) -> str | None:
    """The name of the first device of the first of `kinds` that this machine has."""
    found = devices()
    return next((info.name for kind in kinds for info in found if info.kind == kind), None)


def model_device(name: str) -> Device:
    """With "auto", a discrete GPU if there is one: many integrated ones are slower than the CPU beside them."""
    return get_device(best_gpu("discrete") if str(name).lower() == "auto" else name)
