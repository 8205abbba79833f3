"""The later architectures and adapters behind the server. The reference backend compiles nothing."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantkit
from quantkit.opening import open_engine
from quantkit.runtime.options.settings import Settings
from quantkit.serve.catalog import Card
from tests.adapters.test_gguf import CASE, EVERY_MATRIX, summed, write_adapter
from tests.embed.models import EMBEDDERS, TEXTS, write_encoder
from tests.runtime.common import ask
from tests.serve.test_hybrids import chat
from tests.tiny_decoders import DECODERS
from tests.tiny_mixtures import SHORT

REFERENCE = {"backend": "reference"}
CHATS = [ask("a b"), ask("the town")]


@pytest.fixture
def serve(start):
    def serve(path, **options):
        engine = open_engine(path, Settings(context=128, parallel=2, **REFERENCE, **options))
        return start(cards=[Card.of(("tiny",), engine)], slots=2, warm_up=False)

    return serve


def replies_of(client):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda messages: chat(client, messages, max_tokens=3)[0]["content"], CHATS))


def replies_alone(path):
    model = quantkit.load(path, context=128, **REFERENCE)
    return ["".join(model.chat(messages, max_tokens=3, temperature=0)) for messages in CHATS]


@pytest.mark.parametrize("name", DECODERS | SHORT)
def test_replies_are_those_given_in_python(serve, tmp_path, name):
    path = (DECODERS | SHORT)[name].write(tmp_path / "m.gguf")
    want = replies_alone(path)
    assert any(want)
    assert replies_of(serve(path)) == want


@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors_are_those_given_in_python(serve, tmp_path, name):
    path = write_encoder(tmp_path / "m.gguf", name)
    client = serve(path, pooling="auto")
    reply = client.ask("/v1/embeddings", {"input": TEXTS[:2]})[1]
    want = quantkit.load(path, **REFERENCE).embed(TEXTS[:2])
    np.testing.assert_allclose([one["embedding"] for one in reply["data"]], want, atol=1e-4)


def test_an_adapter_is_applied(serve, tmp_path):
    model, adapter = CASE.write(tmp_path / "m.gguf"), tmp_path / "adapter.gguf"
    want = replies_alone(summed(model, write_adapter(adapter, model, EVERY_MATRIX, alpha=24.0)))
    assert want != replies_alone(model)
    assert replies_of(serve(model, lora=adapter)) == want
