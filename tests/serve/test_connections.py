"""Who may connect, how much they may send, and what happens when they leave."""

import json
import socket
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import openai
import pytest

from bench.server import chunks_of
from bench.soak import Soak
from tests.serve.common import CHAT, ENDLESS, HELLO, LONG, official, wait_for

OTHER = "https://other.example"


def test_keys(start):
    client = start(api_keys=("first", "second"))
    for path in ("/v1/models", "/metrics", "/nothing"):
        assert client.ask(path)[0] == client.ask(path, Authorization="Bearer é")[0] == 401
    assert client.ask("/health") == (200, {"status": "ok"})
    with official(client, "firs") as api, pytest.raises(openai.AuthenticationError, match="missing or wrong"):
        api.chat.completions.create(model="tiny", **HELLO)
    with official(client, "second") as api:
        assert api.chat.completions.create(model="tiny", **HELLO).choices


def test_other_origins_are_refused_unless_named(start):
    def allowed(client, origin):
        with closing(HTTPConnection("127.0.0.1", client.port)) as connection:
            asked = {
                "Access-Control-Request-Method": "POST",
                "Access-Control-Request-Headers": "authorization",
            }
            connection.request("OPTIONS", CHAT, headers={"Origin": origin, **asked})
            return connection.getresponse().getheader("Access-Control-Allow-Origin")

    closed, named = start(), start(origins=(OTHER,), api_keys=("key",))
    for origin in (OTHER, "null", "http://127.0.0.1:1"):
        assert (closed.ask(CHAT, HELLO, Origin=origin)[0], allowed(closed, origin)) == (403, None)
    assert closed.ask(CHAT, HELLO, Origin=f"http://127.0.0.1:{closed.port}")[0] == 200
    assert closed.ask(CHAT, HELLO, Origin="http://rebound.example", Host="rebound.example")[0] == 403
    assert [closed.ask("/health", Host=host)[0] for host in ("localhost:1", "[::1]:1", "[")] == [
        200,
        200,
        403,
    ]
    assert (allowed(named, OTHER), allowed(named, OTHER + ".net")) == (OTHER, None)
    assert named.ask(CHAT, HELLO, Origin=OTHER, Authorization="Bearer key")[0] == 200


def test_large_and_slow_bodies(start):
    client = start(max_body=1000)
    assert client.ask(CHAT, json.dumps(HELLO).encode().ljust(1000))[0] == 200
    assert client.ask(CHAT, b" " * (8 << 20), Connection="close")[0] == 413
    assert client.ask(CHAT, b"", **{"Content-Length": "1001"})[0] == 413  # with none of it sent
    with closing(HTTPConnection("127.0.0.1", client.port)) as connection:
        connection.request("POST", CHAT, iter([b" " * 600] * 2))
        assert "1000 bytes" in json.load(connection.getresponse())["error"]["message"]
    assert start(timeout=0.05).ask(CHAT, b"{", **{"Content-Length": "2"})[0] == 408


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_and_clients_that_leave(start, stream):
    client, body = start(context=LONG, slots=1, max_queue=1), ENDLESS | {"stream": stream}
    with client.sent(CHAT, body):
        wait_for(client, requests_processing=1)
        with client.sent(CHAT, body):
            wait_for(client, requests_waiting=1)
            with client.sent(CHAT, HELLO) as connection:
                response = connection.getresponse()
                assert (response.status, response.getheader("Retry-After")) == (429, "1")
        wait_for(client, requests_waiting=0, requests_processing=1, disconnects_total=1)
    wait_for(client, requests_processing=0, kv_cache_usage_ratio=0, disconnects_total=2)
    assert client.ask(CHAT, HELLO)[0] == 200


def test_a_client_that_stops_reading_loses_its_slot(start):
    client = start(context=LONG, timeout=1)
    body = json.dumps(ENDLESS | {"n": 4, "logprobs": True, "top_logprobs": 20})
    with socket.create_connection(("127.0.0.1", client.port)) as connection:
        connection.sendall(
            f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_for(client, disconnects_total=1, requests_processing=0)


def test_a_reply_is_served_beside_endless_ones(start):
    client = start(context=LONG)
    alone = client.ask(CHAT, HELLO | {"seed": 1})[1]["choices"]
    with ExitStack() as stack:
        for _ in range(3):
            next(
                chunks_of(stack.enter_context(stack.enter_context(client.sent(CHAT, ENDLESS)).getresponse()))
            )
        assert client.ask(CHAT, HELLO | {"seed": 1})[1]["choices"] == alone


def test_a_short_soak(start):
    client = start(context=512, max_queue=8)
    outcomes = Soak(client, 512, questions=18).run(150, 16)
    assert {"whole", "stream", "leave midway", "malformed: 400", "too long: 400"} <= outcomes.keys()
    assert client.metrics()["cached_tokens_total"]
