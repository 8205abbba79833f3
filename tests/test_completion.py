"""Shell completion."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from quantkit.sources import listing
from tests.commands import run_cli


@pytest.mark.parametrize(
    ("shell", "words", "wanted"),
    [
        ("bash", "run own", "plain,owner/repo:Q4_0\nplain,owner/repo:Q8_0"),
        ("bash", "run owner/repo : Q4", "plain,Q4_0"),
        ("bash", "run owner/repo :", "plain,Q4_0\nplain,Q8_0"),
        ("bash", "run owner/repo : Q4_0 --mirostat-l", "plain,--mirostat-lr"),
        ("bash", "serve -m ./a", "file,./a"),
        ("zsh", "quantize owner/repo:Q8", "plain\nowner/repo:Q8_0\n_"),
        ("fish", "inspect owner/repo:Q8", "plain,owner/repo:Q8_0"),
    ],
)
def test_models_on_this_machine_are_completed(monkeypatch, shell, words, wanted):
    stored = [listing.Stored(f"owner/repo:{quant}", Path()) for quant in ("Q4_0", "Q8_0")]
    monkeypatch.setattr(listing, "cached_models", lambda: stored)
    place = words.split()[-1] if shell == "fish" else str(len(words.split()))
    env = {"_QUANTKIT_COMPLETE": f"{shell}_complete", "COMP_WORDS": f"quantkit {words}", "COMP_CWORD": place}
    assert run_cli(env=env).stdout.strip() == wanted
    assert f"{shell}_complete" in run_cli("completion", shell).stdout


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("bash"), reason="needs bash 4.4")
def test_bash_runs_the_script(tmp_path):
    (tmp_path / "mine.gguf").touch()
    script = run_cli("completion", "bash").stdout
    script += 'COMP_WORDS=(quantkit run mi); COMP_CWORD=2; _quantkit_completion quantkit; echo "$COMPREPLY"'
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], cwd=tmp_path, env=env, text=True) == "mine.gguf\n"
