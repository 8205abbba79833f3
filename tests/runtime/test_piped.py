"""`quantkit run -p` with something on standard input."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from quantkit.cli import piped
from quantkit.errors import ArgumentError
from tests.commands import run_cli

QUICK = ("--temp", 0, "-n", 6, "--backend", "reference")


@pytest.mark.parametrize("raw", [(), ("--raw",)], ids=["chat", "raw"])
def test_piped_text_follows_the_prompt(tiny, raw):
    def reply(*arguments, **options):
        return run_cli("run", tiny, *QUICK, *raw, *arguments, **options).stdout

    alone = reply("-p", "Summarize:")
    assert reply("-p", "Summarize:", input="thé notes") == reply("-p", "Summarize:\n\nthé notes") != alone
    assert reply("-p", "Summarize:", "--no-stdin", input="thé notes") == alone
    assert reply("-p", "Summarize:", input="\n") == alone


def test_endless_input_is_refused(tiny):
    result = run_cli("run", tiny, *QUICK, "-c", 16, "-p", "hi", input="y" * 5000)
    assert result.exit_code == 1
    assert "more than 4,096 bytes" in result.stderr


@pytest.fixture
def pipe(monkeypatch):
    """The writing end of a pipe that is standard input."""
    monkeypatch.setattr(piped, "_PATIENCE_SECONDS", 0)
    ends = os.pipe()
    with ExitStack() as stack:
        monkeypatch.setattr(sys, "stdin", stack.enter_context(open(ends[0], encoding="utf-8")))
        yield stack.enter_context(open(ends[1], "wb", buffering=0))


def test_an_idle_pipe_is_not_waited_for_and_late_text_is_an_error(pipe):
    text = piped.PipedText(None)
    assert text.read(100) == ""
    text.check_none_came_late()
    pipe.write(b"late")
    with pytest.raises(ArgumentError, match="--stdin"):
        text.check_none_came_late()


@pytest.mark.parametrize("wanted", [None, True])
def test_a_slow_command_is_waited_for(pipe, wanted):
    if wanted is None and sys.platform != "linux":
        pytest.skip("only Linux shows who holds a pipe")
    with subprocess.Popen([sys.executable, "-c", "import time; time.sleep(0.5); print('slow')"], stdout=pipe):
        pipe.close()
        assert piped.PipedText(wanted).read(100) == "slow\n"


@pytest.mark.skipif(sys.platform == "win32", reason="needs /dev/stdin")
def test_a_prompt_from_dev_stdin_is_not_doubled(tmp_path, tiny):
    (tmp_path / "prompt.txt").write_text("abc")
    command = [sys.executable, "-m", "quantkit", "run", tiny, *map(str, QUICK), "--raw", "-f", "/dev/stdin"]
    with (tmp_path / "prompt.txt").open() as file:
        done = subprocess.run(command, stdin=file, capture_output=True, encoding="utf-8", check=True)
    assert "prompt: 3 tokens" in done.stderr
