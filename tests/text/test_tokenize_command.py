import json

import pytest

from tests.commands import run_cli
from tests.text.vocabularies import load_tokenizer, sentencepiece, write_vocabulary
from tests.tiny_models import CHATML

TEXT = "Best 中文\n</s>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_vocabulary(
        tmp_path_factory.mktemp("v") / "my módel.gguf", sentencepiece(), template="<s>" + CHATML
    )


def report(*args):
    result = run_cli("tokenize", *args, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("flags", [(), ("--no-bos",), ("--no-parse-special",)])
def test_ids_are_those_of_llama_tokenize(model, llama_tokenize, flags):
    assert report(model, "-p", TEXT, *flags) == {"ids": llama_tokenize(model, TEXT, *flags)}


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_file_gives_the_same_ids_however_it_was_saved(model, tmp_path, encoding, newline):
    (tmp_path / "t.txt").write_text(TEXT, encoding=encoding, newline=newline)
    assert report(model, "-f", tmp_path / "t.txt") == report(model, "-p", TEXT)


def test_an_empty_prompt_is_a_prompt(model):
    assert report(model, "-p", "") == {"ids": [1]}


def test_listing_has_one_line_for_each_token(model):
    lines = run_cli("tokenize", model, "-p", "\x1b\n\\ß").stdout.splitlines()
    ids, pieces = zip(*(line.split(maxsplit=1) for line in lines), strict=True)
    assert list(map(int, ids)) == load_tokenizer(model).encode("\x1b\n\\ß")
    assert pieces == ("'<s>'", "' '", r"'\x1b'", r"'\n'", r"'\\'", r"'\xc3'", r"'\x9f'")


def test_chat_shows_the_prompt(model):
    prompt = "<s><|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    ids = load_tokenizer(model).encode(prompt, add_bos=False)
    assert run_cli("tokenize", model, "-p", "Hi", "--chat").stdout == prompt
    assert report(model, "-p", "Hi", "--chat") == {"ids": ids, "prompt": prompt}
    assert report(model, "-p", "Hi", "--chat", "--no-bos") == {"ids": ids[1:], "prompt": prompt[3:]}


def test_a_broken_template_stops_chat_only(model, tmp_path):
    broken = write_vocabulary(tmp_path / "v.gguf", sentencepiece(), template="{% if %}")
    assert report(broken, "-p", TEXT) == report(model, "-p", TEXT)
    result = run_cli("tokenize", broken, "-p", TEXT, "--chat")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "does not compile" in result.stderr


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        ((), 2, "either -p TEXT or -f FILE"),
        (("-p", "a", "-f", "a.txt"), 2, "either -p TEXT or -f FILE"),
        (("-p", "a", "--chat", "--no-parse-special"), 2, "--no-parse-special"),
        (("-f", "absent.txt"), 1, "Cannot read absent.txt"),
        (("-p", "caf\udce9"), 1, "UTF-8"),
    ],
)
def test_bad_arguments(model, args, status, words):
    result = run_cli("tokenize", model, *args)
    assert (result.exit_code, result.stdout) == (status, "")
    assert words in result.stderr
