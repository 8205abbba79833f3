"""A model of an architecture that quantkit lacks is refused by name before its weights are downloaded."""

import os
import re
from contextlib import suppress

import pytest

import quantkit
from tests.commands import run_cli
from tests.convert.checkpoints import edit_json
from tests.convert.mock_hub import COMMIT, _Handler
from tests.convert.test_hub import GGUF_REPO, REPO, hub  # noqa: F401
from tests.tiny_models import write_llama

NAME = "m-Q8_0.gguf"
FILE_BYTES, CHUNK = 1 << 27, 1 << 16
COMMANDS = [("run", "-p", "hi"), ("serve",), ("plan", "--ram", "1GiB")]


class Mirror(_Handler):
    """Counts the bytes of the GGUF file that the client takes, or leaves in the sockets' buffers."""

    def do_GET(self):
        server, start, stop, status = self.server, 0, FILE_BYTES, 200
        if not self.path.endswith(".gguf"):
            return super().do_GET()
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            if server.kind == "refuses ranges":
                return self.reply(416, b"", {})
            if server.kind != "ignores ranges":
                start, stop, status = int(asked[1]), int(asked[2]) + 1, 206
        self.send_response(status)
        for key, value in {"X-Repo-Commit": COMMIT, "ETag": COMMIT, "Content-Length": stop - start}.items():
            self.send_header(key, str(value))
        self.end_headers()
        with suppress(ConnectionError), (server.root / GGUF_REPO / NAME).open("rb") as file:
            file.seek(start)
            for first in range(start, stop if self.command == "GET" else start, CHUNK):
                self.wfile.write(file.read(min(CHUNK, stop - first)))
                server.furthest = max(server.furthest, first + CHUNK)

    do_HEAD = do_GET


def refusals(model):
    """What each way to start a model says."""
    for command in COMMANDS:
        result = run_cli(command[0], model, *command[1:])
        assert (result.exit_code, result.stdout) == (1, "")
        yield result.stderr.splitlines()[-1]
    with pytest.raises(quantkit.Error) as caught:
        quantkit.load(model)
    yield str(caught.value)


@pytest.mark.parametrize("kind", ["serves ranges", "ignores ranges", "refuses ranges", "lists no sizes"])
def test_a_gguf_file(kind, hub, cache):  # noqa: F811
    path = hub.root / GGUF_REPO / NAME
    write_llama(path, layers=0, vocab=8000, width=32, metadata={"general.architecture": "rwkv9"})
    os.truncate(path, FILE_BYTES)
    hub.RequestHandlerClass, hub.kind, hub.furthest = Mirror, kind, 0
    hub.extra_names = [NAME] if kind == "lists no sizes" else []
    for line in (*refusals(f"{GGUF_REPO}:Q8_0"), *refusals(GGUF_REPO)):
        assert "has the architecture rwkv9, which quantkit cannot run" in line
    assert 0 < hub.furthest < (FILE_BYTES // 4 if kind in ("ignores ranges", "refuses ranges") else 1 << 20)
    assert not list(cache.rglob("*.gguf*"))


def test_a_checkpoint(hub):  # noqa: F811
    edit_json(hub.root / REPO / "config.json", architectures=["Rwkv9ForCausalLM"])
    assert all("has the architecture 'Rwkv9ForCausalLM'" in line for line in refusals(REPO))
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
