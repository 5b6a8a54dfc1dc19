import pytest
from support import cluster, tiny, variants

import ggjit as gg


@pytest.fixture(scope="package")
def nodes():
    with cluster.two_nodes() as started:
        yield started


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("llama"), "bf16")  # tied, with three layers


@pytest.fixture(scope="package")
def qwen(tmp_path_factory):
    return variants.build(tmp_path_factory.mktemp("qwen"), "qwen35")


@pytest.fixture(scope="package")
def pair(nodes, llama, qwen):
    """By name: a model in two stages, and the same in this process. Each is loaded once."""
    loaded = {}

    def get(name, forget=False):
        if forget:
            return name in loaded and loaded.pop(name)[0].close()
        if name not in loaded:
            source, options = {"llama": llama, "qwen": qwen}[name], {"device": "cpu", "threads": 1, "context": 800}
            options |= {"draft": "lookup"} if name == "qwen" else {}
            loaded[name] = gg.load(source, stages=2, **options), gg.load(source, **options)
        return loaded[name]

    yield get
    for staged, _ in loaded.values():
        staged.close()
