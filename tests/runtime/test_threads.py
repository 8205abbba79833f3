"""One model under several threads, and across a fork."""

import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

import pytest

import quantkit
from quantkit.errors import ContextFullError
from quantkit.runtime.generate import turns
from quantkit.runtime.plan import Plan
from tests.runtime.common import ask

PROMPTS = ["the rain in spain " * 8, "hello there, world " * 8, "a stone and a tree " * 8]
GREEDY = {"temperature": 0, "max_tokens": 40, "draft_max": 0}

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture
def model(tiny):
    return quantkit.load(tiny, threads=2)


@pytest.fixture
def rows(monkeypatch):
    """Of each step."""
    counted, run = [], Plan.run
    monkeypatch.setattr(Plan, "run", lambda plan, step: counted.append(len(step.tokens)) or run(plan, step))
    return counted


@pytest.fixture
def patient(monkeypatch):
    """So that no result depends on how busy the machine is."""
    monkeypatch.setattr(turns, "_PATIENCE_SECONDS", 60.0)


def text(model, prompt):
    return "".join(model.complete(prompt, **GREEDY))


def test_threads_compute_no_token_twice(model, rows, patient):
    alone, barrier = [text(model, prompt) for prompt in PROMPTS], threading.Barrier(len(PROMPTS))
    model.logits([5])
    needed = sum(rows)
    rows.clear()

    def together(prompt):
        barrier.wait()
        return text(model, prompt)

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        assert list(pool.map(together, PROMPTS)) == alone
    assert sum(rows) <= needed + len(PROMPTS)


def test_replies_read_side_by_side_are_seldom_evicted(model, rows, patient):
    alone = [text(model, prompt) for prompt in PROMPTS[:2]]
    rows.clear()
    pairs = zip_longest(*(model.complete(prompt, **GREEDY) for prompt in PROMPTS[:2]), fillvalue="")
    assert ["".join(pieces) for pieces in zip(*pairs, strict=True)] == alone
    assert sum(count > 1 for count in rows) <= 6


def test_a_reply_that_ran_ahead_fails_only_after_its_text(tiny):
    model = quantkit.load(tiny, context=16)
    alone, evicted = [], []
    with pytest.raises(ContextFullError):
        alone.extend(model.complete("the rain", temperature=0))
    with pytest.raises(ContextFullError):
        evicted.extend(
            model.logits([5]).size and piece for piece in model.complete("the rain", temperature=0)
        )
    assert evicted == alone != []


@pytest.mark.parametrize("dropped", [False, True])
def test_a_reply_that_nobody_reads_blocks_no_other_thread(model, monkeypatch, dropped):
    monkeypatch.setattr(turns, "_PATIENCE_SECONDS", 600.0 if dropped else 0.01)
    alone = [text(model, prompt) for prompt in PROMPTS[:2]]
    reply = model.complete(PROMPTS[0], **GREEDY)
    first, others = next(reply), []
    if dropped:
        del reply
    thread = threading.Thread(target=lambda: others.append(text(model, PROMPTS[1])), daemon=True)
    thread.start()
    thread.join(60)
    assert others == alone[1:]
    assert dropped or first + "".join(reply) == alone[0]


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    "stopped_in",
    [
        "quantkit.kernels.cpu.parallel.threads.ThreadPool._wake",
        "quantkit.text.sandbox._Renderer.ask",
        "quantkit.text.tokenizer.Tokenizer.__init__",
    ],
)
def test_a_child_forked_while_another_thread_computes(tiny, model, monkeypatch, stopped_in):
    def work(model):
        return "".join(model.chat(ask("hello"), **GREEDY))

    alone, inside, go_on = work(quantkit.load(tiny, threads=2)), threading.Event(), threading.Event()
    if "Tokenizer" not in stopped_in:
        model.chat(ask("hello"))
    module, kind, method = stopped_in.rsplit(".", 2)
    original = getattr(getattr(sys.modules[module], kind), method)

    def stopping(*arguments):
        if not inside.is_set():
            inside.set()
            go_on.wait()
        return original(*arguments)

    monkeypatch.setattr(stopped_in, stopping)
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(work(model) != alone))
    with ThreadPoolExecutor(1) as pool:
        parents = pool.submit(work, model)
        try:
            assert inside.wait(60)
            child.start()
            child.join(30)
            assert child.exitcode == 0
        finally:
            go_on.set()
            child.kill()
    assert parents.result() == alone


FIRST_USE = """
import os, signal, sys, threading, time, numpy, quantkit
def work():
    return quantkit.dequantize(numpy.zeros((64, 34), "u1"), "Q8_0").any()
threading.Thread(target=work).start()
def is_under_way():
    frames = sys._current_frames().values()
    return sys.argv[1] in sys.modules or any(frame.f_code.co_name == sys.argv[1] for frame in frames)
while not is_under_way() and threading.active_count() > 1:
    time.sleep(0.001)
if not os.fork():
    signal.alarm(30)
    sys.exit(bool(work()))
sys.exit(os.wait()[1] != 0)
"""


@needs_fork
@pytest.mark.parametrize("moment", ["llvmlite", "__call__"], ids=["importing", "compiling"])
def test_a_child_forked_during_the_first_use(tmp_path, moment):
    environment = os.environ | {"QUANTKIT_CACHE": str(tmp_path)}
    subprocess.run([sys.executable, "-c", FIRST_USE, moment], env=environment, check=True, timeout=90)
