"""`quantkit run` and `quantkit bench`."""

import json
import os
import shlex
import subprocess
import sys

import pytest

import quantkit
from quantkit.cli.terminal import printable
from quantkit.runtime.plan import Plan
from tests.commands import run_cli
from tests.runtime.common import ask

GREEDY = ("--temp", 0, "-n", 8)


def shown(pieces):
    return printable("".join(pieces), keep="\n\t") + "\n"


def test_every_sampling_flag_reaches_the_sampler(tiny):
    flags = {
        "temp": 1.5,
        "top-k": 9,
        "top-p": 0.7,
        "min-p": 0.3,
        "repeat-penalty": 3,
        "repeat-last-n": 4,
        "seed": 5,
    }
    options = {name.replace("-", "_").replace("temp", "temperature"): value for name, value in flags.items()}
    arguments = [part for name, value in flags.items() for part in (f"--{name}", value)]
    result = run_cli("run", tiny, "-p", "hi", "--system", "be odd", "-n", 40, *arguments)
    messages = [{"role": "system", "content": "be odd"}, *ask("hi")]
    assert result.stdout == shown(quantkit.load(tiny).chat(messages, max_tokens=40, **options))
    assert "reply: 40 tokens" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_raw_prompt_from_a_file(tmp_path, tiny, encoding):
    (tmp_path / "é prompt.txt").write_bytes("thé\r\nend".encode(encoding))
    result = run_cli("run", tiny, "--raw", "-f", tmp_path / "é prompt.txt", *GREEDY)
    assert result.stdout == shown(quantkit.load(tiny).complete("thé\nend", temperature=0, max_tokens=8))


def test_a_reply_that_fills_the_context_is_shown_and_fails(tiny):
    result = run_cli("run", tiny, "--raw", "-p", "the", "--temp", 0, "-c", 30)
    assert result.exit_code == 1
    assert result.stdout.strip()
    assert "context of 30 tokens is full" in result.stderr.splitlines()[-1]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(("ending", "status"), [("-p hi -n 2 > /dev/full", 1), ("<&-", 2)])
def test_unusable_streams_give_no_traceback(tiny, ending, status):
    command = shlex.join([sys.executable, "-m", "quantkit", "run", str(tiny)])
    done = subprocess.run(f"{command} {ending}", shell=True, stderr=subprocess.PIPE, text=True)
    assert "Traceback" not in done.stderr
    assert done.returncode == status


def test_bench(tiny):
    result = json.loads(run_cli("bench", tiny, "-p", 20, "-n", 3, "-r", 2, "-t", 2, "--json").stdout)
    assert list(result) == ["prompt_tokens_per_s", "decode_tokens_per_s"]
    assert min(result.values()) > 0
    assert run_cli("bench", tiny, "-p", 0, "-n", 2, "--backend", "reference").stdout.startswith(
        "decode: 2 tokens"
    )
    assert run_cli("bench", tiny, "-p", 0, "-n", 0).exit_code == 2


def test_bench_keeps_its_depth_in_the_cache(tiny, monkeypatch):
    steps, run = [], Plan.run
    monkeypatch.setattr(
        Plan, "run", lambda plan, step: steps.append(step.positions.tolist()) or run(plan, step)
    )
    assert run_cli("bench", tiny, "-p", 5, "-n", 2, "-d", 70, "-r", 2, "--rope-scale", 2).exit_code == 0
    assert steps[0] == list(range(70))
    assert [step for step in steps if step[0] >= 70] == [list(range(70, 75))] * 3 + [
        [70],
        [70],
        [71],
        [70],
        [71],
    ]
