"""The options that choose each token."""

from collections.abc import Callable
from typing import Any

import click

from quantkit.cli.options import FiniteFloat, together

_SHARE = FiniteFloat(0, 1)


def _sampling_option(
    *names: str, type: click.IntRange | click.FloatRange, help: str, usual: float
) -> Callable[[Any], Any]:
    """Its value is None unless it is given, which leaves it to the model's file."""
    return click.option(*names, type=type, help=f"{help}  [default: the model's, else {usual:g}]")


def _breakers(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> list[str] | None:
    return [one.replace("\\n", "\n") for one in given if one != "none"] if given else None


_ANY = FiniteFloat(-1000, 1000)  # `Sampling` has the limits
sampling_options = together(
    click.option(
        "-n",
        "--n-predict",
        "--predict",
        "max_tokens",
        type=click.IntRange(min=-1),
        default=-1,
        help="Most tokens in a reply; -1 for no limit.",
    ),
    _sampling_option(
        "--temp",
        "--temperature",
        "temperature",
        type=FiniteFloat(min=0),
        help="0 takes the likeliest token.",
        usual=0.8,
    ),
    _sampling_option("--top-k", type=click.IntRange(min=0), help="0 for no limit.", usual=40),
    _sampling_option("--top-p", type=_SHARE, help="1 for no limit.", usual=0.95),
    _sampling_option("--min-p", type=_SHARE, help="0 for no limit.", usual=0.05),
    _sampling_option("--repeat-penalty", type=FiniteFloat(0.001, 1000), help="1 for none.", usual=1),
    _sampling_option(
        "--repeat-last-n", type=click.IntRange(min=-1), help="Tokens it covers; -1 for all.", usual=64
    ),
    _sampling_option(
        "--xtc-probability", type=_SHARE, help="The chance that XTC drops top choices.", usual=0
    ),
    _sampling_option("--xtc-threshold", type=_SHARE, help="How likely a top choice is.", usual=0.1),
    _sampling_option("--mirostat", type=click.IntRange(0, 2), help="Its version; 0 for none.", usual=0),
    _sampling_option(
        "--mirostat-ent", "mirostat_tau", type=FiniteFloat(0, 1000), help="Its target entropy.", usual=5
    ),
    _sampling_option(
        "--mirostat-lr", "mirostat_eta", type=FiniteFloat(0, 1000), help="Its learning rate.", usual=0.1
    ),
    click.option("--typical", "--typical-p", "typical_p", type=_SHARE, help="Typical sampling; 1 for none."),
    click.option("--top-n-sigma", "--top-nsigma", type=_ANY, help="Deviations below the best logit to keep."),
    click.option("--dynatemp-range", type=_ANY, help="How far the temperature follows the entropy."),
    click.option("--dynatemp-exp", "dynatemp_exponent", type=_ANY, help="Its exponent.  [default: 1]"),
    click.option("--dry-multiplier", type=_ANY, help="DRY's penalty for a repeated passage; 0 for none."),
    click.option("--dry-base", type=_ANY, help="Its growth with each token.  [default: 1.75]"),
    click.option("--dry-allowed-length", type=int, help="Tokens that may repeat freely.  [default: 2]"),
    click.option("--dry-penalty-last-n", type=int, help="Tokens it covers; -1 for all.  [default: 64]"),
    click.option(
        "--dry-sequence-breaker",
        "dry_sequence_breakers",
        multiple=True,
        callback=_breakers,
        help='A text that ends a repeat, or none.  [default: \\n : " *]',
    ),
    click.option("--samplers", "--sampler-seq", "--sampling-seq", help="Their order, as top_k;temperature."),
    click.option("-s", "--seed", type=click.IntRange(min=-1), default=-1, help="-1 for a random one."),
)
