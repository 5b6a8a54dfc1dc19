"""The key, origin, host and size guards, on every route of the app's table."""

import re

import pytest
from anthropic.types.shared import ErrorResponse
from support.serving import error_of, serving, strictly

pytestmark = pytest.mark.xdist_group("server")

KEY = {"X-Api-Key": "secret"}


def refused(response, status):
    """In the shape of the route's own protocol."""
    path = response.request.url.path
    assert response.status_code == status, (response.request, response.text)
    if response.request.method == "HEAD":
        return
    if path.startswith("/api/"):
        assert [type(each) for each in response.json().values()] == [str] == [type(response.json()["error"])]
    elif path.startswith("/v1/messages") and status == 413:  # in Anthropic's reference, but not in its client's types
        assert (response.json()["type"], response.json()["error"]["type"]) == ("error", "request_too_large")
    elif path.startswith("/v1/messages"):
        kinds = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
        assert strictly(ErrorResponse, response.json()).error.type == kinds[status]
    else:
        error_of(response, status)


def test_every_route(endless):
    apps = []
    with serving(endless.model, lambda app: apps.append(app) or app, api_key="secret", max_body=1000) as server:
        routes = [(method, re.sub("{.*}", "a", each.path)) for each in apps[0].routes for method in each.methods]
        assert {("POST", "/v1/messages"), ("GET", "/api/tags"), ("GET", "/props"), ("GET", "/")} <= set(routes)
        for method, path in routes:
            for foreign in ({"Origin": "https://other.example"}, {"Host": "other.example"}):
                refused(server.http.request(method, path, headers=KEY | foreign), 403)
            if not (method in ("GET", "HEAD") and re.fullmatch(r"/|(/v1)?/health|/[\w-]+\.(js|css|svg)", path)):
                refused(server.http.request(method, path), 401)
                refused(server.http.request(method, path, headers={"X-Api-Key": "wrong"}), 401)
            if method == "POST":
                for body in (bytes(1001), iter([bytes(1000), b" "])):
                    refused(server.http.post(path, content=body, headers=KEY), 413)
        for path in ("/api/create", "/v1/messages/batches"):
            refused(server.http.post(path, headers=KEY), 404)
