"""A small stand-in for the Hugging Face hub, on loopback, which the hub's real client can download from."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_API_PATH = re.compile(r"/api/models/(?P<repository>[^/]+/[^/]+)(/(?P<kind>revision|tree)/(?P<revision>[^/]+))?/?")
_FILE_PATH = re.compile(r"/(?P<repository>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


def files_in(folder):
    """Returns the content of each file in a folder, by its name."""
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class Hub(ThreadingHTTPServer):
    """Serves what has been published to it. `downloads` lists the repository and name of each file that was fetched."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.downloads = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def publish(self, repository, files, revision="main"):
        """Adds a revision whose `files` map names to content, and returns its commit's hash."""
        commit = _digest(f"{repository}@{revision}".encode())
        self.commits[repository, revision] = self.commits[repository, commit] = (commit, files)
        return commit

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        route = _API_PATH.fullmatch(path) or _FILE_PATH.fullmatch(path)
        if route is None:
            return self._send(404)
        repository, revision = route["repository"], unquote(route["revision"] or "main")
        if (repository, revision) not in self.server.commits:
            is_known = (repository, "main") in self.server.commits
            return self._send(404, {"X-Error-Code": "RevisionNotFound" if is_known else "RepoNotFound"})
        commit, files = self.server.commits[repository, revision]
        if route.re is _FILE_PATH:
            name = unquote(route["file"])
            if self.command == "GET":
                self.server.downloads.append((repository, name))
            return self._send(200, {"X-Repo-Commit": commit, "ETag": _digest(files[name])}, files[name])
        if route["kind"] == "tree":
            answer = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(data)} for name, data in files.items()
            ]
        else:
            answer = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self._send(200, content=json.dumps(answer).encode())

    def do_HEAD(self):
        self.do_GET()

    def _send(self, status, headers=None, content=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": str(len(content))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        """Keeps the requests out of the tests' output."""


def _digest(content):
    return hashlib.sha1(content).hexdigest()
