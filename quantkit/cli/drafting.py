"""The options of speculative decoding, which together give a command its parameter `drafting`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from quantkit.cli.options import FiniteFloat


def drafting_options(command: Callable[..., None]) -> Callable[..., None]:
    @click.option(
        *(
            "-md",
            "--model-draft",
            "--spec-draft-model",
            "-hfd",
            "-hfrd",
            "--hf-repo-draft",
            "--spec-draft-hf",
        ),
        "draft",
        metavar="MODEL",
        help="A small model that guesses tokens, or the model's mtp- file.",
    )
    @click.option(
        "--spec-type",
        metavar="TYPE[,...]",
        multiple=True,
        help="What guesses: none, draft-mtp, draft-simple or ngram-simple.  [default: all at hand]",
    )
    @click.option(
        *("--draft-max", "--draft", "--draft-n", "--spec-draft-n-max", "draft_max"),
        type=click.IntRange(min=0),
        help="Most tokens to guess in a step; 0 for none.  [default: as many as pay, up to 15]",
    )
    @click.option(
        *("--draft-min", "--draft-n-min", "--spec-draft-n-min", "draft_min"),
        type=click.IntRange(min=0),
        default=0,
        help="Shorter drafts are not tried.",
    )
    @click.option(
        *("--draft-p-min", "--spec-draft-p-min", "draft_p_min"),
        type=FiniteFloat(0, 1),
        default=0,
        help="A head or draft model stops at a guess that it holds less likely.",
    )
    @click.option(
        *("-ngld", "--gpu-layers-draft", "--n-gpu-layers-draft", "--spec-draft-ngl", "draft_layers"),
        metavar="N|all|auto",
        help="-ngl for the draft model.  [default: auto]",
    )
    @wraps(command)
    def with_drafting(
        draft: str | None,
        spec_type: tuple[str, ...],
        draft_max: int | None,
        draft_min: int,
        draft_p_min: float,
        draft_layers: str | None,
        **options: Any,
    ) -> None:
        from quantkit.runtime.options.drafting import Drafting

        types = ",".join(spec_type) or None
        command(drafting=Drafting(draft, types, draft_max, draft_min, draft_p_min, draft_layers), **options)

    return with_drafting
