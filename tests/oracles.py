"""With `--require-oracles`, a test that skips fails instead, unless its reason is listed here."""

import re

import pytest

_EXCUSES = [
    # The machine
    "there is (a|no) GPU",
    "too slow to emulate",
    "cannot run the .* kernels of capability",
    "needs (real AMX|AVX2)",
    "QUANTKIT_CPU is .* On this CPU",
    "the GPU emulator needs (Linux on x86-64|a CPU with AVX2)",
    "this file system keeps its files in memory",
    "only root can",
    # What no registry has
    "this (llama.cpp|libggml) is older than",
    "the optional WikiText-2",
]
_TORCH = ["could not import '(torch|transformers)'", "needs Linux and torch"]


def pytest_addoption(parser):
    parser.addoption("--require-oracles", action="store_true", help="fail where a tool or data is missing")
    parser.addoption("--except-torch", action="store_true", help="but torch and transformers may be")


def pytest_configure(config):
    if config.option.require_oracles:
        config.pluginmanager.register(_RequiredOracles(config.option.except_torch))


class _RequiredOracles:
    def __init__(self, except_torch):
        self._excuses = _EXCUSES + (_TORCH if except_torch else [])

    def _judged(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            path, line, reason = report.longrepr
            if not any(re.search(excuse, reason) for excuse in self._excuses):
                report.outcome = "failed"
                report.longrepr = (
                    f"{reason} ({path}:{line})\n--require-oracles forbids this. Install what is missing, "
                    "or if nobody can, list the reason in tests/oracles.py."
                )
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self):
        return self._judged((yield))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self):
        return self._judged((yield))
