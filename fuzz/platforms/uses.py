"""What a user does on a guest. Tiny random models are written here, and results compared with the host's."""

import base64
import re
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from bench.server import Client, chunks_of
from fuzz.platforms.guests import Guest
from fuzz.platforms.packages import BUILD
from tests.convert.checkpoints import write_checkpoint
from tests.convert.mock_hub import MockHub
from tests.embed.models import write_encoder
from tests.images.checkpoints import noise, write_seeing
from tests.tiny_models import CASES, write_llama

_PATIENCE = 900
_GREEDY = ("--temp", 0, "-n", 8, "-t", 2, "-c", 512)
_TURNS = "Où est le chat 猫?\r\nAnd the dog?\r\n"
_LONG = "The river rose, and nobody in town could say why. " * 4  # more than a page of tokens


class Session:
    """`folder` should have spaces and non-ASCII letters in its name."""

    def __init__(self, guest: Guest, folder: Path) -> None:
        self.guest, self.folder = guest, folder

    @cached_property
    def model(self) -> Path:
        return write_llama(self.folder / "modèle.gguf", types={"*ffn*": "Q4_K", "*": "Q8_0"})

    def python(self, *arguments: object, text: str = "", status: int = 0, **variables: str | Path) -> str:
        """Its output, or its errors if it is meant to fail."""
        with self.guest.start(*arguments, folder=self.folder, **variables) as process:
            try:
                streams = process.communicate(text.encode(), _PATIENCE)
            finally:
                process.kill()
        out, errors = (stream.decode(errors="replace").replace("\r\n", "\n") for stream in streams)
        assert process.returncode == status, f"{arguments} exited with {process.returncode}:\n{out}{errors}"
        assert "Traceback" not in errors, errors
        return errors if status else out

    def quantkit(self, *arguments: object, **options: Any) -> str:
        return self.python("-m", "quantkit", *arguments, **options)

    @cached_property
    def host(self) -> "Session":
        """The same code on this machine."""
        variables = {"PYTHONPATH": str(self.guest.code), "QUANTKIT_CACHE": str(BUILD / "host-cache")}
        return Session(Guest("The host", [sys.executable], self.guest.code, variables), self.folder)

    def same_as_host(self, *arguments: object, text: str = "") -> None:
        cpu = "native" if self.guest.is_windows else "portable"  # which rounds activations as Arm does
        got, want = (
            self.quantkit(*arguments, text=text),
            self.host.quantkit(*arguments, text=text, QUANTKIT_CPU=cpu),
        )
        assert want.strip()
        assert got == want, f"{got!r} is not the host's {want!r}"

    @contextmanager
    def serving(self, *arguments: object) -> Iterator[Client]:
        command = ("-m", "quantkit", "serve", "--port", 0, *_GREEDY, *arguments)
        with self.guest.start(*command, folder=self.folder) as process:
            assert process.stderr
            (watchdog := threading.Timer(_PATIENCE, process.kill)).start()
            try:
                said = b""
                while not (found := re.search(rb"Serving .* at http://127\.0\.0\.1:(\d+)", said)):
                    said += (line := process.stderr.readline())
                    assert line, said.decode(errors="replace")
                threading.Thread(target=deque, args=(process.stderr, 0), daemon=True).start()
                yield Client(int(found[1]))
            finally:
                watchdog.cancel()
                process.kill()


def chat(session: Session) -> None:
    session.same_as_host("run", session.model, *_GREEDY, text=_TURNS)


def hybrid(session: Session) -> None:
    """Experts, recurrent state and a quantized KV cache."""
    model = CASES["qwen3next"].write(session.folder / "hybrid.gguf", types="Q8_0")
    session.same_as_host("run", model, "-p", "Hello", "-ctk", "q8_0", "-ctv", "q4_0", *_GREEDY)


def _errors(quantized: Path, source: Path) -> list[float]:
    exact = {tensor.name: tensor.data for tensor in gguf.GGUFReader(source).tensors}
    tensors = gguf.GGUFReader(quantized).tensors
    return [float(np.linalg.norm(gguf.dequantize(t.data, t.tensor_type) - exact[t.name])) for t in tensors]


def quantize(session: Session) -> None:
    """The second time, it replaces its own output."""
    source = write_llama(session.folder / "source.gguf", layers=1)
    got, want = session.folder / "guest.gguf", session.folder / "host.gguf"
    session.quantkit("quantize", source, "-o", got, "--type", "Q8_0")
    session.quantkit("quantize", source, "-o", got, "--type", "Q4_K_M")
    session.host.quantkit("quantize", source, "-o", want, "--type", "Q4_K_M")
    if session.guest.is_windows:
        assert got.read_bytes() == want.read_bytes(), "The file differs from the host's."
    else:  # the estimate of importance goes through BLAS, whose last bits depend on the CPU
        np.testing.assert_allclose(_errors(got, source), _errors(want, source), rtol=0.01)
    assert not list(session.folder.glob(".*")), "Temporary files were left."


def model_cache(session: Session) -> None:
    """A checkpoint is downloaded and converted once, is used offline, and is made again when damaged."""
    write_checkpoint(session.folder / "hub/owner/tiny", sharded=True)
    cache = session.folder / "cache"
    with MockHub(session.folder / "hub") as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": session.folder / "hf", "QUANTKIT_CACHE": cache}
        try:
            first = session.quantkit("inspect", "owner/tiny:F16", **variables)
            (model,) = cache.rglob("*.gguf")
            whole, downloads = model.read_bytes(), len(hub.downloads)
            assert session.quantkit("inspect", "owner/tiny:F16", HF_HUB_OFFLINE="1", **variables) == first
            assert len(hub.downloads) == downloads > 0
            model.write_bytes(bytes(len(whole)))
            assert session.quantkit("inspect", "owner/tiny:F16", **variables) == first
            assert model.read_bytes() == whole
        finally:
            hub.shutdown()


def _reply(client: Client, content: Any, **fields: Any) -> tuple[str, int]:
    """The text, and how many of the prompt's tokens were cached."""
    body = {"messages": [{"role": "user", "content": content}], **fields}
    status, answer = client.ask("/v1/chat/completions", body)
    assert status == 200, answer
    return answer["choices"][0]["message"]["content"], answer["usage"]["prompt_tokens_details"][
        "cached_tokens"
    ]


def _embedding(client: Client) -> Any:
    status, answer = client.ask("/v1/embeddings", {"input": "the river"})
    assert status == 200, answer
    return answer["data"][0]["embedding"]


def serve(session: Session) -> None:
    """Two models take turns in memory, so that the second reply's prefix can only come from the disk."""
    encoder = write_encoder(session.folder / "encoder.gguf", types={"*ffn*weight": "Q8_0"})
    with session.host.serving(session.model, encoder) as client:
        (text, _), embedding = _reply(client, _LONG), _embedding(client)
    flags = ("--models-max", 1, "--prompt-cache", session.folder / "prefixes")
    with session.serving(session.model, encoder, *flags) as client:
        assert (first := _reply(client, _LONG)) == (text, 0), f"{first} is not the host's {text!r}"
        np.testing.assert_allclose(_embedding(client), embedding, atol=1e-5)
        again, cached = _reply(client, _LONG)
        assert (again, cached >= 64) == (text, True), (again, cached)
        body = {"messages": [{"role": "user", "content": _LONG}], "stream": True}
        with client.sent("/v1/chat/completions", body) as connection:
            deltas = [chunk["choices"][0]["delta"] for chunk in chunks_of(connection.getresponse())]
        assert "".join(delta.get("content") or "" for delta in deltas) == text
        assert _reply(client, "Yes?", grammar='root ::= "oui" | "non"')[0] in ("oui", "non")
        for path in ("/", "/metrics"):
            with client.sent(path) as connection:
                assert connection.getresponse().status == 200


def images(session: Session) -> None:
    model, picture = session.folder / "seeing/m.gguf", session.folder / "tableau é.png"
    checkpoint = write_seeing(session.folder / "seeing/checkpoint", "gemma3")
    session.quantkit("convert", checkpoint, "-o", model)
    noise(40, 30).save(picture)
    session.same_as_host("run", model, "--image", picture, "-p", "What?", *_GREEDY)
    if session.guest.is_windows:
        url = "data:image/png;base64," + base64.b64encode(picture.read_bytes()).decode()
        with session.serving(model) as client:
            assert _reply(client, [{"type": "image_url", "image_url": {"url": url}}])[0]


def calibrate(session: Session) -> None:
    source, text = write_llama(session.folder / "small.gguf", layers=1), session.folder / "text.txt"
    text.write_text(_LONG, "utf-16")
    output, sizes = session.folder / "calibrated/m.gguf", ("-c", 32, "--chunks", 2, "--shard-size", "200K")
    output.parent.mkdir()
    session.quantkit("quantize", source, "-o", output, "--type", "Q4_0", "--calibration", text, *sizes)
    shards = sorted(output.parent.iterdir())
    assert {path.suffix for path in shards} == {".gguf"}, shards
    session.same_as_host("run", shards[0], "-p", "Hello", *_GREEDY)


def doctor(session: Session) -> None:
    """It tries each backend in a process of its own."""
    report = session.quantkit("doctor")
    assert re.search(r"\bcpu\W+works", report), report


def real_chat(session: Session, model: Path) -> None:
    reply = session.quantkit("run", model, "-p", "What is the capital of France?", *_GREEDY)
    assert "Paris" in reply, reply
