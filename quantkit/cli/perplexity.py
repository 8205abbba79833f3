"""`quantkit perplexity`: how well a model predicts a text, alone or against a base model."""

import json
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from quantkit.cli.adapters import adapter_options
from quantkit.cli.options import (
    cache_options,
    chunk_options,
    device_options,
    placement_options,
    rope_options,
    threads_option,
)
from quantkit.cli.progress import progress_bar

if TYPE_CHECKING:
    from quantkit.evaluate.perplexity import Score


@click.command("perplexity")
@click.argument("model")
@chunk_options
@click.option(
    "--base",
    metavar="MODEL",
    help="Compare predictions with this model's. A checkpoint or repository is used unquantized.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@rope_options
@cache_options
@threads_option
@adapter_options()
@device_options
@placement_options
def command(
    model: str, text_file: Path, chunks: int | None, base: str | None, as_json: bool, **options: Any
) -> None:
    """Measure perplexity as llama-perplexity does, and KL divergence from a base model."""
    from quantkit.evaluate.perplexity import check_vocabulary, score
    from quantkit.format import open_gguf
    from quantkit.notices import each_notice_once
    from quantkit.runtime.engine import Engine
    from quantkit.runtime.options.settings import Settings
    from quantkit.runtime.precheck import precheck
    from quantkit.sources.adapted import adapted
    from quantkit.sources.origin import open_base
    from quantkit.sources.resolve import resolve_model
    from quantkit.text.chunks import Corpus
    from quantkit.text.tokenizer import Tokenizer

    settings, corpus = Settings(**options, ctx_checkpoints=0), Corpus(text_file.expanduser())
    with each_notice_once():
        with progress_bar("Preparing") as advance:
            file = open_gguf(resolve_model(model, advance, partial(precheck, settings)))
        engine, base_engine = Engine(adapted(file, settings), settings), None
        tokenizer = Tokenizer(engine.file)
        tokens = corpus.chunks(tokenizer, engine.context, chunks)
        if base is not None:
            settings = replace(settings, context=engine.context)
            with progress_bar("Preparing") as advance:
                base_file = open_base(base, advance, partial(precheck, settings))
            base_engine = Engine(adapted(base_file, settings), settings)
            check_vocabulary(engine, tokenizer, base_engine)
        with progress_bar("Scoring") as advance:
            result = score(engine, tokens, base_engine, advance)
    click.echo(json.dumps(asdict(result)) if as_json else _table(result))


def _table(score: "Score") -> str:
    rows = {"Perplexity": f"{score.perplexity:.4f} ± {score.perplexity_error:.4f}"}
    if score.base_perplexity is not None:
        rows |= {
            "Base perplexity": f"{score.base_perplexity:.4f} ± {score.base_perplexity_error:.4f}",
            "KL divergence, mean": f"{score.kl_mean:.6f} ± {score.kl_mean_error:.6f}",
            "KL divergence, 99th percentile": f"{score.kl_p99:.6f}",
            "Top-1 agreement": f"{score.top1_agreement:.2%} ± {score.top1_agreement_error:.2%}",
        }
    rows["Tokens scored"] = f"{score.tokens:,}, in {score.chunks:,} chunk(s) of {score.context:,}"
    width = max(map(len, rows))
    return "\n".join(f"{label:<{width}}  {value}" for label, value in rows.items())
