"""Options that several commands share."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from quantkit.checks import (
    CACHE_TYPES,
    CHUNK_SIZE,
    MAX_CONTEXT,
    MAX_SNAPSHOTS,
    MAX_THREADS,
    POOLINGS,
    bytes_of,
)
from quantkit.cli.terminal import printable
from quantkit.errors import ArgumentError
from quantkit.kernels.names import BACKEND_NAMES, DEVICE_PATTERN
from quantkit.runtime.options import rules

_Command = TypeVar("_Command", bound=Callable[..., Any])


def _checked_device(context: click.Context, parameter: click.Parameter, value: str) -> str:
    if not re.fullmatch(DEVICE_PATTERN, value.lower()):
        raise click.BadParameter(f"{value!r} is not auto, cpu or cuda[:N].")
    return value


def device_options(command: _Command) -> _Command:
    device = click.option(
        "--device", default="auto", show_default=True, callback=_checked_device, help="auto, cpu or cuda[:N]."
    )
    names = click.Choice(BACKEND_NAMES, case_sensitive=False)
    backend = click.option(
        "--backend", type=names, default="auto", show_default=True, help="The kernels to use."
    )
    return device(backend(command))


def threads_option(command: _Command) -> _Command:
    return click.option(
        "-t",
        "--threads",
        type=click.IntRange(1, MAX_THREADS),
        help="CPU threads.  [default: the usable physical cores]",
    )(command)


def batch_threads_option(command: _Command) -> _Command:
    return click.option(
        "-tb",
        "--threads-batch",
        type=click.IntRange(1, MAX_THREADS),
        help="CPU threads for prompts.  [default: as -t]",
    )(command)


class FiniteFloat(click.FloatRange):
    """click's ranges let NaN and infinity through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


def parse_size(text: str) -> int:
    try:
        return bytes_of(text)
    except ArgumentError as error:
        raise click.BadParameter(str(error)) from error


def _shard_size(context: click.Context, parameter: click.Parameter, value: str | None) -> int | None:
    if value is not None and parse_size(value) < 1024:
        raise click.BadParameter(f"{value!r} is under 1 KiB. Give a unit, as in 4GiB or 800M.")
    return None if value is None else parse_size(value)


shard_size_option = click.option(
    "--shard-size",
    metavar="SIZE",
    callback=_shard_size,
    help="Write shards of at most this size, such as 4GiB.",
)


def _together(*options: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _checked_by(parse: Callable[[Any], object]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    def check(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
        try:
            if value is not None:
                parse(value)
        except ArgumentError as error:
            raise click.UsageError(printable(str(error)), context) from error
        return value

    return check


rope_options = _together(
    click.option(
        "--rope-scaling",
        type=click.Choice(["none", "linear", "yarn"], case_sensitive=False),
        help="Override the file's RoPE scaling.",
    ),
    click.option(
        "--rope-scale",
        type=FiniteFloat(0.001, MAX_CONTEXT),
        help="The factor by which it stretches the context.",
    ),
    click.option(
        "--yarn-orig-ctx", type=click.IntRange(1, MAX_CONTEXT), help="The context that YaRN stretches."
    ),
    click.option("--rope-freq-base", type=FiniteFloat(1.001, 1e15), help="Override the file's RoPE base."),
)

context_options = _together(
    click.option(
        "-c",
        "--ctx-size",
        "context",
        type=click.IntRange(0, MAX_CONTEXT),
        help="Context in tokens; 0 for the trained one.  [default: as much of that as fits]",
    ),
    rope_options,
)


def _chunk_limit(context: click.Context, parameter: click.Parameter, value: int) -> int | None:
    if value == 0:
        raise click.BadParameter("Give 1 or more, or -1 for all.")
    return None if value < 0 else value


chunk_size_options = _together(
    click.option(
        "-c",
        "--ctx-size",
        "context",
        type=click.IntRange(0, MAX_CONTEXT),
        default=CHUNK_SIZE,
        show_default=True,
        help="Tokens in a chunk; 0 for the trained context.",
    ),
    click.option(
        "--chunks",
        type=click.IntRange(min=-1),
        default=-1,
        callback=_chunk_limit,
        help="Use only the first so many.  [default: all]",
    ),
)
chunk_options = _together(
    click.option(
        "-f", "--file", "text_file", required=True, type=click.Path(path_type=Path), help="The text to run."
    ),
    chunk_size_options,
)

_SHARE = FiniteFloat(0, 1)


def _sampling_option(
    *names: str, type: click.IntRange | click.FloatRange, help: str, usual: float
) -> Callable[[Any], Any]:
    """Its value is None unless it is given, which leaves it to the model's file."""
    return click.option(*names, type=type, help=f"{help}  [default: the model's, else {usual:g}]")


def _breakers(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> list[str] | None:
    return [one.replace("\\n", "\n") for one in given if one != "none"] if given else None


_ANY = FiniteFloat(-1000, 1000)  # `Sampling` has the limits
sampling_options = _together(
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

_CACHE_TYPE = click.Choice(CACHE_TYPES, case_sensitive=False)
cache_options = _together(
    click.option("-ctk", "--cache-type-k", type=_CACHE_TYPE, help="Type of the cached keys.  [default: f16]"),
    click.option(
        "-ctv", "--cache-type-v", type=_CACHE_TYPE, help="Type of the cached values.  [default: f16]"
    ),
)

snapshot_options = _together(
    click.option(
        "-ctxcp",
        "--ctx-checkpoints",
        "--swa-checkpoints",
        type=click.IntRange(0, MAX_SNAPSHOTS),
        metavar="N",
        help="Snapshots of state and windows to keep, for each slot.  [default: 8, or fewer above 1 GiB]",
    ),
    click.option(
        "-cram",
        "--cache-ram",
        type=click.IntRange(min=-1),
        metavar="MiB",
        help="The most memory for those snapshots; -1 for no limit.",
    ),
    click.option(
        "--swa-full", is_flag=True, help="Keep the whole KV cache of layers that see only a window."
    ),
)

prefix_options = _together(
    click.option(
        "--prompt-cache",
        "--slot-save-path",
        metavar="FOLDER",
        help="Keep the prefixes of prompts there, for later runs too.",
    ),
    click.option(
        "--cache-disk",
        type=click.IntRange(min=-1),
        metavar="MiB",
        help="The most space for those; -1 for no limit.  [default: 8192]",
    ),
)

placement_options = _together(
    click.option(
        "-ngl",
        "--gpu-layers",
        "--n-gpu-layers",
        metavar="N|all|auto",
        callback=_checked_by(rules.parse_gpu_layers),
        help="Put the last N layers on GPUs; the head counts as one.  [default: auto]",
    ),
    click.option("-cmoe", "--cpu-moe", is_flag=True, help="Keep all routed experts on the CPU."),
    click.option(
        "-ncmoe",
        "--n-cpu-moe",
        type=click.IntRange(min=0),
        metavar="N",
        help="Keep the routed experts of the first N layers on the CPU.",
    ),
    click.option(
        "-ts",
        "--tensor-split",
        metavar="N0,N1,...",
        callback=_checked_by(rules.parse_tensor_split),
        help="Each GPU's share of the layers.",
    ),
    click.option(
        "-ot",
        "--override-tensor",
        metavar="REGEX=DEVICE",
        multiple=True,
        callback=_checked_by(rules.parse_overrides),
        help="Put the tensors that match on CPU, CUDA0, CUDA1 and so on. The first rule that matches wins.",
    ),
    click.option("--placement", type=click.Path(path_type=Path), help="A YAML file of such rules."),
    click.option(
        "--op-offload/--no-op-offload",
        default=True,
        help="Stream the CPU's weights to a GPU for prompts, where that is quicker.  [default: on]",
    ),
    click.option(
        "--moe-cache-mib",
        type=click.IntRange(min=0),
        metavar="MiB",
        help="VRAM for the CPU's most chosen experts; 0 for none.  [default: what automatic placement has]",
    ),
    click.option("-fitt", "--fit-target", metavar="MiB[,MiB...]", help="VRAM to leave free on each GPU."),
)

pooling_option = click.option(
    "--pooling",
    type=click.Choice(["auto", *POOLINGS], case_sensitive=False),
    default="auto",
    help="How a text's states become one vector or score.  [default: the file's]",
)
rank_split_option = click.option(
    "--rank-split",
    metavar="N0,N1,...",
    callback=_checked_by(rules.parse_rank_split),
    help="Each rank's share of the layers, in a pipeline.  [default: by memory]",
)
