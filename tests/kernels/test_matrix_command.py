"""`quantkit matrix`."""

import json
import os
from functools import partial
from operator import truediv

import pytest

from quantkit.cli import matrix
from quantkit.kernels import cells
from quantkit.kernels.backends import Choice
from quantkit.kernels.checks import CHECKS
from tests.commands import run_cli
from tests.gpu import ON_HARDWARE

SOME = ("matrix", "--backend", "cpu", "--type", "q8_0")


def test_the_cpu_passes():
    result = run_cli(*SOME, "--json")
    found = json.loads(result.stdout)["cells"]
    assert {cell["operation"]: cell["error"] for cell in found} == dict.fromkeys(CHECKS.keys() - {"experts"})
    assert (result.exit_code, matrix._OPERATIONS) == (0, tuple(CHECKS))


def test_a_crash_or_a_wrong_cell_is_named_and_the_rest_go_on(monkeypatch):
    works = {"gather": partial(os._exit, 3), "gemv": partial(truediv, 1, 0)}
    monkeypatch.setattr(cells.Cell, "check", property(lambda cell: works.get(cell.operation, int)))
    result = run_cli(*SOME)
    assert result.exit_code == 1
    assert result.stdout.splitlines()[1].split() == ["Q8_0", "ok", "FAILED", "FAILED", "ok"]
    assert "Q8_0 gather of cpu on cpu: It crashed" in result.stdout


@pytest.mark.skipif(ON_HARDWARE, reason="there is a GPU")
def test_a_gpu_is_refused_only_if_it_was_asked_for(monkeypatch):
    monkeypatch.setattr(cells, "run_apart", lambda work: work())
    choices, absent = cells.choices_here(["cpu", "cuda"])
    assert (choices, list(absent)) == ([Choice("cpu")], ["cuda"])
    result = run_cli("matrix", "--backend", "cuda")
    assert (result.exit_code, "NVIDIA" in result.stderr) == (1, True)
