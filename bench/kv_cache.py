"""How far a quantized KV cache moves a model's predictions, beside llama.cpp's with the same flags."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import click

from bench.common import COUNT, FILE, print_table, threads_option
from bench.peer import Peer, programs_option, results_option
from bench.standard_models import granite, smollm
from quantkit.evaluate.perplexity import score
from quantkit.format import open_gguf
from quantkit.reference.kv_cache import CacheFormat
from quantkit.runtime.devices.device import Capacity, Floats
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.text.chunks import Corpus
from quantkit.text.tokenizer import Tokenizer

_Variant = Callable[[CacheFormat, CacheFormat], tuple[CacheFormat, CacheFormat]]
_VARIANTS: dict[str, _Variant] = {
    "Plain": lambda k, v: (CacheFormat(k.bits), CacheFormat(v.bits)),
    "Keys rotated": lambda k, v: (CacheFormat(k.bits, k.block), CacheFormat(v.bits)),
    "Values too": lambda k, v: (CacheFormat(k.bits, k.block), CacheFormat(v.bits, v.block)),
    "Scales searched too": lambda k, v: (k, v),
}
_PAIRS = ("q8_0,q8_0", "q8_0,q4_0", "q4_0,q4_0")


class _Remembering(Engine):
    """Computes each chunk once, however many others are compared with it."""

    def logits_in_pieces(self, tokens: list[int], first: int) -> Iterator[Floats]:
        known: dict[tuple[int, ...], list[Floats]] = vars(self).setdefault("known", {})
        if tuple(tokens) not in known:
            known[tuple(tokens)] = [piece.copy() for piece in super().logits_in_pieces(tokens, first)]
        return iter(known[tuple(tokens)])


def divergences(
    model: Path, text: Path, chunks: int, threads: int, pairs: Sequence[str]
) -> Iterator[list[str]]:
    """For each pair of types, a figure for each variant."""
    file, settings = open_gguf(model), Settings(context=512, threads=threads, device="cpu")
    base, tokens = _Remembering(file, settings), Corpus(text).chunks(Tokenizer(file), 512, chunks)
    score(base, tokens)
    formats = Capacity.formats

    def measured(pair: str, variant: _Variant) -> str:
        key, value = pair.split(",")
        with patch.object(Capacity, "formats", lambda *arguments: variant(*formats(*arguments))):
            found = score(Engine(file, replace(settings, cache_type_k=key, cache_type_v=value)), tokens, base)
        return f"{found.kl_mean:.3g} ± {found.kl_mean_error:.1g}"

    for pair in pairs:
        variants = list(_VARIANTS.values())
        if "q4_0" not in pair:
            variants[-1] = variants[-2]
        yield list(map(cache(partial(measured, pair)), variants))


@click.command(context_settings={"show_default": True})
@click.argument("models", nargs=-1, type=FILE)
@click.option("-f", "text", type=FILE, required=True, help="The text; its start is used.")
@click.option("--chunks", type=COUNT, default=4, help="Of 512 tokens.")
@click.option("--types", "pairs", multiple=True, default=_PAIRS, help="Of the keys and values, as K,V.")
@programs_option
@results_option
@threads_option
def main(
    models: Sequence[Path],
    text: Path,
    chunks: int,
    pairs: Sequence[str],
    programs: Path,
    results: Path,
    threads: int,
) -> None:
    """Give the mean KL divergence for MODELS, by default SmolLM2 and granite.

    Each column adds one measure to the one before, and the last of quantkit's is what it does.
    """
    results.mkdir(parents=True, exist_ok=True)
    peer, rows = Peer(programs, results, threads), []
    for model in models or (smollm("F16"), granite("Q8_0")):
        for pair, ours in zip(pairs, divergences(model, text, chunks, threads, pairs), strict=True):
            key, value = pair.split(",")
            theirs = peer.divergence(model, model, text, chunks, "-ctk", key, "-ctv", value)
            figure = f"{theirs['kl']:.3g} ± {theirs['error']:.1g}" if theirs else "FAILS"
            rows.append([model.stem, key, value, *ours, figure])
            click.echo("  ".join(rows[-1]), err=True)
    click.echo(f"The first {chunks} chunks of {text.name}.\n")
    print_table(["Model", "-ctk", "-ctv", *_VARIANTS, "llama.cpp"], rows)


if __name__ == "__main__":
    main()
