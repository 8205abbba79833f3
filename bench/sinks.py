"""Counts the first tokens that a quantized model no longer turns into an attention sink."""

from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

from bench.common import COUNT, FILE, print_table, threads_option
from quantkit.files import read_text
from quantkit.format import open_gguf
from quantkit.runtime.cache.step import PAGE, first_step
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.plan import Plan
from quantkit.text.tokenizer import Tokenizer

_AT_ONCE = 125
_LOST = 0.25


def commonest_tokens(model: Path, text: Path, count: int) -> list[int]:
    with open_gguf(model) as file:
        tokens, counts = np.unique(Tokenizer(file).encode(read_text(text)), return_counts=True)
    return [int(token) for token in tokens[np.argsort(-counts, kind="stable")[:count]]]


def sink_sizes(model: Path, tokens: Sequence[int], threads: int) -> NDArray[np.float32]:
    """The norm of each token's hidden state after half of the layers, as the first of a sequence."""
    with open_gguf(model) as file:
        engine = Engine(file, Settings(device="cpu", context=_AT_ONCE * PAGE, threads=threads))
        layers = range(engine.architecture.layer_count // 2)
        plan = Plan(engine.architecture, engine.ops, [(engine.new_device(), layers)], head=False)
        states = []
        for first in range(0, len(tokens), _AT_ONCE):
            step = first_step(tokens[first : first + _AT_ONCE])
            states.append(plan.run(step))
    sizes: NDArray[np.float32] = np.linalg.norm(np.concatenate(states), axis=1)
    return sizes


@click.command(context_settings={"show_default": True})
@click.argument("base", type=FILE)
@click.argument("models", nargs=-1, required=True, type=FILE)
@click.option("-f", "text", type=FILE, required=True, help="Its commonest tokens are tried.")
@click.option("--tokens", "count", type=COUNT, default=1000, help="How many.")
@threads_option
def main(base: Path, models: Sequence[Path], text: Path, count: int, threads: int) -> None:
    """Compare MODELS with BASE. A sink is lost if its state's norm is under a quarter of BASE's."""
    tokens = commonest_tokens(base, text, count)
    exact, rows = sink_sizes(base, tokens, threads), []
    for model in models:
        ratios = sink_sizes(model, tokens, threads) / exact
        rows.append([model.stem, int((ratios < _LOST).sum()), f"{ratios.min():.2f}"])
    print_table(["Model", f"Lost of {len(tokens):,}", "Least ratio"], rows)


if __name__ == "__main__":
    main()
