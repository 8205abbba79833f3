"""What every command makes of repeated options and of words with one dash."""

import click
import pytest

from quantkit.cli import cli
from tests.commands import run_cli

COMMANDS = cli.list_commands(click.Context(cli))


@pytest.fixture
def parsed(monkeypatch):
    """`parsed(line)` is what the command would be called with."""

    def run(line):
        name, *words = line.split()
        got = {}
        monkeypatch.setattr(cli.get_command(None, name), "callback", lambda **options: got.update(options))
        result = run_cli(name, *words)
        assert result.exit_code == 0, result.stderr
        return got

    return run


def refusal(line):
    result = run_cli(*line.split())
    assert (result.exit_code, result.stdout) == (2, "")
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("convert m -o o --type Q4_0 --type Q8_0", "--type Q4_0 and --type Q8_0"),
        ("quantize m -o o --type=Q4_0 --type Q8_0", "--type Q4_0 and --type Q8_0"),
        ("edit m -o a --output b", "-o a and --output b"),
        ("run m -p a -p A", "-p a and -p A"),
        ("run m -t4 --threads 2", "-t4 and --threads 2"),
        ("bench m -p 16 -p 32", "-p 16 and -p 32"),
        ("serve m -c 64 -fa on --ctx_size 128", "-c 64 and --ctx-size 128"),
        ("serve m --no-cache-prompt --cache-prompt", "--no-cache-prompt and --cache-prompt"),
    ],
)
def test_two_values_for_one_option_are_refused(line, words):
    assert f"{words} set the same option" in refusal(line)


def test_repeats_that_lose_nothing_are_accepted(parsed):
    got = parsed("run m -t4 --threads 04 --raw --raw -ctk Q8_0 -ctk q8_0 -ot a=CPU -ot b=CPU -n-1")
    assert (got["threads"], got["cache_type_k"], got["max_tokens"]) == (4, "q8_0", -1)
    assert got["override_tensor"] == ("a=CPU", "b=CPU")


def test_a_value_is_never_taken_for_an_option(parsed):
    got = parsed("run -p -hf --system -p -- -ngl")
    assert (got["prompt"], got["system"], got["model"]) == ("-hf", "-p", "-ngl")
    assert parsed("convert m -oout.gguf")["output"].name == "out.gguf"


def test_llama_servers_flags_are_no_bundles(parsed):
    got = parsed("serve -hf owner/repo -cb -sm layer -fa on -np 2 -c4096 --api-key a --api-key b")
    assert (got["named"], got["slots"], got["context"]) == (("owner/repo",), 2, 4096)


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_only_asking_for_help_gives_it(name):
    for word in ("-hff", "-ht", "-hh"):
        assert word in refusal(f"{name} {word} 4")
    result = run_cli(*name.split(), "-h")
    assert (result.exit_code, result.stdout[:6]) == (0, "Usage:")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-hf owner/repo", "needs no flag, as in `quantkit run owner/repo`"),
        ("perplexity -m model.gguf -f text", "needs no flag"),
        ("run m -prompt", "--prompt"),
        ("run m -fa", "-fa"),
        ("convert m -out=o.gguf", "-out"),
        ("run m -p=Hello", "Put a space"),
    ],
)
def test_a_word_with_one_dash_is_one_option(line, words):
    assert words in refusal(line)
