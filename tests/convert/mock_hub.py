"""As much of the Hugging Face hub as listing and downloading need, served on loopback from a folder."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "1234567890" * 4


class MockHub(ThreadingHTTPServer):
    """Repositories are the folders owner/name in `root`."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.downloads = []
        self.failures = {}  # by file name, or "listing": the status and the hub's code for the error
        self.extra_names = []


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, unquote(urlsplit(self.path).path).strip("/").split("/")
        is_listing = parts[:2] == ["api", "models"]
        wanted = "/".join(parts[2:4] if is_listing else parts[:2]).lower()
        name = "listing" if is_listing else "/".join(parts[4:])
        repos = {path.relative_to(hub.root).as_posix(): path for path in hub.root.glob("*/*")}
        repo = next((repo for repo in repos if repo.lower() == wanted), None)
        if repo is None or name in hub.failures:
            status, code = hub.failures.get(name, (401, "RepoNotFound"))
            return self.reply(status, b"<html>", {"X-Error-Code": code})
        files = {p.relative_to(repos[repo]).as_posix(): p for p in repos[repo].rglob("*") if p.is_file()}
        if is_listing:
            siblings = [{"rfilename": name, "size": path.stat().st_size} for name, path in files.items()]
            siblings += [{"rfilename": name} for name in hub.extra_names]
            return self.reply(200, json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings}).encode(), {})
        if self.command == "GET":
            hub.downloads.append(name)
        body = files[name].read_bytes()
        return self.reply(200, body, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
