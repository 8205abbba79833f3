"""The parts of `bench.gpu` that time: single kernels, and a whole model."""

import io
import json
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from bench import gpu_timing
from bench.gpu_run import Card, Run
from bench.gpu_timing import GEMM_TYPE, Timing
from bench.synthetic import write_synthetic
from bench.workers import run_tasks
from quantkit.cli.bench import command as quantkit_bench
from quantkit.format import open_gguf


def time_kernels(run: Run, deadline: float) -> None:
    card, sizes = run.card, run.card.sizes
    # What fails to compile here fails again when it is timed, and is reported then.
    builds = [partial(gpu_timing.compile_kernels, card, b, name) for name in run.types for b in run.backends]
    list(run_tasks(builds, (time.monotonic() + deadline) / 2, jobs=card.jobs))
    _measure_copy(run, deadline)
    run.note(
        f"Matrices have {sizes.rows:,} rows of {sizes.columns:,}, and take turns so that they are out of L2. "
        f"Each figure is the median of {sizes.samples} runs of graph replays, after a check of every value. "
        "Spread is the widest range of those runs in its row."
    )
    if GEMM_TYPE in run.types:
        _time_gemm(run, deadline)
    _time_each_type(run, deadline)


def _measure_copy(run: Run, deadline: float) -> None:
    if run.copy_speed is None:
        [copy] = run_tasks([partial(gpu_timing.time_copy, run.card)], deadline)
        verdict = run.record("The copy", copy)
        run.table("Copy bandwidth, GB/s read and written", "Spread")
        run.row(verdict or _figure(copy.speed / 1e9), _spread([copy]))
        run.copy_speed = None if verdict else copy.speed


def _time_gemm(run: Run, deadline: float) -> None:
    card, counts, baselines = run.card, run.card.sizes.gemm_tokens, {}
    tasks = [partial(_time_torch_if_usable, card, tokens) for tokens in counts]
    for tokens, result in zip(counts, run_tasks(tasks, deadline), strict=True):
        if isinstance(result, str):
            run.skip(f"torch fp16 at {tokens:,} tokens", result)
        elif not run.record(f"torch at {tokens} tokens", result):
            baselines[tokens] = result
    run.table(
        f"{GEMM_TYPE} GEMM", "Tokens", "µs", "TFLOP/s", "torch fp16, µs", "Speed over torch's", "Spread"
    )
    cases = [(backend, tokens) for tokens in counts for backend in run.backends]
    products = [
        partial(gpu_timing.time_matmul, card, backend, GEMM_TYPE, tokens) for backend, tokens in cases
    ]
    for (backend, tokens), result in zip(cases, run_tasks(products, deadline), strict=True):
        theirs = baselines.get(tokens)
        their_time = _figure(theirs.seconds * 1e6) if theirs else "-"
        if verdict := run.record(f"{backend} GEMM at {tokens} tokens", result):
            run.row(backend, f"{tokens:,}", verdict, "-", their_time, "-", "-")
            continue
        rate = 2 * tokens * card.sizes.rows * card.sizes.columns / result.seconds
        ratio = f"{theirs.seconds / result.seconds:.2f}x" if theirs else "-"
        figures = (_figure(result.seconds * 1e6), _figure(rate / 1e12), their_time, ratio)
        run.row(backend, f"{tokens:,}", *figures, _spread([result, theirs]))


def _time_torch_if_usable(card: Card, tokens: int) -> Timing | str:
    return gpu_timing.torch_refusal(card) or gpu_timing.time_torch(card, tokens)


def _time_each_type(run: Run, deadline: float) -> None:
    timers: dict[str, Callable[..., Timing]] = {
        "dequant": gpu_timing.time_dequantize,
        "GEMV": partial(gpu_timing.time_matmul, tokens=1),
    }
    columns = [(operation, backend) for operation in timers for backend in run.backends]
    tasks = [partial(timers[op], run.card, backend, name) for name in run.types for op, backend in columns]
    run.note("GB/s, and the share of copy bandwidth. Dequant counts its f16 output as well as the weights.")
    run.table("Type", *(f"{backend} {operation}" for operation, backend in columns), "Spread")
    row = []
    for number, result in enumerate(run_tasks(tasks, deadline)):
        name, (operation, backend) = run.types[number // len(columns)], columns[number % len(columns)]
        verdict = run.record(f"{backend} {name} {operation}", result)
        row.append((verdict or f"{_figure(result.speed / 1e9)} ({run.share_of_copy(result.speed)})", result))
        if len(row) == len(columns):
            run.row(name, *(text for text, _ in row), _spread([result for _, result in row]))
            row.clear()


def time_model(run: Run, deadline: float) -> None:
    card, sizes = run.card, run.card.sizes
    _measure_copy(run, deadline)
    with tempfile.TemporaryDirectory(prefix="quantkit-bench-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, sizes.model.file_name)
        [written] = run_tasks([partial(write_synthetic, path, sizes.model)], deadline)
        if verdict := run.record("Writing the model", written):
            run.note(f"Writing {path.name}: {verdict}.")
            return
        with open_gguf(path) as file:  # a token reads one row of the embedding, and all of the rest
            size = sum(tensor.nbytes for name, tensor in file.tensors.items() if name != "token_embd.weight")
        run.note(
            f"`quantkit bench {path.name} {' '.join(_bench_options(card))}`. "
            f"Decoding a token reads {_figure(size / 1e9)} GB of weights."
        )
        run.table("Backend", "Prompt, tokens/s", "Decode, tokens/s", "Decode, share of copy bandwidth")
        tasks = [partial(_bench_model, card, backend, path) for backend in run.backends]
        for backend, result in zip(run.backends, run_tasks(tasks, deadline), strict=True):
            if verdict := run.record(f"The model on {backend}", result):
                run.row(backend, verdict, verdict, "-")
            else:
                prompt, decode = result["prompt_tokens_per_s"], result["decode_tokens_per_s"]
                run.row(backend, _figure(prompt), _figure(decode), run.share_of_copy(decode * size))


def _bench_options(card: Card) -> list[str]:
    return ["-p", str(card.sizes.prompt), "-n", str(card.sizes.decode), "-r", str(card.sizes.repetitions)]


def _bench_model(card: Card, backend: str, path: Path) -> dict[str, float]:
    """The command runs in this process, where the emulator can stand in for the card."""
    with card.open(backend), redirect_stdout(io.StringIO()) as output:
        arguments = [str(path), *_bench_options(card), "--backend", backend, "--json"]
        quantkit_bench.main(arguments, standalone_mode=False)
    speeds: dict[str, float] = json.loads(output.getvalue())
    return speeds


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _spread(results: Sequence[object]) -> str:
    spreads = [result.spread for result in results if isinstance(result, Timing)]
    return f"{100 * max(spreads):.0f} %" if spreads else "-"
