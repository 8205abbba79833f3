"""Who may connect, how much they may send, and what happens when they leave."""

import json
import select
import socket
import threading
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import openai
import pytest

from bench.server import chunks_of
from bench.soak import Soak
from quantkit.serve.http import connections
from quantkit.text import merging
from tests.runtime.common import ask
from tests.serve.common import CHAT, ENDLESS, HELLO, LONG, TEXT, official, wait_for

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
    outcomes = (soak := Soak(client, 512, questions=18)).run(150, 16)
    assert len(soak.answered) == 5
    assert {"whole", "stream", "leave midway", "malformed: 400", "too long: 400"} <= outcomes.keys()
    assert client.metrics()["cached_tokens_total"]


def opened(client, data):
    connection = socket.create_connection(("127.0.0.1", client.port), timeout=60)
    connection.sendall(data)
    return connection


def is_closed_soon(connection):
    with suppress(ConnectionResetError):
        while connection.recv(1 << 16):
            pass
    return True


def test_headers_must_come_in_time(start):
    client, request = start(context=LONG, timeout=1), b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
    with ExitStack() as stack:
        stack.enter_context(client.sent(CHAT, ENDLESS | {"stream": False}))
        silent, partial, second = (
            stack.enter_context(opened(client, data)) for data in (b"", request, request + b"\r\n")
        )
        assert second.recv(12) == b"HTTP/1.1 200"
        second.sendall(request)
        assert all(map(is_closed_soon, (silent, partial, second)))
        assert client.metrics()["requests_processing"] == 1  # a slow reply is no slow request


@pytest.mark.parametrize("rest", [b"", b"Content-Length: 9\r\n\r\n{"], ids=["headers", "body"])
def test_unfinished_requests_give_way_to_new_ones(start, monkeypatch, rest):
    monkeypatch.setattr(connections, "_CONNECTIONS", 16)
    monkeypatch.setattr(connections, "_OTHER_FILES", 0)
    monkeypatch.setattr(connections, "_GRACE_SECONDS", 0.3)
    client, data = start(context=LONG, max_queue=0, timeout=3600), b"POST / HTTP/1.1\r\nHost: localhost\r\n"
    with ExitStack() as stack:
        stack.enter_context(client.sent(CHAT, ENDLESS | {"stream": False}))
        wait_for(client, requests_processing=1)
        stalled = [stack.enter_context(opened(client, data + rest)) for _ in range(24)]
        assert client.ask("/health")[0] == 200
        assert is_closed_soon(stalled[0])
        assert client.metrics()["requests_processing"] == 1


@pytest.mark.parametrize(("path", "field"), [("/tokenize", "content"), (TEXT, "prompt")])
def test_tokenizing_ends_when_its_client_leaves(start, monkeypatch, path, field):
    merge, begun, may_go_on, finished = merging.merge, threading.Semaphore(0), threading.Event(), []

    def held(word, *rest):
        begun.release()
        may_go_on.wait(60)
        finished.append(pieces := merge(word, *rest))
        return pieces

    client, body = start(context=LONG), {field: "a" * 200_000}
    monkeypatch.setattr(merging, "merge", held)
    with client.sent(path, body):
        assert begun.acquire(timeout=60)
        for _ in range(5):
            with client.sent(path, body):
                client.ask("/health")
    wait_for(client, disconnects_total=5)  # without their turn having come
    may_go_on.set()
    wait_for(client, disconnects_total=6)
    assert (finished, begun.acquire(blocking=False)) == ([], False)


def test_a_huge_prompt_is_refused_before_it_is_tokenized(start, monkeypatch):
    merge, sizes = merging.merge, []
    monkeypatch.setattr(merging, "merge", lambda word, *rest: sizes.append(len(word)) or merge(word, *rest))
    client = start(context=100_000)
    for path, body in ((CHAT, {"messages": ask("a" * 4_000_000)}), (TEXT, {"prompt": "the a " * 600_000})):
        status, reply = client.ask(path, body)
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
        assert "tokens, but the context holds 100000" in reply["error"]["message"]
    assert sum(sizes) < 1000


def test_large_bodies_are_bounded_together(start):
    client, size = start(slots=1, max_queue=0, max_body=300_000), 250_000
    head = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 300000\r\n\r\n"
    body = json.dumps({"content": "a"}).encode().ljust(size)
    with opened(client, head + b" " * size) as first, opened(client, head + b" " * size) as second:
        (refused, *_), _, _ = select.select([first, second], [], [], 60)
        assert refused.recv(12) == b"HTTP/1.1 429"
        assert client.ask("/tokenize", {"content": "a"})[0] == 200
    assert any(client.ask("/tokenize", body)[0] == 200 for _ in range(100))
