"""Runs `quantkit quantize`, for a result or for a refusal that leaves nothing behind."""

from tests.commands import run_cli


def quantize(model, out, *options):
    result = run_cli("quantize", model, "-o", out, *options)
    assert result.exit_code == 0, result.stderr
    return result


def refusal(model, out, *options, status=1):
    before = set(out.parent.iterdir())
    result = run_cli("quantize", model, "-o", out, *options)
    assert (result.exit_code, result.stdout, set(out.parent.iterdir())) == (status, "", before)
    return result.stderr.splitlines()[-1]
