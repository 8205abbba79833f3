"""The route that parses Markdown for the chat page."""

import json

from quantkit.serve.http.markdown import parsed

ROUTE = "/page/markdown"
TEXT = (
    "Title\n===\n\nSome *text*\r\n\r\n1. one\n\n2. two\n   ```\n   a\n\n   b\n   ```\n\n> quote\nlazy\n\n"
    "| a | b |\n|--|-:|\n| 1 | 2 |\n\n---\n\n    indented\n\n# End\n"
)


def test_a_text_parsed_as_it_grows_is_the_same_as_parsed_whole():
    settled, start = [], 0
    for end in range(1, len(TEXT) + 1):
        tree = parsed(TEXT[start:end])
        assert settled + tree["blocks"] == parsed(TEXT[:end])["blocks"], TEXT[:end]
        settled, start = settled + tree["blocks"][: tree["settled"]], end - len(tree["rest"])
    assert [block["tag"] for block in settled] == ["h1", "p", "ol", "blockquote", "table", "hr"]


def test_endless_nesting_keeps_its_text():
    assert json.dumps(parsed("*a " * 1000 + "b* " * 1000)["blocks"]).count("b") == 1000


def test_the_route_is_guarded(start):
    assert start(page=False).ask(ROUTE, {"text": "a"})[0] == 404
    assert start(api_keys=("secret",)).ask(ROUTE, {"text": "a"})[0] == 401
    client = start(max_text=300_000)
    texts = ["a", 1, "a" * 200_001, "a" * 300_000]
    assert [client.ask(ROUTE, {"text": text})[0] for text in texts] == [200, 400, 400, 413]
