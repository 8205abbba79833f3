"""Real processes on loopback."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

import numpy as np
import pytest

import quantkit
from quantkit.runtime.distributed.ranks import gpu_hops
from tests.commands import run_cli
from tests.llama_cpp import CHECKOUT
from tests.pipeline.rank import OPTIONS, TOKENS, reply
from tests.pipeline.resuming_rank import resumed
from tests.tiny_mixtures import MIXTURES
from tests.tiny_models import CASES

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not find_spec("torch"), reason="needs Linux and torch"
)
CONTEXT, LAYERS, DEADLINE = 1024, 6, 300
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    return {
        name: CASES[name].but({"block_count": LAYERS}).write(folder / f"{name}.gguf", types="Q8_0")
        for name in ("llama", "granitemoe")
    }


@contextmanager
def started(path, folder, contexts, program="rank", **environment):
    """With no torchrun above them, which would end the others when one dies: as on separate machines."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": str(len(contexts))}
    with ExitStack() as stack:
        ranks = []
        for rank, context in enumerate(contexts):
            command = [
                sys.executable,
                "-m",
                f"tests.pipeline.{program}",
                *map(str, (path, folder, rank, context)),
            ]
            env = os.environ | LOOPBACK | shared | environment | {"RANK": str(rank)}
            ranks.append(stack.enter_context(subprocess.Popen(command, env=env, cwd=CHECKOUT, **PIPES)))
            stack.callback(ranks[-1].kill)
        yield ranks


@contextmanager
def checked_pipeline(path, folder, count, **environment):
    """Its logits are one process's, and each rank has read only its share of the weights."""
    model = quantkit.load(path, context=CONTEXT, **OPTIONS)
    logits, text = model.logits(TOKENS), reply(model)
    with started(path, folder, [CONTEXT] * count, **environment) as ranks:
        assert ranks[0].stdout.readline() == "ready\n", ranks[0].stderr.read()
        results = np.load(folder / "results.npz")
        np.testing.assert_array_equal(results["logits"], logits)
        np.testing.assert_array_equal(results["copied"], logits[10])
        assert results["reply"] == text
        tensors = quantkit.open(path).tensors
        read = [set((folder / f"read-{rank}.txt").read_text().split()) for rank in range(count)]
        assert sorted(name for names in read for name in names) == sorted(tensors)
        sizes = np.array([sum(tensors[name].nbytes for name in names) for names in read])
        np.testing.assert_allclose(sizes / sizes.sum(), 1 / count, atol=0.05)
        yield ranks


def ending(rank):
    _, errors = rank.communicate("\n", timeout=DEADLINE)
    return rank.returncode, "".join(line for line in errors.splitlines() if "Error: " in line)


def test_two_ranks_of_a_dense_model_end_together(models, tmp_path):
    with checked_pipeline(models["llama"], tmp_path, 2) as ranks:
        assert list(map(ending, ranks)) == [(0, "")] * 2


def test_ranks_of_a_hybrid_resume_from_their_snapshots(tmp_path):
    """The first and the last have no attention."""
    path = (
        CASES["qwen35"]
        .but({"block_count": 3, "context_length": CONTEXT})
        .write(tmp_path / "m.gguf", types="Q8_0")
    )
    model = quantkit.load(path, context=CONTEXT, **OPTIONS)
    with started(path, tmp_path, [CONTEXT] * 3) as ranks:
        assert ranks[0].stdout.readline() == "ready\n", ranks[0].stderr.read()
        results = np.load(tmp_path / "results.npz")
        np.testing.assert_array_equal(results["logits"], logits := model.logits(TOKENS))
        np.testing.assert_array_equal(results["copied"], logits[10])
        assert results["reply"] == results["again"] == reply(model)
        assert "more from the cache" in str(results["statistics"])
        assert list(map(ending, ranks)) == [(0, "")] * 3


def test_ranks_choose_a_context_and_keep_windows_state_and_prefixes(tmp_path):
    path = MIXTURES["deepseek4"].but({"context_length": 5000}).write(tmp_path / "m.gguf", types="Q8_0")
    whole = quantkit.load(path, swa_full=True, prompt_cache=tmp_path / "alone", **OPTIONS)
    with started(path, tmp_path, [None] * 2, "resuming_rank") as ranks:
        assert list(map(ending, ranks)) == [(0, "")] * 2
    results, (_, logits) = np.load(tmp_path / "results.npz"), resumed(whole)
    assert (results["context"], results["reused"].tolist()) == (5000, [0, 128, 896])
    np.testing.assert_array_equal(results["logits"], logits)
    np.testing.assert_array_equal(logits[0], logits[2])


def test_three_ranks_of_experts_name_the_one_that_was_killed(models, tmp_path):
    with checked_pipeline(models["granitemoe"], tmp_path, 3) as (first, middle, last):
        middle.kill()
        for status, error in map(ending, (first, last)):
            assert status == 1
            assert error.startswith("RankError: Rank 1 has ended")


def test_three_ranks_of_a_dense_model_name_the_one_that_froze(models, tmp_path):
    """A machine that loses power closes no connection."""
    with checked_pipeline(models["llama"], tmp_path, 3, QUANTKIT_RANK_TIMEOUT="8") as (*others, last):
        last.send_signal(signal.SIGSTOP)
        for status, error in map(ending, others):
            assert status == 1
            assert error.startswith("RankError: Rank 2 has ")


def test_a_rank_of_experts_does_not_outlive_the_first(models, tmp_path):
    with checked_pipeline(models["granitemoe"], tmp_path, 2) as (first, last):
        first.kill()
        status, error = ending(last)
        assert status == 1
        assert error.startswith(("RankError: Rank 0 has ended", "RankError: The first machine"))


def test_ranks_that_disagree_are_refused(models, tmp_path):
    with started(models["llama"], tmp_path, [CONTEXT, CONTEXT // 2]) as ranks:
        endings = list(map(ending, ranks))
    assert [status for status, _ in endings] == [1, 1]
    assert any("Ranks 0 and 1 differ in the context (-c)" in error for _, error in endings)


def test_torchrun_gives_the_reply_of_one_process(models):
    arguments = ["run", str(models["llama"]), "-p", "Hello", "--temp", "0", "-n", "8", "-t", "1"]
    torchrun = "torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, "-m", *torchrun.split(), "--local-addr", "127.0.0.1", "-m", "quantkit"]
    done = subprocess.run(
        [*command, *arguments, "--rank-split", "1,2"], env=os.environ | LOOPBACK, timeout=DEADLINE, **PIPES
    )
    assert (done.returncode, done.stdout) == (0, run_cli(*arguments).stdout), done.stderr
    assert "has layers 0-1." in done.stderr
    assert "has layers 2-5." in done.stderr


def test_a_pipeline_without_torchrun_is_refused(models, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(quantkit.Error, match="Start every one with torchrun"):
        quantkit.load(models["llama"], pipeline=True)
    with pytest.raises(quantkit.Error, match=r"--rank-split.*torchrun"):
        quantkit.load(models["llama"], rank_split=[1, 1])


def test_nccl_joins_only_two_different_gpus():
    ends = [("a", None, 0), ("a", 1, 1), ("a", 1, 1), ("b", 1, None), ("c", 0, 0)]
    assert gpu_hops(ends) == [(0, 1), (2, 3)]
