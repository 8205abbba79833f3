"""The pool on made-up machines of many cores."""

import os
import random
import sys
from collections import Counter

import numpy as np
import pytest

import quantkit
from quantkit import graph
from quantkit.kernels.cpu.parallel import placement, program, threads, topology
from quantkit.kernels.cpu.parallel.program import Program
from quantkit.kernels.cpu.parallel.seating import SeatField, seating
from quantkit.reference import formulas
from quantkit.runtime.devices.cpu.device import CpuDevice
from quantkit.runtime.devices.device import Capacity
from tests.kernels.test_replay import add_mirrored, check_chain
from tests.pool.lockstep import Lockstep
from tests.runtime.test_cpu_nodes import ROUTERS, experts_of, normal, on_both, runner, step_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="topology comes from sysfs")

HYBRID = {"cpu_atom/cpus": "8-23"}


def run_chain(pool, monkeypatch, jobs):
    """A phase for each number of jobs, which reads what the one before wrote."""
    monkeypatch.setattr(program, "thread_pool", lambda count: pool)
    got, want, stages = np.zeros((2, max(jobs)), np.int64), np.zeros((2, max(jobs)), np.int64), Program(0)
    for index, count in enumerate(jobs):
        out, source = index % 2, 1 - index % 2
        stages.add(add_mirrored(got[out], got[source], np.array([count])), count)
        want[out, :count] += want[source, :count][::-1] + 1
    stages.run()
    np.testing.assert_array_equal(got, want)
    ended = [stage for _, stage, _ in pool.jobs]
    assert ended == sorted(ended)
    pool.jobs.clear()


def test_the_shared_lines_of_a_stage_do_not_grow_with_the_threads(pretend, monkeypatch):
    most = {}
    for count in (32, 128):
        pretend([[8] * (count // 16)] * 2)
        pool, jobs = Lockstep(count), 3 * count + 5
        run_chain(pool, monkeypatch, [jobs] * 3)
        lines = [len(pool.touched[jobs, thread]) for thread in range(count)]  # of the second stage
        writers = [len(own) for (phase, _), own in pool.writers.items() if phase == jobs]
        assert min(lines) >= 3
        assert max(writers) <= 16
        most[count] = max(lines)
    assert most[128] <= most[32] <= 14


def test_a_stage_of_one_job_costs_no_barrier(pretend, monkeypatch):
    pretend([[8, 8]])
    pool = Lockstep(16)
    run_chain(pool, monkeypatch, [40, 1, 1, 40])
    assert {phase for phase, _ in pool.touched} == {0, 42, 82}


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [[[3]], [[5, 4], [3]]], ids=str)
def test_threads_that_are_absent_or_taken_off_their_cores(pretend, monkeypatch, nodes):
    pretend(nodes)
    monkeypatch.setattr(threads, "_SPINS_BEFORE_YIELDING", 5)
    count, rng = sum(map(sum, nodes)), random.Random(0)
    for absent in [range(1, count), range(count // 2, count), (), ()]:
        pool = Lockstep(count, absent, lambda thread: rng.choice([0] * 20 + [60]))
        for jobs in ([29, 1, 2, 0, 13, 1], [1, 3], [2, 2, 1]):
            run_chain(pool, monkeypatch, jobs)


def test_a_leader_that_is_late_to_its_own_table(pretend, monkeypatch):
    pretend([[3]])
    for late_turn in range(2, 8):
        turns = Counter()

        def pause(thread, turns=turns, late_turn=late_turn):
            turns[thread] += 1
            return 200 * (not thread and turns[0] == late_turn)

        run_chain(Lockstep(3, pause=pause), monkeypatch, [5, 5])


@pytest.mark.parametrize("nodes", [None, [[8] * 8] * 2], ids=["this machine", "two nodes"])
def test_the_same_bits_at_128_threads(pretend, monkeypatch, tiny, nodes):
    def logits(count):
        model, tokens = quantkit.load(tiny, threads=count), list(range(3, 43))
        return np.concatenate([model.logits(tokens), model.logits([*tokens, 7])[-1:]])

    def routed(count):
        weights, node = experts_of(ROUTERS["softmax"], 256, 256, ("IQ4_NL", "Q4_0", "F32"))
        run = runner(CpuDevice(weights, Capacity(4), count), node)
        return np.concatenate([run(step_of(rows), *normal(rows, 256, 33)) for rows in (1, 19)])

    if nodes:
        pretend(nodes)
    monkeypatch.setattr(threads, "usable_cpus", lambda: 2)  # so that they spin little
    for results in (logits, routed):
        np.testing.assert_array_equal(results(128), results(1))


@pytest.mark.parametrize("rows", [1, 9])
def test_each_tile_is_first_touched_by_the_node_that_reads_it(pretend, monkeypatch, rows):
    pretend([[4], [2]])
    weights, experts = experts_of(ROUTERS["softmax"], 256, 256, ("IQ4_NL", "Q4_0", "F32"))
    node, touches, touch = (
        graph.Matmul(288, experts, weights.add("dense", 288, 256, "Q4_0")),
        [],
        placement._touch,
    )

    def noted(run):
        touches.append((run.ctypes.data, run.size, min(os.sched_getaffinity(0)) // 4, run.any()))
        touch(run)

    monkeypatch.setattr(placement, "_touch", noted)
    run, pool, programs = runner(CpuDevice(weights, Capacity(4), 6), node), Lockstep(6), []
    monkeypatch.setattr(program, "thread_pool", lambda count: pool)
    monkeypatch.setattr(Program, "run", lambda self, *_, run=Program.run: programs.append(self) or run(self))
    run(step_of(rows), *normal(rows, 256, 33))
    assert not any(was_written for *_, was_written in touches)
    read = Counter()
    for thread, index, job in pool.jobs:
        if (stage := programs[0]._stages[index]).weights is not None:
            (batches,) = (array for array in stage.call.arrays if array.shape[1:] == (3,))
            tiles = np.split(stage.weights[batches[job // stage.jobs, 0]], stage.jobs)[job % stage.jobs]
            first, reader = tiles.ctypes.data, min(seating(6).cpus[thread]) // 4
            assert [by for at, size, by, _ in touches if at <= first <= at + size - tiles.size] == [reader]
            read[index, reader] += 1
    assert len(read) == 4 * 2


@pytest.mark.parametrize(
    ("machine", "count", "sizes"),
    [
        pytest.param({"nodes": [[8, 8]] * 2, "siblings": 2}, 32, {16}, id="every core: by cache"),
        pytest.param({"nodes": [[8, 8]] * 2, "siblings": 2}, 64, {16}, id="every CPU: by cache"),
        pytest.param({"nodes": [[8, 8]] * 2}, 20, {16}, id="most cores: by node"),
        pytest.param({"nodes": [[8, 8]] * 2}, 8, {0}, id="few cores"),
        pytest.param({"nodes": [[8, 8]] * 2}, 33, {0}, id="too many threads"),
        pytest.param({"nodes": [[8, 8]]}, 15, {0}, id="fewer threads than cores"),
        pytest.param({"nodes": [[1, 1]]}, 2, {0}, id="a small machine"),
        pytest.param({"nodes": [[8, 8]] * 2, "mask": range(16)}, 16, {0}, id="masked to one node"),
        pytest.param({"nodes": [[8, 8]] * 2, "mask": range(4, 28)}, 24, {12}, id="masked across nodes"),
        pytest.param({"nodes": [[24]], "files": HYBRID}, 24, {8, 16}, id="two kinds of core"),
    ],
)
def test_threads_are_bound_only_where_they_cover_the_machine_evenly(pretend, machine, count, sizes):
    pretend(**machine)
    cpus = seating(count).cpus
    assert set(map(len, cpus)) == sizes
    assert frozenset().union(*cpus) in (frozenset(), os.sched_getaffinity(0))
    assert len({threads / len(own) for own, threads in Counter(cpus).items() if own}) <= 1


def test_binding_can_be_turned_off(pretend, monkeypatch):
    pretend([[8], [8]])
    monkeypatch.setenv("QUANTKIT_PIN", "OFF")
    assert not any(seating(16).cpus)
    monkeypatch.setenv("QUANTKIT_PIN", "0")
    with pytest.raises(quantkit.Error, match="auto or off"):
        seating(15)


def test_the_caller_is_bound_only_during_a_replay(pretend):
    pretend([[2], [2]])
    pool, seen = program.thread_pool(4), []
    lead, pool._lead = pool._lead, lambda *arguments: seen.append(os.sched_getaffinity(0)) or lead(*arguments)
    check_chain(4, repeats=1)
    assert (seen[0], os.sched_getaffinity(0)) == ({0, 1}, {0, 1, 2, 3})


def test_victims_are_near_and_fast_cores_get_more(pretend):
    pretend([[24]], files=HYBRID)
    plan = seating(24)
    shares = plan.seats[:, SeatField.OWN + 1] - plan.seats[:, SeatField.OWN]
    assert shares[8:] / shares[0] == pytest.approx(0.6, abs=1e-3)
    victims = plan.victims[slice(*plan.seats[2, SeatField.VICTIMS : SeatField.END])]
    assert victims.tolist() == [2, 3, 4, 5, 6, 8, 14, 20]


def test_little_cores_are_left_out_of_decoding(pretend):
    capacities = [380] * 4 + [990, 1024]
    pretend([[6]], files={f"system/cpu/cpu{n}/cpu_capacity": str(c) for n, c in enumerate(capacities)})
    assert topology.decoding_cores() == 2


def test_a_mac_decodes_without_its_efficiency_cores(pretend, monkeypatch):
    pretend([[10]])
    answers = {"hw.physicalcpu": b"\x0a", "hw.nperflevels": b"\2", "hw.perflevel0.name": b"Performance"}
    answers |= {"hw.perflevel1.name": b"Efficiency\0", "hw.perflevel1.physicalcpu": b"\6"}
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.delattr(topology.machine.psutil.Process, "cpu_affinity")
    monkeypatch.setattr(topology, "_sysctl", answers.get)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert (topology.decoding_cores(), any(seating(10).cpus)) == (4, False)


def test_prompts_and_decoding_have_their_own_threads(tiny, monkeypatch):
    model, used, pool = quantkit.load(tiny, threads=1, threads_batch=2), [], program.thread_pool
    monkeypatch.setattr(program, "thread_pool", lambda count: used.append(count) or pool(count))
    model.logits(list(range(40)))
    assert set(used) == {2}
    used.clear()
    "".join(model.complete("the rain", max_tokens=3))
    assert set(used) == {1}


def test_wide_rows_are_cut_into_jobs():
    weights, experts = experts_of(graph.Router(2, 2), width=3112)
    node = graph.Elementwise(3112, (experts, experts.x), formulas.Read(0) * formulas.Read(1))
    x, logits = normal(3, 3112, 2)
    np.testing.assert_allclose(*on_both(weights, node, x, logits), atol=1e-4)
