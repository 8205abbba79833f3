import pytest

from quantkit.format import open_gguf
from tests.commands import run_cli
from tests.convert.checkpoints import write_checkpoint


@pytest.fixture
def folder(tmp_path):
    """A checkpoint that a test may change."""
    path = tmp_path / "modèle de test"
    write_checkpoint(path)
    return path


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def convert(tmp_path):
    """`convert(model, type)` is the opened result of the command, with its messages as `.stderr`."""

    def run(model, type_name="F32"):
        target = tmp_path / f"out {len(list(tmp_path.iterdir()))}.gguf"
        result = run_cli("convert", model, "-o", target, "--type", type_name)
        assert (result.exit_code, result.stdout) == (0, ""), result.stderr
        file = open_gguf(target)
        file.stderr = result.stderr
        return file

    return run


@pytest.fixture
def refusal(tmp_path):
    """`refusal(model)` is the one line with which the command fails, having started no work."""

    def run(model, *options):
        out = tmp_path / "refused"
        out.mkdir(exist_ok=True)
        result = run_cli("convert", model, "-o", out / "out.gguf", *options)
        assert (result.exit_code, result.stdout, list(out.iterdir())) == (1, "", [])
        (line,) = result.stderr.splitlines()
        return line

    return run
