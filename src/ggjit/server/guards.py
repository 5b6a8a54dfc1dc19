"""Access control: checks of the Host and Origin headers, and of the API key."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ggjit.server.errors import ApiError
from ggjit.server.settings import Settings
from ggjit.server.wire import wire_for

_OWN_NAMES = ("localhost", "host.docker.internal")  # no public DNS can answer for these


class SiteGuard:
    """Keeps out the pages of other sites.

    CORS alone would only hide the answer from them: a browser sends a plain POST without asking first. And a site that
    points its own name at this machine counts as the same origin, so that only its Host gives it away.
    """

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope)) if scope["type"] == "http" else None
        await (wire_for(scope).refusal(refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if host and not self._knows(host):
            message = f"this server does not answer to the name {host!r:.100}; start it with --allow-host NAME"
            return ApiError(403, message, code="host_not_allowed")
        allowed = {f"http://{host}", f"https://{host}", *self._settings.origins}
        if origin is not None and not allowed & {"*", origin.lower()}:
            message = f"pages from {origin!r:.100} may not call this server; start it with --allow-origin ORIGIN"
            return ApiError(403, message, code="origin_not_allowed")
        return None

    def _knows(self, host: str) -> bool:
        try:
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
            if not ({"*", name} & {*self._settings.hosts, *_OWN_NAMES} or name.endswith(".localhost")):
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


def check_key(headers: Headers, key: str) -> None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    # Anthropic's clients may send both, one of them left over from another service.
    given = [each for each in (scheme.lower() == "bearer" and token.strip(), headers.get("x-api-key")) if each]
    # Digests are of one length, so that the time taken does not tell even the key's.
    wanted, *digests = (hashlib.sha256(each.encode()).digest() for each in (key, *given))
    if not any(hmac.compare_digest(each, wanted) for each in digests):
        message = "the API key is wrong" if given else "this server needs an API key, as 'Authorization: Bearer KEY'"
        raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
