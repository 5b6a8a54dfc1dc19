"""A hub on loopback that serves one folder as every repository, for the real huggingface_hub to talk to."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        name = path.partition(f"/resolve/{COMMIT}/")[2]
        hub.asked.append(name)
        if hub.refusal and (name or hub.refusal[1] != "GatedRepo"):  # anyone may list a gated repository
            self._answer(hub.refusal[0], b"{}", {"X-Error-Code": hub.refusal[1]})
        elif not name:
            names = [each.name for each in hub.folder.iterdir()] + hub.also_listed
            listing = {"id": "owner/name", "sha": hub.commit, "siblings": [{"rfilename": each} for each in names]}
            self._answer(200, hub.page or json.dumps(listing).encode(), {})
        else:
            body = (hub.folder / name).read_bytes()
            headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
            self._answer(200, body, headers, len(body) // 2 if name == hub.broken else None)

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


@contextlib.contextmanager
def serving(folder):
    """The server. Setting its `refusal`, `broken`, `page`, `commit`, `headers` or `also_listed` makes it misbehave."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.folder, hub.commit, hub.asked, hub.also_listed, hub.headers = folder, COMMIT, [], [], {}
        hub.refusal = hub.broken = hub.page = None
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        thread = threading.Thread(target=hub.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()
