import logging
import sys

import pytest

from quantkit.cli import _NOTICES
from quantkit.cli.progress import progress_bar


@pytest.fixture(autouse=True)
def capable_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_bar_shows_only_on_a_terminal_and_leaves_results_on_stdout(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with progress_bar("[bold]name") as advance:
        advance(1, 2)
        print("result")
    out, err = capsys.readouterr()
    assert out == "result\n"
    assert ("[bold]name" in err and "50%" in err) if is_terminal else err == ""


def test_skipped_work_shows_no_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress_bar("name"):
        pass
    assert capsys.readouterr().err == ""


def test_a_notice_is_written_above_the_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress_bar("name") as advance:
        advance(1, 2)
        _NOTICES.emit(logging.makeLogRecord({"msg": "Cached", "levelno": logging.INFO}))
    assert "\x1b[2KCached\n" in capsys.readouterr().err
