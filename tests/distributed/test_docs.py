import socket

import httpx
import pytest
from support import docs

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")]


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_examples(nodes, llama, capsys):
    from ray import serve

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
    try:
        names = docs.run("docs/scaling.md", {docs.MODEL: llama.as_posix(), "4096": "512"})
        models = httpx.get(f"http://127.0.0.1:{port}/v1/models", trust_env=False, timeout=60).json()
    finally:
        serve.shutdown()
    assert [each["id"] for each in models["data"]] == [llama.name]
    assert names["model"].placement in capsys.readouterr().out
