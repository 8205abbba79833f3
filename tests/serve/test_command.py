"""`quantkit serve`: its flags, and how it starts and stops."""

import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from bench.common import QUANTKIT
from bench.server import Client, chunks_of
from quantkit.serve.http import server
from tests.commands import run_cli
from tests.gpu.conftest import use_gpu  # noqa: F401
from tests.serve.common import CHAT, ENDLESS, HELLO, LONG, wait_for
from tests.tiny_models import write_llama


@pytest.fixture
def launch(monkeypatch, tiny):
    """`launch(flags)` gives the command's result, and the cards and configuration that it would serve."""

    def launch(flags, model=tiny):
        served = []
        monkeypatch.setattr(server, "serve", lambda cards, config: served.extend([*cards, config]))
        return run_cli("serve", "--port", 0, *["-m", model] * bool(model), *flags.split()), *served

    return launch


def test_a_llama_server_command_line(launch, tmp_path):
    flags = "-c 133072 -fa 1 -a NAME --jinja --rope-scaling yarn --yarn-orig-ctx 32768 -ngl 99"
    result, card, config = launch(flags, write_llama(tmp_path / "m.gguf", context_length=32768))
    assert "yarn, 4.06104 x 32,768" in result.stderr
    assert "-ngl 99 has no GPU" in result.stderr
    assert (card.context, card.names, config.host, config.origins) == (133072, ("NAME",), "127.0.0.1", ())


def test_ngl_stands_where_there_is_a_gpu(launch, use_gpu):  # noqa: F811
    use_gpu(emulated=True)
    _, card, _ = launch("-ngl 99 -c 64")
    assert card.open().placer().place(64).used == ["cuda:0"]


def test_other_flags(launch, tmp_path, monkeypatch):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbf# for the team\r\nc \r\n\r\n")
    monkeypatch.chdir(tmp_path)
    _, card, config = launch(
        "-fa --metrics -sm layer --flash-attn=on -np 2 -b 2048 -ub 64 --api-key a,b --api-key-file keys "
        "-t2 -tb 2 "
        "--top_k 5 -n 7 -s -1 --no-webui --reasoning off --cors-origins https://A.example/ --max-body 1k "
        "--no-cache-prompt"
    )
    assert (config.slots, config.step_rows, config.api_keys, config.page) == (2, 64, ("a", "b", "c"), False)
    assert (config.origins, config.max_body, card.names) == (("https://a.example",), 1000, ("tiny.gguf",))
    assert (config.defaults["top_k"], config.defaults["max_tokens"]) == (5, 7)
    assert (config.template_variables, config.cache_prompt) == ({"enable_thinking": False}, False)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--context-shift", "--context-shift is not supported: in quantkit, a reply always ends"),
        ("--yarn-beta-fast 16", "--yarn-beta-fast 16 is not supported"),
        ("--chat-template llama3", "no built-in template llama3"),
        ("--mlokc", "no flag --mlokc"),
        ("other.gguf -a one", "--alias is for one model"),
        ("-np 0", "-np is 0"),
        ("--api-key ,", "key is empty"),
        ("--cors-origins example.org", "not an origin"),
        ("--chat-template-kwargs [1]", "JSON object"),
    ],
)
def test_what_cannot_be_honoured_is_named(launch, flags, cause):
    (result,) = launch(flags)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_failures_come_before_the_model_is_read(launch, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_cli("serve", "absent.gguf", "--port", taken.getsockname()[1])
    assert (result.exit_code, "another --host or --port" in result.stderr) == (1, True)
    assert "Cannot use the certificate" in launch("--ssl-cert-file absent.pem", "absent.gguf")[0].stderr
    monkeypatch.delitem(sys.modules, "quantkit.serve.http.server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "needs uvicorn. Install the `serve` extra" in launch("")[0].stderr


def test_a_file_that_is_no_language_model(tmp_path):
    keys = {"general.architecture": "flux", "tokenizer.ggml.model": None}
    path = write_llama(tmp_path / "m.gguf", metadata=keys, tensors={"token_embd.weight": None})
    result = run_cli("serve", path, "--port", 0)
    assert (result.exit_code, "not a language model" in result.stderr) == (1, True)


@pytest.mark.skipif(sys.platform == "win32", reason="there SIGTERM cannot be caught")
@pytest.mark.parametrize("names", ["SIGTERM", "SIGINT", "SIGHUP SIGHUP"])
def test_signals_drain_even_when_nobody_reads_the_log(tiny, names):
    def as_in_a_terminal():
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    command = [*QUANTKIT, "serve", tiny, "--port", "0", "-c", str(LONG), "-np", "1", "-t", "1", "-v"]
    with ExitStack() as stack:
        process = stack.enter_context(
            subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal)
        )
        stack.callback(process.kill)
        notice = next(line for line in process.stderr if line.startswith("Serving"))
        client = Client(int(re.search(r":(\d+) with", notice)[1]))
        endless = stack.enter_context(client.sent(CHAT, ENDLESS))
        wait_for(client, requests_processing=1)
        queued = stack.enter_context(client.sent(CHAT, ENDLESS | {"max_tokens": 50}))
        wait_for(client, requests_waiting=1)
        process.stderr.close()  # as when Ctrl-C also ends `tee`
        for name in names.split():
            process.send_signal(getattr(signal, name))
            with pytest.raises(ConnectionError):
                wait_for(client, requests_waiting=-1)
        endless.close()
        assert list(chunks_of(queued.getresponse()))[-1]["timings"]["predicted_n"] == 50
        assert process.wait(60) == 0


def test_hints_are_named_and_stop_nothing(launch):
    flags = "--mlock --no-mmap --cache-reuse 256 --draft-max 16 -fa off -sm row -ctkd q8_0 -t -1 -dev none"
    result, *_ = launch(flags + " --yarn-beta-fast -1.0 --rope-freq-base 0 --top-k -1")
    assert result.exit_code == 0, result.stderr
    assert ": --mlock --no-mmap --cache-reuse -fa -sm -ctkd\n" in result.stderr


def test_flags_that_shape_replies(launch, start):
    flags = "--grammar root::=[ab]{4} -l 100+50 -r b --samplers edk --dry-sequence-breaker none"
    *_, config = launch(f"{flags} --chat-template chatml --reasoning-budget 0 --no-prefill-assistant")
    assert (config.template_variables, config.prefill) == ({"enable_thinking": False}, False)
    *_, brief = launch("--reasoning-budget 100 --reasoning-budget-message So:")
    assert (brief.defaults["reasoning_budget"], brief.defaults["reasoning_budget_message"]) == (100, "So:")
    client = start(defaults=config.defaults, template=config.template)
    assert client.ask(CHAT, HELLO | {"max_tokens": 9})[1]["choices"][0]["message"]["content"] == "aaaa"
    assert (
        client.ask(CHAT, HELLO | {"json_schema": {"const": 1}})[1]["choices"][0]["message"]["content"] == "1"
    )
    assert client.ask("/props")[1]["default_generation_settings"]["params"]["samplers"] == [
        "penalties",
        "dry",
        "top_k",
    ]


def test_several_models_sleep_and_a_lone_one_only_if_asked(launch, tmp_path):
    *_, first, second, config = launch(str(write_llama(tmp_path / "other.gguf")))
    assert (first.name, second.name, config.idle_seconds) == ("other.gguf", "tiny.gguf", 300)
    (*_, awake), (_, card, sleepy) = launch(""), launch("--sleep-idle-seconds 5")
    assert (awake.idle_seconds, sleepy.idle_seconds, card.open() is card.open()) == (None, 5, False)
