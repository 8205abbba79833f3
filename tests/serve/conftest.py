import asyncio
import threading
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from bench.server import Client
from quantkit.format import open_gguf
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.serve.config import Config
from quantkit.serve.generation import Generation
from quantkit.serve.server import Server
from tests.tiny_models import write_llama


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("serve") / "tiny.gguf", context_length=1 << 20)


@pytest.fixture
def start(tiny):
    """`start(**config)` gives a client of a server in this process, which ends with the test."""
    with ExitStack() as stack:

        def start(path=tiny, context=512, **config):
            engine = Engine(
                open_gguf(path),
                Settings(context=context, threads=1, parallel=config.get("slots", Config.slots)),
            )
            server = Server(engine, Config(("tiny",), port=0, **config))
            thread = threading.Thread(target=lambda: asyncio.run(server.until_stopped()), daemon=True)
            thread.start()
            stack.callback(thread.join, 60)
            stack.callback(setattr, server, "should_exit", True)
            return Client(urlsplit(server.url).port)

        yield start


@pytest.fixture
def prompts(monkeypatch):
    """The tokens that each reply has begun from."""
    seen, begin = [], Generation.start

    def spy(generation, reused):
        seen.append(list(generation.tokens))
        begin(generation, reused)

    monkeypatch.setattr(Generation, "start", spy)
    return seen
