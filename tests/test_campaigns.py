"""A short, seeded pass of each campaign in fuzz/. docs/robustness.md has the long ones."""

import os
import re
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given, settings

from fuzz.seeds import SEEDS
from fuzz.strategies import STRATEGIES
from fuzz.targets import TARGETS
from quantkit import Error
from quantkit.format import name_pattern
from tests.llama_cpp import CHECKOUT


@pytest.mark.parametrize("name", SEEDS)
def test_the_seeds_are_valid_input(name, tmp_path_factory):
    for data in SEEDS[name]:
        TARGETS[name](data, tmp_path_factory.mktemp("seed"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", STRATEGIES)
def test_wrong_values_are_refused_or_usable(name, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(name_pattern, "MAX_CPU_SECONDS", 0.1)

    @settings(max_examples=60)
    @given(STRATEGIES[name]())
    def check(data):
        with suppress(Error):
            TARGETS[name](data, tmp_path_factory.mktemp("input"))

    check()


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
@pytest.mark.parametrize(
    ("scenarios", "every"),
    [("quantize", 1), ("convert compile", 9), ("download-gguf download-checkpoint", 45)],
)
def test_a_kill_leaves_nothing_that_is_trusted(scenarios, every):
    command = [sys.executable, "-m", "fuzz.kills", *scenarios.split(), f"--every={every}", "--random=0"]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"(\S+): [1-9]\d* kills at changes", done.stdout) == scenarios.split()
