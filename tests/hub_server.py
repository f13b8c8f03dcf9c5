"""Serves folders on loopback, in the protocols of Hugging Face and ModelScope."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

COMMIT = "1" * 40
TOKEN = "let-me-in"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def send_file(self, name, files, path):
        if name in self.server.gated and TOKEN not in str(self.headers):
            return self.answer(403, {"Code": 403, "Message": "no access"}, X_Error_Code="GatedRepo")
        if path not in files:
            return self.answer(404, {}, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        if self.command == "GET":
            if path in self.server.broken:
                return self.answer(400, {})
            self.server.sent.append(path)
        return self.answer(200, files[path], ETag=hashlib.sha1(files[path]).hexdigest(), X_Repo_Commit=COMMIT)

    def do_GET(self):
        url = urlsplit(self.path)
        name, rest = re.fullmatch(r"(?:/api(?:/v1)?/models)?/([^/]+/[^/]+)(.*)", unquote(url.path)).groups()
        if name not in self.server.models:
            return self.answer(404, {"Code": 404, "Message": "not found"}, X_Error_Code="RepoNotFound")
        folder = self.server.models[name]
        files = {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}
        if rest.startswith("/resolve/"):
            return self.send_file(name, files, rest.split("/", 3)[3])
        if rest == "/repo":
            return self.send_file(name, files, dict(parse_qsl(url.query))["FilePath"])
        if rest == "/repo/files":
            listed = [{"Path": x, "Size": len(y), "Sha256": hashlib.sha256(y).hexdigest()} for x, y in files.items()]
            return self.answer(200, {"Code": 200, "Data": {"Files": listed}})
        if rest.startswith("/tree/"):
            listed = [{"path": x, "size": len(y), "oid": hashlib.sha1(y).hexdigest()} for x, y in files.items()]
            return self.answer(200, [entry | {"type": "file"} for entry in listed])
        return self.answer(200, {"id": name, "sha": COMMIT, "siblings": [{"rfilename": x} for x in files]})

    do_HEAD = do_GET


@contextmanager
def serving(models):
    """`sent` lists the files that were fetched. Add names to `gated`, and files to `broken`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.models, server.sent, server.gated, server.broken = models, [], set(), set()
        server.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.shutdown()
