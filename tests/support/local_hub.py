"""A hub on loopback that serves one folder as every repository, for the real huggingface_hub to talk to."""

import contextlib
import hashlib
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        # /api/models/OWNER/NAME[/revision/REVISION or /tree/COMMIT], or /OWNER/NAME/resolve/REVISION/FILE
        parts = [unquote(part) for part in urlsplit(self.path).path.removeprefix("/api/models").split("/")]
        kind, revision, name = "".join(parts[3:4]), "".join(parts[4:5]) or "main", "/".join(parts[5:])
        commit = hub.refs.get(revision, revision)
        hub.asked.append(name)
        hub.tries[self.command, name] += 1
        if hub.busy and hub.tries[self.command, name] <= 2:
            return self._answer(hub.busy, b"{}", {})
        if hub.refusal and (name or hub.refusal[1] != "GatedRepo"):  # anyone may list a gated repository
            return self._answer(hub.refusal[0], b"{}", {"X-Error-Code": hub.refusal[1]})
        if commit not in hub.commits:
            return self._answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        folder = hub.commits[commit]
        names = [each.relative_to(folder).as_posix() for each in folder.rglob("*") if each.is_file()]
        if kind == "tree":
            listing = [{"type": "file", "path": each, "size": 1, "oid": "0" * 40} for each in names]
            return self._answer(200, json.dumps(listing).encode(), {})
        if not name:
            siblings = [{"rfilename": each} for each in names + hub.also_listed]
            listing = {"id": "owner/name", "sha": commit, "siblings": siblings}
            return self._answer(200, hub.page or json.dumps(listing).encode(), {})
        if name not in names:
            return self._answer(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = (folder / name).read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        return self._answer(200, body, headers, len(body) // 2 if name == hub.broken else None)

    def do_HEAD(self):
        self.do_GET()

    def _answer(self, status, body, headers, sent=None):
        self.send_response(status)
        for key, value in {**headers, **self.server.headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    """Setting `busy` (a status for the first two tries of each request), `refusal`, `broken`, `page`, `headers` or
    `also_listed` makes it misbehave."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.folder = f"http://127.0.0.1:{self.server_port}", folder
        self.commits, self.refs = {COMMIT: folder}, {"main": COMMIT}
        self.asked, self.tries, self.also_listed, self.headers = [], Counter(), [], {}
        self.busy = self.refusal = self.broken = self.page = None

    def add(self, *names):
        """Files that each hold their name and their commit's letter."""
        for name in names:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(f"{name}@{next(reversed(self.commits))[0]}")

    def commit(self, letter, ref="main"):
        """Moves `ref` to a new, empty commit, which `folder` and `add` then mean."""
        self.folder = self.commits[letter * 40] = self.folder.with_name(f"commit-{letter}")
        self.refs[ref] = letter * 40

    @property
    def fetched(self):
        return set(self.asked) - {""}


@contextlib.contextmanager
def serving(folder, monkeypatch):
    """A hub that this process's huggingface_hub talks to, with empty caches beside `folder` and no waits."""
    from huggingface_hub import constants, hf_api

    with Hub(folder) as hub:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(folder.with_name("cache")),
            "HF_ASSETS_CACHE": str(folder.with_name("assets")),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for name in ("HF_HUB_CACHE", "HF_ASSETS_CACHE"):
            monkeypatch.setenv(name, settings[name])
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        thread = threading.Thread(target=hub.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()
