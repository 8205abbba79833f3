"""What writers leave behind when they are stopped, killed or run side by side."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import filelock
import pytest

from quantkit.errors import StorageError
from quantkit.files import atomic_path
from tests.format.raw import counting, pack

# The real command, which waits for a line just before the file would take its name.
PAUSED = """
import os, sys
from quantkit.cli import main
os.fsync = lambda file: print("written", flush=True) or sys.stdin.readline()
main()
"""

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send these signals")


@pytest.fixture
def target(tmp_path):
    (tmp_path / "m.gguf").write_bytes(pack([counting("w", 2, 4)]))
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "w [1].npy"


@contextmanager
def paused_writer(target, setup=""):
    model = target.parent.parent / "m.gguf"
    command = [sys.executable, "-c", setup + PAUSED, "dequant", model, "-o", target, "--backend", "reference"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "written\n", process.stderr.read()
            assert len(list(target.parent.glob(".*.partial"))) == 1
            yield process
        finally:
            process.kill()


def write(target, content=b"new"):
    with atomic_path(target) as partial:
        partial.write_bytes(content)


@posix_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_removes_the_partial_file_and_still_ends_the_process(target, name):
    target.write_bytes(b"old")
    with paused_writer(target, f"import signal; signal.signal(signal.{name}, signal.SIG_DFL)") as process:
        process.send_signal(signal.Signals[name])
        assert process.wait(30) == -signal.Signals[name]
        assert "Traceback" not in process.stderr.read()
    assert os.listdir(target.parent) == [target.name]
    assert target.read_bytes() == b"old"


@posix_only
def test_a_hangup_stays_ignored_under_nohup(target):
    with paused_writer(target, "import signal; signal.signal(signal.SIGHUP, signal.SIG_IGN)") as process:
        process.send_signal(signal.SIGHUP)
        process.communicate("\n", timeout=30)
    assert process.returncode == 0
    assert os.listdir(target.parent) == [target.name]


def test_the_next_write_clears_what_a_killed_one_left(target):
    with paused_writer(target):
        pass
    others = [".other.npy.0123abcd.partial", f".{target.name}.notes.partial"]
    for name in others:
        (target.parent / name).touch()
    write(target)
    assert sorted(os.listdir(target.parent)) == sorted([target.name, *others])


def test_a_writer_in_another_process_is_left_alone(target):
    with paused_writer(target) as process:
        write(target)
        write(target)  # the first must not have removed the other's lock
        assert target.read_bytes() == b"new"
        process.communicate("\n", timeout=30)
    assert process.returncode == 0
    assert target.read_bytes().startswith(b"\x93NUMPY")
    assert os.listdir(target.parent) == [target.name]


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_writer_in_the_same_process_is_left_alone(target, has_locks, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("No locks available")

    if not has_locks:
        monkeypatch.setattr(filelock, "FileLock", refuse)
    with atomic_path(target) as partial:
        partial.write_bytes(b"outer")
        write(target)
    assert target.read_bytes() == b"outer"
    assert os.listdir(target.parent) == [target.name]


def test_a_missing_folder_is_not_made(tmp_path):
    with pytest.raises(StorageError, match="folder exists"):
        write(tmp_path / "absent" / "file")
    assert not os.listdir(tmp_path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_what_is_not_a_regular_file_is_never_replaced(target):
    os.mkfifo(target)
    with pytest.raises(StorageError, match="is a device or a pipe"):
        write(target)
    assert target.is_fifo()
    assert list(target.parent.iterdir()) == [target]
