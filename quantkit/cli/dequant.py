"""`quantkit dequant`"""

import os
from functools import partial
from pathlib import Path

import click

import quantkit
from quantkit.cli.inputs import checkpoint_files
from quantkit.cli.options import device_options, shard_size_option
from quantkit.cli.progress import progress_bar
from quantkit.cli.terminal import printable
from quantkit.files import check_not_in_use


@click.command()
@click.argument("model")
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="OUT",
    help="A .safetensors, .npy or .gguf file; or FOLDER/, for a checkpoint that transformers loads.",
)
@click.option("--tensor", "patterns", multiple=True, metavar="GLOB", help="Only these tensors. Repeatable.")
@click.option(
    "--dtype",
    type=click.Choice(["f32", "f16", "bf16"], case_sensitive=False),
    default="f32",
    show_default=True,
    help="The type to write.",
)
@shard_size_option
@device_options
@click.option("--verify", is_flag=True, help="Compare every value with the reference decoders.")
def command(
    model: str,
    output: str,
    patterns: tuple[str, ...],
    dtype: str,
    shard_size: int | None,
    device: str,
    backend: str,
    verify: bool,
) -> None:
    """Write a model's tensors as plain floats, or as a checkpoint."""
    from quantkit.format import open_gguf
    from quantkit.format.decoding import Decoding
    from quantkit.format.export import ExportFile, export, select_tensors
    from quantkit.kernels.backends import Choice, asked_choice, best_choice
    from quantkit.kernels.proof import proven_for
    from quantkit.kernels.trials import DequantizeTrial
    from quantkit.reference.types import type_named
    from quantkit.sources.resolve import resolve_model

    out, floats = Path(os.path.expanduser(output)), type_named(dtype)
    if _is_folder(output, out):
        if patterns:
            raise click.UsageError("A checkpoint has every tensor. Leave --tensor out, or write a file.")
        from quantkit.convert.export.folder import ExportFolder

        target: ExportFolder | ExportFile = ExportFolder(out, floats, shard_size)
    elif shard_size:
        raise click.UsageError("--shard-size is for a checkpoint folder. `quantkit edit` splits a GGUF file.")
    else:
        target = ExportFile(out, floats)
        check_not_in_use([out], checkpoint_files(model))
    asked = asked_choice(device, backend)
    with progress_bar("Preparing") as advance:
        path = resolve_model(model, advance, None if isinstance(target, ExportFile) else target.check)
    with open_gguf(path) as file, progress_bar("Decoding") as advance:
        tensors = select_tensors(file, patterns)

        def prove(gpu: Choice) -> None:
            proven_for(gpu, DequantizeTrial, *(tensor.ggml_type for tensor in tensors))

        choice = asked or best_choice(prove)
        if asked and asked.ordinal is not None:
            prove(asked)
        decoding = Decoding(
            file.path, partial(quantkit.dequantize, backend=choice.backend, device=choice.device), verify
        )
        if isinstance(target, ExportFile):
            export(file, tensors, target, decoding, advance)
            written = f"{len(tensors):,} tensor{'s' if len(tensors) > 1 else ''}"
        else:
            written = f"a checkpoint of {target.write(file, decoding, advance)}"
    click.echo(printable(f"Wrote {written} to {target.path}"))
    if verify:
        click.echo(f"Verified: the {choice.backend} backend's values equal the reference decoders'.")


def _is_folder(given: str, path: Path) -> bool:
    """A name such as Model-1.7B could as well be a file with a mistyped suffix, so it needs its slash."""
    from quantkit.format.export import SUFFIXES

    if given.endswith(("/", os.sep)):
        return True
    return bool(given) and path.suffix.lower() not in SUFFIXES and (not path.suffix or os.path.isdir(path))
