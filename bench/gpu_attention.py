"""The part of `bench.gpu` that times attention on each path that the card has, for a prompt and a token."""

from dataclasses import replace
from functools import partial

from bench.gpu_run import Card, Run
from bench.gpu_timing import Timing, time_graph
from bench.workers import run_tasks
from quantkit.kernels.gpu.choices import ATTENTION_CANDIDATES, defaults
from quantkit.kernels.gpu.launch import Kernel
from tests.gpu.attention_checks import Bench, attending


def time_attention(run: Run, deadline: float) -> None:
    sizes = run.card.sizes
    heads = sizes.heads
    run.note(
        f"One layer of {heads.count} heads of {heads.key_size} values and {heads.kv_heads} KV heads, after "
        f"{sizes.context:,} positions, which L2 may hold. Each result is checked first. A choice is left "
        "out where it changes no kernel."
    )
    run.table("Rows", "Choice", "Kernel", "µs", "Speed over the default's")
    counts = sizes.prompt, 1
    tasks = [partial(_time_each_choice, run.card, rows) for rows in counts]
    for rows, result in zip(counts, run_tasks(tasks, deadline), strict=True):
        if verdict := run.record(f"attention of {rows} rows", result):
            run.row(rows, "-", "-", verdict, "-")
            continue
        for choice, kernel, timing in result:
            ratio = result[0][2].seconds / timing.seconds
            run.row(rows, choice, kernel, f"{timing.seconds * 1e6:,.1f}", f"{ratio:.2f}x")


def _time_each_choice(card: Card, rows: int) -> list[tuple[str, str, Timing]]:
    sizes, found, tried = card.sizes, [], set[Kernel]()
    with card.open("cuda") as gpu, gpu:
        bench = Bench(gpu, sizes.heads, sizes.context + rows)
        for _ in range(sizes.context // sizes.prompt):
            bench.check(a=sizes.prompt)
        launches_on, check = bench.prepare(a=rows)
        for choice, changes in ATTENTION_CANDIDATES.items():
            launches = launches_on(gpu.variant(choices=replace(defaults(gpu.architecture), **changes)))
            kernel = attending(launches)
            if kernel not in tried:
                tried.add(kernel)
                found.append((choice, kernel.name, time_graph(gpu, [launches], check, sizes, 0)))
    return found
