"""The chat of `quantkit run`: its commands, its keys, and the options that it shares with the server."""

import io
import json
import os
import re
import select
import signal
import subprocess
import sys

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

from quantkit.cli import keyboard
from quantkit.runtime.plan import Plan
from quantkit.serve.service import Service
from tests.commands import run_cli
from tests.serve.common import AGENTIC, dictate
from tests.tiny_models import write_llama

QUICK = ("--temp", 0, "-n", 20, "--backend", "reference")


class Keys(io.BytesIO):
    def isatty(self):
        return True


@pytest.fixture
def chats(monkeypatch):
    """The contents of each conversation that was to be answered."""
    seen, chat = [], Service.chat

    def spy(service, body):
        if body.messages[-1].content != [""]:
            seen.append([message.content[0] for message in body.messages])
        return chat(service, body)

    monkeypatch.setattr(Service, "chat", spy)
    return seen


@pytest.fixture
def typed(monkeypatch, tiny, tmp_path):
    """`typed(*messages)` chats as if at a terminal. `answers` are for its questions."""
    monkeypatch.chdir(tmp_path)

    def chat(*messages, flags=(), answers=b""):
        monkeypatch.setattr(keyboard, "typed_messages", lambda *_, **__: (one for one in messages))
        result = run_cli("run", tiny, *QUICK, *flags, input=Keys(answers))
        assert result.exit_code == 0, result.stderr
        return result

    return chat


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_input_is_one_message_to_a_line(tiny, chats, monkeypatch, encoding):
    dictate(monkeypatch, tiny, "ok")
    lines = "oné\r\n\r\ntwo\\\r\nlines\r\n/Clear\r\n/tmp is full\r\n/clear\n//bye\n/exit\r\nnever\r\n"
    result = run_cli("run", tiny, "--system", "sys", *QUICK, input=lines.encode(encoding))
    assert chats == [
        ["sys", "oné"],
        ["sys", "oné", "ok", "two\nlines"],
        ["sys", "/tmp is full"],
        ["sys", "/bye"],
    ]
    assert (result.exit_code, result.stdout) == (0, "ok\n" * 4)
    assert "from the cache" in result.stderr
    assert run_cli("run", tiny, *QUICK, input="/set temp -1\nhi\n").exit_code == 2


def test_commands_never_reach_the_model(typed, chats, monkeypatch, tiny):
    dictate(monkeypatch, tiny, "a", "b", "c")
    messages = (
        "/retry",
        "/hlep",
        "/?",
        "/clear it",
        "/system be odd",
        "/usr/bin?",
        "/retry",
        '/system ""',
        "//help",
    )
    result = typed(*messages, "/bye", "never")
    assert chats == [["be odd", "/usr/bin?"], ["be odd", "/usr/bin?"], ["/usr/bin?", "b", "/help"]]
    assert all(
        words in result.stderr
        for words in ("nothing to answer", "mean /help?", "/load FILE", "takes nothing")
    )


def test_set_takes_and_refuses_what_the_flags_do(typed, tiny):
    flags = "--grammar", "root ::= [a-f]+", "--repeat-penalty", 9
    wanted = run_cli("run", "-m", tiny, "hi", "there", *QUICK, *flags).stdout
    assert re.fullmatch("[a-f]+\n", wanted)
    good = (
        "/set grammar root ::= [a-f]+",
        "/set parameter repeat_penalty 9",
        "/set stop a b",
        "/set stop default",
    )
    bad = {
        "/set temp nan": "not a finite number",
        "/set top-k": "needs a value",
        "/set num_ctx 9": "at the start",
        "/set grammar root ::= nothing": "lacks the rule",
        "/set json-schema {}": "not both",
        "/set logit-bias 99999+1": "Use ids from",
        "/set grammar-file absent": "Cannot read absent",
    }
    result = typed(*good, *bad, "/set", "hi there")
    assert result.stdout == wanted
    assert [words for words in (*bad.values(), "repeat-penalty 9") if words not in result.stderr] == []


def test_the_servers_options_work_in_run(tiny, monkeypatch):
    def reply(*flags):
        return run_cli("run", tiny, "hi", "--backend", "reference", "-ngl", 99, "-n", 60, *flags)

    assert json.loads(reply("-j", '{"enum": ["yes", "no"]}').stdout) in ("yes", "no")
    dictate(monkeypatch, tiny, "<think>hm\x1b[2J</think>one\x1b]0;x\x07 two")
    thinking = "--chat-template", AGENTIC
    result = reply(*thinking, "--stop", " two")
    assert result.stdout == "one\\x1b]0;x\\x07\n"
    assert "[thinking]\nhm\\x1b[2J\n[end of thinking]\n" in result.stderr
    assert "has no GPU to use" in result.stderr
    assert reply(*thinking, "--reasoning-format", "none").stdout.startswith("<think>hm")
    assert "never reads odd" in reply("--chat-template-kwargs", '{"odd": 1}').stderr
    assert reply("-p", "again").exit_code == reply("--raw", *thinking).exit_code == 2


def test_save_and_load(typed, chats, monkeypatch, tiny, tmp_path):
    dictate(monkeypatch, tiny, "<think>hm</think>é")
    (notes := tmp_path / "notes").write_text("mine")
    flags = "--system", "sys", "--chat-template", AGENTIC
    typed("a", "/save my chat", "b", "/save my chat", "/save notes", "/save .", flags=flags, answers=b"\n")
    assert notes.read_text() == "mine"
    text = (saved := tmp_path / "my chat").read_text("utf-8")
    assert json.loads(text)["messages"][4] == {"role": "assistant", "content": "é", "reasoning_content": "hm"}
    assert sys.platform == "win32" or saved.stat().st_mode & 0o777 == 0o600
    saved.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    bad = ["", "[]", "7", '{"messages": [{"role": "cat"}]}', "[" * 99999]
    for number, content in enumerate(bad):
        (tmp_path / str(number)).write_text(content)
    loads = [f"/load {name}" for name in ("'my chat'", *range(len(bad)), tiny, "absent", ".")]
    result = typed(*loads, "c", "/save notes", answers=b"y\n")
    assert result.stderr.count("is not a chat") == len(bad)
    assert chats[-1] == ["sys", "a", "é", "b", "é", "c"]
    assert len(json.loads(notes.read_bytes())["messages"]) == 7
    assert "exists" in run_cli("run", tiny, *QUICK, "-sys", "s", input="/save notes\ny\n").stderr


def test_a_full_context_offers_a_way_on(typed, chats, monkeypatch, tiny):
    dictate(monkeypatch, tiny, "ok")
    first, second = "x" * 40, "y" * 40
    result = typed("z" * 200, first, second, "/trim", "/retry", flags=("-c", 100))
    assert re.search(r"(?s)the context holds 100.*Shorten it, or use a larger.*/trim forgets", result.stderr)
    assert chats[-2:] == [[first, "ok", second], [second]]
    assert result.stdout == "ok\nok\n"


def test_ctrl_c_within_a_step_loses_nothing(typed, monkeypatch):
    wanted, run, steps = typed("a", "b").stdout, Plan.run, iter(range(1000))

    def interrupted(plan, step):
        if next(steps) in (0, 4):  # in the prompt, and then in the reply
            raise KeyboardInterrupt
        return run(plan, step)

    monkeypatch.setattr(Plan, "run", interrupted)
    result = typed("a", "/retry", "/retry", "b")
    assert result.stderr.count("[stopped]") == 2
    assert result.stdout.endswith(wanted)


def paste(text):
    return f"\x1b[200~{text}\x1b[201~"


@pytest.mark.parametrize(
    ("keys", "messages"),
    [
        ([paste("a\r\n\tb\rc") + "\r"], ["a\n\tb\nc"]),
        ([paste("/clear\rit") + "\r", paste("/etc/hosts") + "\r"], ["//clear\nit", "/etc/hosts"]),
        (["/system " + paste("/a\rb") + "\r"], ["/system /a\nb"]),
        (["/tmp\r\tb\r"], ["//tmp\n\tb"]),
        (["a\\\rb\x1b\rc\r"], ["a\nb\nc"]),
        (['"""\r/bye\r"""\r'], ["//bye"]),
        (["draft\x03\x03a\r", "\x03\x03never\r"], ["a", None]),
    ],
    ids=["paste", "pasted-slash", "pasted-argument", "unmarked-paste", "new-lines", "quotes", "ctrl-c"],
)
def test_keys(keys, messages):
    with create_pipe_input() as pipe, create_app_session(input=pipe):
        read, got = keyboard.typed_messages([], remembers=False), []
        for each in keys:
            pipe.send_text(each)
            got.append(next(read, None))
        read.close()
    assert got == messages


class Terminal:
    """`quantkit run` on a pseudo-terminal."""

    def __init__(self, *arguments):
        self._end, line = os.openpty()
        command = [sys.executable, "-m", "quantkit", "run", *map(str, arguments)]
        # A shell's background job ignores Ctrl-C, and would hand that on.
        inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.process = subprocess.Popen(command, stdin=line, stdout=line, stderr=line)
        signal.signal(signal.SIGINT, inherited)
        os.close(line)

    def type(self, text):
        """Once it is at the prompt, which turns bracketed paste on."""
        seen = self.read_until("\x1b[?2004h")
        self.press(text)
        return seen

    def press(self, text):
        os.write(self._end, text.encode())

    def read_until(self, text):
        seen = b""
        while not seen.endswith(text.encode()):
            assert select.select([self._end], [], [], 120)[0], seen
            seen += os.read(self._end, 1)
        return seen.decode(errors="replace")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a pseudo-terminal, and XDG's folders")
def test_at_a_real_terminal(tmp_path, monkeypatch, request):
    for name, value in {"XDG_STATE_HOME": tmp_path, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": 1}.items():
        monkeypatch.setenv(name, str(value))
    model = write_llama(tmp_path / "m.gguf", context_length=1 << 14)
    chat = Terminal(model, "--backend", "reference", "--grammar", 'root ::= "q"{5000}')
    request.addfinalizer(chat.process.kill)
    chat.type(paste("/one\rtwo\rthree") + "\r")
    chat.read_until("qqq")
    chat.process.send_signal(signal.SIGINT)
    assert "[stopped]" in chat.type(f"/save {tmp_path}/chat.json\r")
    chat.type("/by\t")
    chat.read_until("e")
    chat.press("\r")
    chat.read_until("\x1b[?2004l")
    assert chat.process.wait(60) == 0
    asked, answer = json.loads((tmp_path / "chat.json").read_bytes())["messages"]
    assert (asked["content"], set(answer["content"])) == ("/one\ntwo\nthree", {"q"})

    history = tmp_path / "quantkit" / "history"
    assert history.stat().st_mode & 0o777 == 0o600
    assert list(keyboard._history().load_history_strings())[-1] == "//one\ntwo\nthree"
    stored = history.read_bytes()
    with create_pipe_input() as pipe, create_app_session(input=pipe):
        pipe.send_text("secret\r")
        read = keyboard.typed_messages([], remembers=False)
        assert next(read) == "secret"
        read.close()
    assert history.read_bytes() == stored
