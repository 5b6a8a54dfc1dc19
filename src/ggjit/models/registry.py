"""Finding an architecture's module. Any module of this package that defines `CHECKPOINT` is one; no list is kept."""

import importlib
import pkgutil
from collections.abc import Iterator
from types import ModuleType

import ggjit.models
from ggjit.errors import FormatError, UnsupportedError
from ggjit.models.mapping import Config


def architecture(name: str) -> ModuleType:
    """The module for a GGUF file's `general.architecture`."""
    for module in _modules(name):
        if module.CHECKPOINT.architecture == name:
            return module
    known = ", ".join(sorted(module.CHECKPOINT.architecture for module in _modules()))
    raise UnsupportedError(f"ggjit does not have the architecture {name!r:.80}; it has {known}")


def architecture_for(config: Config) -> ModuleType:
    """The module for a checkpoint: by the class that its config names, or failing one, by its model_type."""
    classes, model_type = config.get("architectures", []), config.get("model_type")
    if not isinstance(classes, list) or not all(isinstance(name, str) for name in classes):
        raise config.invalid("architectures", classes, "a list of names")
    if not classes and model_type is None:
        raise FormatError(f"{config.origin} has neither architectures nor model_type")
    for module in _modules(model_type):
        ours = module.CHECKPOINT.classes
        if any(name in ours for name in classes) if classes else model_type in ours.values():
            return module
    known = ", ".join(sorted(name for module in _modules() for name in module.CHECKPOINT.classes))
    name = classes[0] if classes else model_type
    raise UnsupportedError(f"ggjit does not have the architecture {name!r:.80} of {config.origin}; it has {known}")


def _modules(likely: object = None) -> Iterator[ModuleType]:
    """Each architecture, imported as it is reached. `likely` comes from a file, so it only sets the order."""
    names = [found.name for found in pkgutil.iter_modules(ggjit.models.__path__)]
    for name in sorted(names, key=lambda name: name != likely):
        module = importlib.import_module(f"ggjit.models.{name}")
        if hasattr(module, "CHECKPOINT"):
            yield module
