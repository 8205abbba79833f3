import pytest

from quantkit.errors import ArgumentError
from quantkit.format import name_pattern
from quantkit.format.name_pattern import NamePattern

NAMES = ["blk.3.attn_q.weight", "blk.12.ffn_down_exps.weight", "output.weight"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("EXPS", [1]),
        (r"blk\.(\d){1,2}\.", [0, 1]),
        (r"blk\.[[:digit:]]\.", [0]),
        (r"^(?!blk)", [2]),
        (r"\{|output", [2]),
        ("|".join(rf"blk\.\d{{2}}\.(\w+)\.{end}" for end in [*range(200), "weight"]), [1]),
    ],
    ids=range(6),
)
def test_what_matches(pattern, found):
    assert list(filter(NamePattern(pattern, "It").search, NAMES)) == [NAMES[index] for index in found]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(?a)(?u)w", "not a regular expression"),
        ("(?R)", "not a regular expression"),
        ("(" * 2000, "not a regular expression"),
        ("w{e}", "starts no count"),
        ("w{4000000000}", "repeats too much"),
        ("((w{999}){999}){999}", "repeats too much"),
        ("(?x)((w{999}) {999})#\n{999}", "repeats too much"),
        ("(" * 40 + "w" + ")+" * 40, "repeats too much"),
    ],
    ids=range(8),
)
def test_what_cannot_be_compiled_quickly_is_refused(pattern, cause):
    with pytest.raises(ArgumentError, match=f"^It .*{cause}"):
        NamePattern(pattern, "It")


@pytest.mark.parametrize(("length", "count"), [(60, 1), (12, 10**6)], ids=["one-name", "all-together"])
def test_backtracking_is_cut_off(length, count, monkeypatch):
    monkeypatch.setattr(name_pattern, "MAX_CPU_SECONDS", 0.1)
    pattern = NamePattern(r"(.|\w)*(?!)", "It")
    with pytest.raises(ArgumentError, match=r"It takes more than 0\.1 seconds"):
        any(pattern.search(f"{index:0{length}}") for index in range(count))
