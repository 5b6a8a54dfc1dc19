"""`ggjit list`."""

from dataclasses import asdict

from ggjit.cli.options import Json
from ggjit.cli.output import note, print_json, print_table
from ggjit.runtime.memory_estimate import format_size
from ggjit.weights.downloads import local_models


def list(as_json: Json = False) -> None:
    """List the models in the hub's cache and Ollama's store. Each name loads its model."""
    models = local_models()
    if as_json:
        print_json([asdict(each) for each in models])
    elif models:
        print_table([(each.name, format_size(each.size), each.store) for each in models], ("name", "size", "store"))
    else:
        note("ggjit: no model is downloaded; `ggjit pull owner/name` gets one")
