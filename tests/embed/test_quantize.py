"""Encoders through the quantizer."""

import pytest

import quantkit
from quantkit.quantizer.importance_files import read_importance
from tests.commands import run_cli
from tests.embed.models import TEXTS, WIDTH, cosines
from tests.embed.oracle import their_results


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(" ".join(TEXTS) * 5)
    return path


def succeed(*arguments):
    result = run_cli(*arguments)
    assert result.exit_code == 0, result.stderr


def test_importance_reaches_every_matrix_of_the_blocks(tiny, text, tmp_path):
    succeed("imatrix", tiny("bert"), "-f", text, "-o", tmp_path / "i.gguf")
    assert len(read_importance(tmp_path / "i.gguf").entries) == 12


@pytest.mark.parametrize(
    ("name", "options"), [("bert", ("--type", "Q4_0")), ("gemma-embedding", ("--target-bpw", 9))]
)
def test_a_calibrated_file_stays_close_and_loads_in_llama_cpp(name, options, tiny, text, tmp_path, llama_cpp):
    output = tmp_path / "q.gguf"
    succeed("quantize", tiny(name), "-o", output, "--calibration", text, "-c", 128, "--chunks", 2, *options)
    got = quantkit.load(output).embed(TEXTS)
    assert cosines(got, quantkit.load(tiny(name)).embed(TEXTS)).min() > 0.95
    assert cosines(got, their_results(llama_cpp, output, TEXTS, WIDTH)).min() > 0.995
