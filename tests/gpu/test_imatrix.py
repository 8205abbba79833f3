"""Importance measured on a GPU."""

import pytest

from tests.commands import run_cli
from tests.gpu import ON_HARDWARE
from tests.quantizer.test_imatrix import SIZES, assert_same_files
from tests.quantizer.texts import write_text
from tests.tiny_models import CASES


@pytest.mark.parametrize("name", ["deepseek2-older", "deepseek2"] if ON_HARDWARE else ["deepseek2-older"])
def test_a_gpu_gives_the_references_values(use_gpu, tmp_path, name):
    use_gpu("cuda", None if ON_HARDWARE else 90)
    model, text = CASES[name].write(tmp_path / "m.gguf"), write_text(tmp_path / "text.txt")
    for backend in ("cuda", "reference"):
        options = ("--backend", backend, "-c", 16 if ON_HARDWARE else 3, *SIZES[2:])
        result = run_cli("imatrix", model, "-f", text, "-o", tmp_path / backend, *options)
        assert result.exit_code == 0, result.stderr
    assert_same_files(tmp_path / "cuda", tmp_path / "reference", 2e-2)
