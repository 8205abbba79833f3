"""What `cached_tokens` tells one client of another's prompt."""

from dataclasses import replace

import pytest

from tests.serve.common import TEXT

SECRET = [*range(100, 200), 4, 8, 6, 5, *range(200, 210)]


def cached(client, prompt, **fields):
    status, reply = client.ask(TEXT, {"prompt": prompt, "max_tokens": 1, **fields})
    assert status == 200, reply
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_right_guess_looks_like_a_wrong_one(start):
    client = start(context=4096)
    assert cached(client, SECRET) == 0
    guesses = [[*SECRET[:100], digit, *ending] for digit in range(3, 10) for ending in ([9], [])]
    assert {cached(client, guess) for guess in [[*SECRET[:-1], 9], *guesses]} == {64}
    assert (cached(client, SECRET), cached(client, [*SECRET, 7, 7])) == (len(SECRET) - 1, len(SECRET))


def test_a_reply_is_reused_only_whole(start):
    client = start()
    cached(client, SECRET, max_tokens=6, logit_bias={"50": 100})
    assert cached(client, [*SECRET, 50, 50, 50, 9]) == len(SECRET)
    assert cached(client, [*SECRET, *[50] * 6, 9]) == len(SECRET) + 5  # its last token was never computed


def test_keys_and_salts_share_nothing(start):
    client = start(context=4096, api_keys=("a", "b"))
    tenants = [(replace(client, key=key), salt) for key in "ab" for salt in (None, "x", "y")]
    for want in (0, len(SECRET) - 1):
        assert [cached(own, SECRET, cache_salt=salt) for own, salt in tenants] == [want] * 6


@pytest.mark.parametrize("config", [{}, {"cache_prompt": False}])
def test_without_the_cache_nothing_is_left(start, config):
    client = start(**config)
    assert cached(client, SECRET, cache_prompt=bool(config), n=2) == 0
    assert cached(client, SECRET, cache_prompt=True) == 0
    assert cached(client, SECRET, cache_prompt=bool(config)) == 0
