import re
import subprocess
import sys

import pytest

from tests.llama_cpp import CHECKOUT

FILES = {
    "test_module.py": "pytest.importorskip('absent_oracle')",
    "test_torch.py": "pytest.skip('needs Linux and torch', allow_module_level=True)",
    "test_cases.py": """
@pytest.fixture(scope="session")
def oracle(): pytest.skip("llama.cpp is missing")
def test_fixture(oracle): pass
@pytest.mark.skipif(True, reason="needs g++")
def test_mark(): pass
def test_body(): pytest.skip("needs chromium")
def test_hardware(): pytest.skip("there is no GPU")
""",
}
MISSING = {
    "test_module.py",
    "test_cases.py::test_fixture",
    "test_cases.py::test_mark",
    "test_cases.py::test_body",
}


@pytest.mark.parametrize(
    ("options", "failing"),
    [
        ([], set()),
        (["--require-oracles"], {*MISSING, "test_torch.py"}),
        (["--require-oracles", "--except-torch"], MISSING),
    ],
)
def test_a_missing_oracle_fails_where_it_is_required(options, failing, tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(f"import pytest\n{text}", "utf-8")
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    command = [sys.executable, "-m", "pytest", "-p", "tests.oracles", "--continue-on-collection-errors"]
    done = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert set(re.findall(r"^(?:FAILED|ERROR) (\S+)", done.stdout, re.M)) == failing
    assert done.returncode == bool(failing), done.stdout + done.stderr
