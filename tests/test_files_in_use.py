"""The one check that keeps an output off an input. Each command's own tests show that it is called."""

import os
import sys
from pathlib import Path

import pytest

from quantkit.errors import ArgumentError
from quantkit.files import check_not_in_use
from tests.commands import run_cli
from tests.convert.checkpoints import write_checkpoint
from tests.tiny_models import write_llama


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
def test_every_name_of_a_file_is_refused():
    for name in ("input", "other"):
        Path(name).write_text("the same")
    os.link("input", "hard")
    os.symlink("input", "soft")
    os.symlink(".", "here")
    used = [Path("input"), Path("planned.gguf")]
    for name in ("input", "hard", "soft", "here/input", "planned.gguf", "here/PLANNED.gguf"):
        with pytest.raises(ArgumentError, match=f"^{name} is a file being read or written"):
            check_not_in_use([Path("new"), Path(name)], used)
    check_not_in_use([Path("new"), Path("other")], used)


def test_the_file_system_says_whether_letter_case_counts():
    Path("input").touch()
    Path("INPUT").touch()
    if len(os.listdir()) == 2:
        check_not_in_use([Path("INPUT")], [Path("input")])
    else:
        with pytest.raises(ArgumentError, match="as input"):
            check_not_in_use([Path("INPUT")], [Path("input")])


def test_dequant_spares_the_checkpoint_that_it_converts():
    write_checkpoint(Path("model"))
    result = run_cli("dequant", "model", "-o", "model/model.safetensors")
    assert (result.exit_code, "being read" in result.stderr) == (1, True)


def test_a_plot_spares_the_text():
    model = write_llama(Path("m.gguf"), layers=1)
    Path("text.svg").write_text("The river rose. " * 40)
    result = run_cli("compare", model, model, "-f", "text.svg", "-c", 16, "--plot", "text.svg")
    assert (result.exit_code, "another name for --plot" in result.stderr) == (1, True)
