"""An output that replaces another is open to the same people, also while it is being written."""

import os
import sys

import pytest

from quantkit.files import atomic_path
from tests.commands import run_cli
from tests.tiny_models import write_llama

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400, 0o666, None])
def test_the_mode_is_kept_from_the_first_byte(tmp_path, mode):
    target = tmp_path / "out"
    if mode:
        target.touch()
        target.chmod(mode)
    with atomic_path(target) as partial:
        partial.write_text("new")
        assert mode_of(partial) == (mode or 0o644) | 0o600
    assert (mode_of(target), target.read_text()) == (mode or 0o644, "new")


def test_owner_and_group_are_kept_or_else_the_new_group_gains_nothing(tmp_path, monkeypatch):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    (target := tmp_path / "out").touch(0o640)
    os.chown(target, 1234, 5678)
    with atomic_path(target) as partial:
        partial.write_text("new")
    assert (target.stat().st_uid, target.stat().st_gid, mode_of(target)) == (1234, 5678, 0o640)
    monkeypatch.setattr(os, "chown", lambda *_: None)
    with atomic_path(target) as partial:
        partial.write_text("newer")
    assert mode_of(target) == 0o600


@pytest.mark.parametrize(
    ("command", "name", "earlier", "options"),
    [
        ("dequant", "m.safetensors", [], []),
        ("quantize", "m.gguf", ["--type", "F16"], ["--type", "F16"]),
        ("edit", "m.gguf", ["--shard-size", "2MB"], ["--shard-size", "2MB"]),
        ("edit", "m.gguf", ["--shard-size", "2MB"], ["--shard-size", "1MB"]),
        ("edit", "m.gguf", ["--set", "general.name=x"], ["--shard-size", "2MB"]),
    ],
)
def test_a_private_output_stays_private_in_any_number_of_shards(tmp_path, command, name, earlier, options):
    (out := tmp_path / "out").mkdir()
    arguments = command, write_llama(tmp_path / "source.gguf"), "-o", out / name
    assert run_cli(*arguments, *earlier).exit_code == 0
    for path in out.iterdir():
        path.chmod(0o600)
    assert run_cli(*arguments, *options).exit_code == 0
    assert {mode_of(path) for path in out.iterdir()} == {0o600}
