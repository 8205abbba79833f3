"""`quantkit imatrix`: measure which columns of a model's matrices matter."""

import logging
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import click

from quantkit.cli.adapters import adapter_options
from quantkit.cli.inputs import checkpoint_files
from quantkit.cli.options import (
    cache_options,
    chunk_size_options,
    device_options,
    placement_options,
    rope_options,
    threads_option,
)
from quantkit.cli.progress import progress_bar
from quantkit.cli.terminal import printable
from quantkit.errors import StorageError
from quantkit.files import check_not_in_use, check_replaceable

_LOG = logging.getLogger("quantkit")


@click.command("imatrix")
@click.argument("model")
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), help="The GGUF file to write."
)
@click.option(
    "-f",
    "--file",
    "--calibration",
    "sources",
    multiple=True,
    default=["auto"],
    metavar="TEXT",
    help="A text file, a chat log, or auto for text that the model writes. Repeatable.  [default: auto]",
)
@chunk_size_options
@click.option("--parse-special", is_flag=True, help="Read spellings such as <|im_start|> as control tokens.")
@click.option("--process-output", is_flag=True, help="Measure the output head too.")
@rope_options
@cache_options
@threads_option
@adapter_options()
@device_options
@placement_options
def command(
    model: str,
    output: Path,
    sources: tuple[str, ...],
    chunks: int | None,
    parse_special: bool,
    process_output: bool,
    **options: Any,
) -> None:
    """Measure importance, for `quantize --imatrix` or llama-quantize."""
    from quantkit.format import open_gguf
    from quantkit.notices import each_notice_once
    from quantkit.quantizer.calibration import Calibration
    from quantkit.quantizer.importance_files import write_importance
    from quantkit.quantizer.texts import Texts
    from quantkit.runtime.engine import Engine
    from quantkit.runtime.options.settings import Settings
    from quantkit.runtime.precheck import precheck
    from quantkit.sources.adapted import adapted
    from quantkit.sources.resolve import resolve_model

    output, settings = output.expanduser(), Settings(**options)
    texts = Texts(sources, parse_special=parse_special)
    check_not_in_use(
        [output], [*texts.files, *filter(None, [options["placement"]]), *checkpoint_files(model)]
    )
    _try_writing(output, 1)
    with progress_bar("Preparing") as advance:
        file = open_gguf(resolve_model(model, advance, lambda headers: precheck(settings, headers)))
    check_not_in_use([output], [*file.shards, *(adapter.path for adapter in settings.adapters)])
    with each_notice_once():
        size = Engine(runnable := adapted(file, settings), settings).context
        calibration = partial(Calibration, runnable, settings, datasets=texts.names, with_head=process_output)
        entries = calibration(texts.outline(runnable, settings, size, chunks)).entries
        _try_writing(output, sum(entry.sums.nbytes for entry in entries.values()))
        if output.suffix.lower() == ".dat":
            _LOG.warning("%s is written as GGUF, not in the older format that its name suggests.", output)
        tokens = texts.chunks(runnable, settings, size, chunks, progress_bar)
        with progress_bar("Measuring") as advance:
            importance = calibration(tokens).run(advance)
    importance.warn_of_unreached({name: tensor.shape for name, tensor in file.tensors.items()})
    write_importance(output, importance)
    click.echo(
        printable(f"Wrote {output}: {len(importance.entries):,} tensors, from {tokens.size:,} tokens.")
    )


def _try_writing(output: Path, size: int) -> None:
    """Finds a wrong folder, a full disk or a quota before hours of measuring."""
    check_replaceable(output)
    try:
        with tempfile.TemporaryFile(dir=output.parent) as trial:
            for done in range(0, size, 1 << 20):
                trial.write(bytes(min(1 << 20, size - done)))
    except OSError as error:
        raise StorageError(
            f"Cannot write {output}: {error.strerror or error}. "
            "Check that its folder exists, is writable and has room."
        ) from error
