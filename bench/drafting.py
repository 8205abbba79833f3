"""What drafting gains and costs, on text where guesses succeed and where they fail."""

import inspect
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import click

import quantkit
from bench import common
from bench.common import COUNT, FILE, median_and_spread, print_table, threads_option
from bench.standard_models import smollm
from quantkit.runtime.generate.model import Model

_CODE = inspect.getsource(common.output_of)
_CONTROL = "None, to show the noise"
_STORY = "Write a long story about a lighthouse keeper."
_TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "Edit code": (
        f"Rename `words` to `arguments` in this function, and give the whole of it:\n\n{_CODE}",
        {},
    ),
    "Write code": ("Write a Python function that tests whether a number is prime.", {}),
    "Write freely": (_STORY, {}),
    "Write at temperature 1.5": (_STORY, {"temperature": 1.5, "seed": 1, "top_p": 1, "min_p": 0}),
}


def _race(models: Sequence[Model], task: str, options: dict[str, Any]) -> tuple[list[float], str]:
    """Tokens per second after the first. The models take short turns, so that they meet the same load."""
    replies = [model.chat([{"role": "user", "content": task}], **options) for model in models]
    texts, seconds = [[next(reply)] for reply in replies], [0.0] * len(models)
    while True:
        length = len(texts[0])
        for index, reply in enumerate(replies):
            start = time.perf_counter()
            texts[index] += [piece for _, piece in zip(range(16), reply, strict=False)]
            seconds[index] += time.perf_counter() - start
        if len(texts[0]) == length:
            break
    if any(text != texts[0] for text in texts):
        raise click.ClickException(f"Drafts changed the reply to: {task}")
    count = len(models[0].tokenizer.encode("".join(texts[0][1:]), add_bos=False))
    counts = replies[-1].statistics().split("; ")[2:]
    return [count / each for each in seconds], "".join(counts).removesuffix(" drafted tokens were right")


@click.command(context_settings={"show_default": True})
@click.argument("model", required=False, type=FILE)
@click.option("-md", "draft", type=FILE, help="A draft model for MODEL.")
@click.option("-n", "tokens", type=COUNT, default=128, help="The most tokens in a reply.")
@click.option("--rounds", type=COUNT, default=2)
@threads_option
def main(model: Path | None, draft: Path | None, tokens: int, rounds: int, threads: int) -> None:
    """Time the replies of MODEL with no drafts, by default, and with a draft model.

    Without a MODEL, SmolLM2-360M-Instruct has the 135M as its draft, both as Q8_0.
    """
    if not model:
        model, draft = smollm("Q8_0", "360M"), draft or smollm("Q8_0")
    ways: dict[str, dict[str, Any]] = {"Default": {}} | ({"Draft model": {"draft": draft}} if draft else {})
    ways[_CONTROL] = {"spec_type": "none"}
    plain = quantkit.load(model, device="cpu", context=2048, threads=threads, spec_type="none")
    rows = []
    for way, chosen in ways.items():
        drafting = quantkit.load(model, device="cpu", context=2048, threads=threads, **chosen)
        for name, (task, sampling) in list(_TASKS.items())[-1 if way == _CONTROL else 0 :]:
            options = {"temperature": 0, "max_tokens": tokens} | sampling
            runs = [_race([plain, drafting], task, options) for _ in range(rounds)]
            cells = [median_and_spread([speeds[index] for speeds, _ in runs], 1) for index in range(2)]
            ratio = median(speeds[1] / speeds[0] for speeds, _ in runs)
            rows.append([way, name, *cells, f"{ratio:.2f}", runs[-1][1] or "None tried"])
    click.echo(f"{model.stem}, {threads} thread(s).")
    print_table(["Drafts", "Task", "Without, tokens/s", "With", "Ratio", "Right guesses"], rows)


if __name__ == "__main__":
    main()
