import asyncio
import threading
from contextlib import ExitStack
from functools import cache
from urllib.parse import urlsplit

import pytest

from bench.server import Client
from quantkit.format import open_gguf
from quantkit.opening import open_engine
from quantkit.runtime.options.settings import Settings
from quantkit.serve.catalog import Card
from quantkit.serve.config import Config
from quantkit.serve.generation import Generation
from quantkit.serve.http.server import Server
from quantkit.text.tokenizer import Tokenizer
from tests.serve.replies import STYLES, Speaker, template_of, vocabulary_for
from tests.tiny_models import tokenizer_metadata, write_llama


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("serve") / "tiny.gguf", context_length=1 << 20)


@pytest.fixture(scope="session")
def coder(tmp_path_factory):
    """It has the tokens for filling a gap."""
    keys = tokenizer_metadata(507)
    keys["tokenizer.ggml.tokens"] += [
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        "<|repo_name|>",
        "<|file_sep|>",
    ]
    keys["tokenizer.ggml.token_type"] += [3] * 5
    return write_llama(tmp_path_factory.mktemp("coder") / "coder.gguf", metadata=keys, context_length=8192)


@pytest.fixture
def start(tiny):
    """`start(**config)` gives a client of a server in this process, which ends with the test."""
    with ExitStack() as stack:

        def start(path=tiny, context=512, cards=None, settings=None, **config):
            if not cards:
                slots = config.get("slots", Config.slots)
                own = Settings(context=context, threads=1, parallel=slots, **settings or {})
                cards = [Card.of(("tiny",), open_engine(path, own))]
            server = Server(cards, Config(port=0, **config))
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


@pytest.fixture
def last_prompt(prompts, tiny):
    return lambda: Tokenizer(open_gguf(tiny)).decode(prompts[-1], special=True)


@pytest.fixture(scope="session")
def speaker(tmp_path_factory):
    """`speaker(style)`, for one of STYLES."""

    @cache
    def of(style):
        source = template_of(*STYLES[style])
        return Speaker(vocabulary_for(tmp_path_factory.mktemp("style") / "v.gguf", source), source)

    return of
