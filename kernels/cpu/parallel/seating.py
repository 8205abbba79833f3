"""Gives each thread of a pool its CPUs, its share of every stage, its team and its victims.

Binding  A thread is bound to a set of CPUs, and only when the pool lies evenly over the whole machine, so
         that two processes never crowd one part of it while another is idle. With a thread for every core,
         the set is a cluster. With threads for at least half of the cores of several nodes, it is a node.
         Otherwise the system places them.
Shares   A node's share follows from its cores alone, so that pools of any size agree on where a tile lives.
         Within it, a thread's share follows from the speed of its core.
Teams    Up to eight threads that are bound alike.
Victims  Team mates, and then a few threads spread over the node. After a long wait, one of the next node.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from functools import cache
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import ArgumentError
from quantkit.kernels.cpu.compiler.values import Value
from quantkit.kernels.cpu.parallel.topology import Cluster, topology

_Number = TypeVar("_Number", int, Value)

_TEAM_SIZE, _NEAR_VICTIMS, _FAR_VICTIMS = 8, 4, 3
_FRACTION_BITS = 20


class SeatField(IntEnum):
    """The first three are each a pair of fractions: of a stage, and then of the node's part of it."""

    NODE = 0
    OWN = 2
    TEAM = 4
    TEAM_NUMBER = 6
    VICTIMS = 7
    """Where the thread's list starts, with itself."""
    LATE_VICTIMS = 8
    END = 9


class Node(NamedTuple):
    cpus: frozenset[int]
    share: tuple[int, int]
    threads: range


class Seating(NamedTuple):
    nodes: list[Node]
    cpus: list[frozenset[int]]
    """For each thread. Empty if it is not bound."""
    teams: int
    seats: NDArray[np.int64]
    victims: NDArray[np.int64]

    @property
    def fewest_by_node(self) -> int:
        """A matrix of fewer jobs would leave nodes idle. A stack of such is shared out as one matrix."""
        return 2 * len(self.nodes)


def portion(jobs: _Number, fraction: _Number) -> _Number:
    return jobs * fraction + ((1 << _FRACTION_BITS) - 1) >> _FRACTION_BITS


def bind(cpus: frozenset[int]) -> None:
    """The calling thread, unless its own mask has been narrowed since the topology was read."""
    if cpus and hasattr(os, "sched_setaffinity") and cpus <= os.sched_getaffinity(0):
        with suppress(OSError):  # a sandbox may forbid it, and it is only for speed
            os.sched_setaffinity(0, cpus)


@cache
def seating(threads: int) -> Seating:
    groups = _groups(threads)
    by_node = [list(own) for _, own in groupby(groups, lambda group: group[0].node)]
    shares = _fractions([sum(cluster.cores * cluster.speed for cluster, _ in own) for own in by_node])
    nodes: list[Node] = []
    cpus: list[frozenset[int]] = []
    teams: list[range] = []
    speeds: list[float] = []
    for own, share in zip(by_node, shares, strict=True):
        first = len(cpus)
        for cluster, count in own:
            cuts = _cuts(count, [1] * -(-count // _TEAM_SIZE))
            teams += [range(len(cpus) + start, len(cpus) + stop) for start, stop in pairwise(cuts)]
            cpus += [cluster.cpus] * count
            speeds += [cluster.speed] * count
        nodes.append(Node(frozenset().union(*cpus[first:]), share, range(first, len(cpus))))
    seats: list[tuple[int, ...]] = []
    victims: list[int] = []
    for index, node in enumerate(nodes):
        runs = dict(zip(node.threads, _fractions([speeds[each] for each in node.threads]), strict=True))
        beyond = nodes[(index + 1) % len(nodes)].threads
        for number, team in enumerate(teams):
            for thread in team if team.start in node.threads else ():
                early = _early_victims(thread, team, node.threads)
                late = [beyond[(thread - node.threads.start) % len(beyond)]] if thread else range(threads)
                start, team_run = len(victims), (runs[team[0]][0], runs[team[-1]][1])
                victims += dict.fromkeys([*early, *late])
                seats.append(
                    (*node.share, *runs[thread], *team_run, number, start, start + len(early), len(victims))
                )
    return Seating(nodes, cpus, len(teams), np.array(seats, np.int64), np.array(victims, np.int64))


def _groups(threads: int) -> list[tuple[Cluster, int]]:
    """The sets of CPUs that threads are bound to, and how many each has."""
    clusters, is_whole = topology()
    cores, cpus = sum(each.cores for each in clusters), sum(len(each.cpus) for each in clusters)
    nodes = [_joined(list(own)) for _, own in groupby(clusters, lambda cluster: cluster.node)]
    choices: list[Sequence[Cluster]] = []
    if is_whole and threads in (cores, cpus) and threads > _TEAM_SIZE:
        choices.append(clusters)
    if 2 * len(nodes) <= threads <= cpus and cores <= 2 * threads:
        choices.append(nodes)
    for parts in choices if _may_bind() else ():
        cuts = _cuts(threads, [len(part.cpus) if threads == cpus else part.cores for part in parts])
        if len(parts) > 1 and len(set(cuts)) == len(cuts):
            return [(part, stop - start) for part, (start, stop) in zip(parts, pairwise(cuts), strict=True)]
    return [(Cluster(0, 1.0, threads, frozenset()), threads)]


def _may_bind() -> bool:
    setting = os.environ.get("QUANTKIT_PIN") or "auto"
    if setting.lower() not in ("auto", "off"):
        raise ArgumentError(f"QUANTKIT_PIN is {setting!r}. Set it to auto or off.")
    return setting.lower() == "auto"


def _joined(clusters: Sequence[Cluster]) -> Cluster:
    cores, cpus = sum(each.cores for each in clusters), frozenset().union(*(each.cpus for each in clusters))
    return Cluster(clusters[0].node, sum(each.cores * each.speed for each in clusters) / cores, cores, cpus)


def _cuts(whole: int, weights: Sequence[float]) -> list[int]:
    sums = list(accumulate(weights, initial=0.0))
    return [int(whole * so_far / sums[-1] + 1e-6) for so_far in sums]


def _fractions(weights: Sequence[float]) -> list[tuple[int, int]]:
    return list(pairwise(_cuts(1 << _FRACTION_BITS, weights)))


def _early_victims(thread: int, team: range, node: range) -> list[int]:
    def onward(group: range, steps: Sequence[int]) -> list[int]:
        return [group[(thread - group.start + step) % len(group)] for step in steps]

    far = [len(node) * part // (_FAR_VICTIMS + 1) for part in range(1, _FAR_VICTIMS + 1)]
    others = onward(node, range(len(node)) if len(node) <= _TEAM_SIZE else far)
    return list(dict.fromkeys(onward(team, range(1 + _NEAR_VICTIMS)) + others))
