"""`quantkit run` and `quantkit bench`."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import quantkit
from quantkit.cli.terminal import printable
from quantkit.runtime.generate.model import Model
from quantkit.runtime.plan import Plan
from tests.commands import run_cli
from tests.runtime.common import ask
from tests.tiny_models import SPECIAL_TOKENS, write_llama

GREEDY = ("--temp", 0, "-n", 8)


def shown(pieces):
    return printable("".join(pieces), keep="\n\t") + "\n"


@pytest.fixture
def chats(monkeypatch):
    """The conversations that replies were shown for."""
    seen, chat = [], Model.chat

    def spy(model, messages, **options):
        if messages[-1]["content"]:
            seen.append([message["content"] for message in messages])
        return chat(model, messages, **options)

    monkeypatch.setattr(Model, "chat", spy)
    return seen


def test_every_sampling_flag_reaches_the_sampler(tiny):
    flags = {
        "temp": 1.5,
        "top-k": 9,
        "top-p": 0.7,
        "min-p": 0.3,
        "repeat-penalty": 3,
        "repeat-last-n": 4,
        "seed": 5,
    }
    options = {name.replace("-", "_").replace("temp", "temperature"): value for name, value in flags.items()}
    arguments = [part for name, value in flags.items() for part in (f"--{name}", value)]
    result = run_cli("run", tiny, "-p", "hi", "--system", "be odd", "-n", 40, *arguments)
    messages = [{"role": "system", "content": "be odd"}, *ask("hi")]
    assert result.stdout == shown(quantkit.load(tiny).chat(messages, max_tokens=40, **options))
    assert "reply: 40 tokens" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_raw_prompt_from_a_file(tmp_path, tiny, encoding):
    (tmp_path / "é prompt.txt").write_bytes("thé\r\nend".encode(encoding))
    result = run_cli("run", tiny, "--raw", "-f", tmp_path / "é prompt.txt", *GREEDY)
    assert result.stdout == shown(quantkit.load(tiny).complete("thé\nend", temperature=0, max_tokens=8))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_chat_keeps_and_clears_its_history(tiny, chats, encoding):
    typed = "oné\r\n\r\ntwo\\\r\nlines\r\n/Clear\r\nthree\r\n/exit\r\nnever\r\n"
    result = run_cli("run", tiny, "--system", "sys", *GREEDY, input=typed.encode(encoding))
    answer = chats[1][2]
    assert chats == [["sys", "oné"], ["sys", "oné", answer, "two\nlines"], ["sys", "three"]]
    assert result.exit_code == 0
    assert result.stdout.startswith(shown(answer))
    assert "from the cache" in result.stderr


def test_a_reply_that_fills_the_context_is_shown_and_fails(tiny):
    result = run_cli("run", tiny, "--raw", "-p", "the", "--temp", 0, "-c", 30)
    assert result.exit_code == 1
    assert result.stdout.strip()
    assert "context of 30 tokens is full" in result.stderr.splitlines()[-1]


class Terminal:
    """`quantkit run` reading from a pseudo-terminal."""

    def __init__(self, *arguments):
        self._keyboard, line = os.openpty()
        command = [sys.executable, "-m", "quantkit", "run", *map(str, arguments)]
        pipes = {"stdin": line, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        # A shell's background job ignores Ctrl-C, and would hand that on.
        inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.process = subprocess.Popen(command, **pipes)
        signal.signal(signal.SIGINT, inherited)
        os.close(line)

    def type(self, text):
        os.write(self._keyboard, text.encode())

    def read_until(self, text):
        seen = b""
        while not seen.endswith(text.encode()):
            byte = self.process.stdout.read(1)
            assert byte, seen
            seen += byte
        return seen.decode(errors="replace")


@pytest.fixture
def terminal(request):
    if sys.platform == "win32":
        pytest.skip("needs a pseudo-terminal")

    def start(*arguments):
        started = Terminal(*arguments)
        watchdog = threading.Timer(120, started.process.kill)  # so that a read fails rather than hangs
        watchdog.start()
        request.addfinalizer(watchdog.cancel)
        request.addfinalizer(started.process.kill)
        started.read_until("leaves.\n> ")
        return started

    return start


def test_ctrl_c_stops_the_reply_and_keeps_the_chat(tmp_path, terminal):
    # The template makes the history visible: on the second turn it refuses, quoting the first.
    template = (
        "{{ raise_exception('had ' ~ messages[0].content) if messages[2] else messages[0].content }} ok"
    )
    head = np.random.default_rng(0).standard_normal((512, 256), np.float32)
    head[: len(SPECIAL_TOKENS)] = 0  # so that the reply never ends by itself
    options = {"metadata": {"tokenizer.chat_template": template}, "tensors": {"output.weight": head}}
    chat = terminal(write_llama(tmp_path / "m.gguf", context_length=1 << 16, **options), "-c", 0)
    chat.type("first\n")
    assert len(chat.process.stdout.read(20)) == 20
    chat.process.send_signal(signal.SIGINT)
    chat.read_until("[stopped]\n> ")
    chat.type("second\n")
    assert "had first" in chat.read_until("/clear.\n> ")
    chat.type("\x04")
    assert chat.process.wait() == 0


def test_a_full_context_keeps_the_chat(tiny, terminal):
    chat = terminal(tiny, "-c", 60, *GREEDY)
    chat.type("long " * 60 + "\n")
    assert "the context holds 60" in chat.read_until("/clear.\n> ")
    chat.type("hi\n")
    chat.read_until("reply: 8 tokens")
    chat.type("/exit\n")
    assert chat.process.wait() == 0


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(("ending", "status"), [("-p hi -n 2 > /dev/full", 1), ("<&-", 2)])
def test_unusable_streams_give_no_traceback(tiny, ending, status):
    command = shlex.join([sys.executable, "-m", "quantkit", "run", str(tiny)])
    done = subprocess.run(f"{command} {ending}", shell=True, stderr=subprocess.PIPE, text=True)
    assert "Traceback" not in done.stderr
    assert done.returncode == status


def test_bench(tiny):
    result = json.loads(run_cli("bench", tiny, "-p", 20, "-n", 3, "-r", 2, "-t", 2, "--json").stdout)
    assert list(result) == ["prompt_tokens_per_s", "decode_tokens_per_s"]
    assert min(result.values()) > 0
    assert run_cli("bench", tiny, "-p", 0, "-n", 2, "--backend", "reference").stdout.startswith(
        "decode: 2 tokens"
    )
    assert run_cli("bench", tiny, "-p", 0, "-n", 0).exit_code == 2


def test_bench_keeps_its_depth_in_the_cache(tiny, monkeypatch):
    steps, run = [], Plan.run
    monkeypatch.setattr(
        Plan, "run", lambda plan, step: steps.append(step.positions.tolist()) or run(plan, step)
    )
    assert run_cli("bench", tiny, "-p", 5, "-n", 2, "-d", 70, "-r", 2, "--rope-scale", 2).exit_code == 0
    assert steps[0] == list(range(70))
    assert [step for step in steps if step[0] >= 70] == [list(range(70, 75))] * 3 + [
        [70],
        [70],
        [71],
        [70],
        [71],
    ]
