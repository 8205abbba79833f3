"""Threads, barriers and job counts."""

import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from quantkit.kernels.cpu.compiler.jit import kernel
from quantkit.kernels.cpu.parallel.program import Program


@kernel("out")
def add_mirrored(job, out, source, count):
    out[job.index] = out[job.index] + source[count[0] - 1 - job.index] + 1


def check_chain(threads, repeats=30):
    """Every stage reads what other threads wrote in the one before. A job lost, doubled or early shows."""
    first, second, unrelated, ones = np.zeros((4, 40), np.int64)
    count, program = np.zeros(1, np.int64), Program(threads)
    for _ in range(10):
        for out, source in [(first, second), (unrelated, ones), (second, first)]:
            program.add(add_mirrored(out, source, count), times=count)
    for jobs in [0, 1, 2, 3, 37] * repeats:
        first[:], second[:], unrelated[:], count[0] = 0, np.arange(40), 0, jobs
        want_first, want_second = first.copy(), second.copy()
        for _ in range(10):
            want_first[:jobs] += want_second[:jobs][::-1] + 1
            want_second[:jobs] += want_first[:jobs][::-1] + 1
        program.run()
        np.testing.assert_array_equal(
            [first, second, unrelated], [want_first, want_second, 10 * (np.arange(40) < jobs)]
        )


@pytest.mark.parametrize("threads", [1, 2, 3, 9])
def test_each_job_runs_once_and_in_order(threads):
    check_chain(threads)


def test_python_threads_share_a_pool():
    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(check_chain, [2, 2, 2])) == [None] * 3


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_forked_child_gets_its_own_threads():
    check_chain(2, repeats=1)
    child = multiprocessing.get_context("fork").Process(target=check_chain, args=(2, 1), daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0


def test_idle_threads_sleep():
    """Between replays they wait in Python, on a lock, and not in native code."""
    check_chain(3, repeats=1)
    followers = [thread.ident for thread in threading.enumerate() if thread.name == "quantkit"]
    assert len(followers) >= 2
    for _ in range(6000):
        if (places := {sys._current_frames()[ident].f_code.co_name for ident in followers}) == {"wait"}:
            break
        time.sleep(0.01)
    assert places == {"wait"}
