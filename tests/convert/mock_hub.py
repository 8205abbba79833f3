"""As much of the Hugging Face hub as listing and downloading need, served on loopback from a folder."""

import hashlib
import json
import re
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
        self.commit = COMMIT
        self.revisions = {}  # the commit of each branch or tag; all have the same files
        self.limited = []  # names that are answered with 429, once for each time that they are here
        self.cut_after = {}  # by file name: the byte at which the connection drops, and then all is refused
        self.starts = []  # of the ranges that were asked for


def _hash(name, body):
    return hashlib.new("sha256" if name.endswith((".gguf", ".safetensors")) else "sha1", body).hexdigest()


def _sibling(name, path):
    sibling = {"rfilename": name, "size": (size := path.stat().st_size)}
    if size > 1 << 24:  # some are sparse files of many gigabytes
        return sibling
    digest = _hash(name, path.read_bytes())
    lfs = {"sha256": digest, "size": size, "pointerSize": 130}
    return sibling | ({"lfs": lfs} if len(digest) == 64 else {"blobId": digest})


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
        revision = "/".join(parts[5:]) if is_listing else parts[3]
        commits = {"": hub.commit, "main": hub.commit} | hub.revisions
        if not (commit := revision if revision in commits.values() else commits.get(revision)):
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if name in hub.limited and self.command == "GET":
            hub.limited.remove(name)
            return self.reply(429, b"", {})
        if is_listing:
            siblings = [_sibling(name, path) for name, path in files.items()]
            siblings += [{"rfilename": name} for name in hub.extra_names]
            return self.reply(200, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode(), {})
        body = files[name].read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": _hash(name, body)}
        if self.command == "HEAD":
            return self.reply(200, body, headers)
        hub.downloads.append(name)
        if name in hub.cut_after:
            hub.failures[name] = (500, "")
            return self.reply(200, body, headers, sent=hub.cut_after.pop(name))
        if rest := re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", "")):
            hub.starts.append(start := int(rest[1]))
            span = {"Content-Range": f"bytes {start}-{len(body) - 1}/{len(body)}"}
            return self.reply(206, body[start:], headers | span)
        return self.reply(200, body, headers)

    do_HEAD = do_GET

    def reply(self, status, body, headers, sent=None):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def log_message(self, *arguments):
        pass
