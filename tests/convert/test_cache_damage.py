"""Cached models whose bytes have changed."""

import json
import os

import pytest

from quantkit.sources import cache as model_cache
from quantkit.sources.resolve import resolve_model
from tests.commands import run_cli

A_WEIGHT = -1000


@pytest.fixture
def cached(cache, folder):
    return resolve_model(folder)


def flip(path, offset, *, unseen=False):
    """`unseen` is as a failing disk would do it: with no new time."""
    time, data = path.stat().st_mtime_ns, bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(time, time if unseen else time + 60 * 10**9))


def without_checksums(cached):
    record = json.loads((path := cached.with_name("entry.json")).read_text())
    del record["checksums"]
    path.write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("place", "unseen", "has_checksums"),
    [
        ("a value", True, True),
        ("a weight", False, True),
        ("the magic", True, False),
        ("the tensor count", False, False),
    ],
)
def test_a_damaged_entry_is_made_again(cached, folder, place, unseen, has_checksums):
    whole = cached.read_bytes()
    offsets = {"a value": whole.index(b"llama"), "a weight": A_WEIGHT, "the magic": 0, "the tensor count": 15}
    if not has_checksums:
        without_checksums(cached)
    flip(cached, offsets[place], unseen=unseen)
    result = run_cli("inspect", folder)
    assert result.exit_code == 0
    assert "is damaged, so it is made again" in result.stderr
    assert cached.read_bytes() == whole


@pytest.mark.parametrize("unseen", [False, True])
@pytest.mark.parametrize("by_path", [False, True])
def test_check_reports_changed_weights_and_the_next_use_repairs_them(cached, folder, unseen, by_path):
    whole, model = cached.read_bytes(), cached if by_path else folder
    assert run_cli("inspect", model, "--check").exit_code == 0
    flip(cached, A_WEIGHT, unseen=unseen)
    result = run_cli("inspect", model, "--check")
    assert result.exit_code == 1
    assert "its bytes have changed since it was cached" in result.stderr
    assert resolve_model(folder).read_bytes() == whole


def test_an_entry_without_checksums_is_used(cached, folder):
    without_checksums(cached)
    before = cached.stat().st_mtime_ns
    result = run_cli("inspect", folder, "--check")
    assert (result.exit_code, cached.stat().st_mtime_ns) == (0, before)
    assert "without checksums" in result.stderr


def test_a_touched_entry_is_kept_and_read_only_once(cached, folder, monkeypatch):
    later = cached.stat().st_mtime_ns + 60 * 10**9
    os.utime(cached, ns=(later, later))
    sizes, crc32 = [], model_cache.crc32
    monkeypatch.setattr(model_cache, "crc32", lambda path, size: sizes.append(size) or crc32(path, size))
    assert resolve_model(folder) == resolve_model(folder) == cached
    assert (cached.stat().st_mtime_ns, sizes.count(cached.stat().st_size)) == (later, 1)
