"""`quantkit plan`: does a model fit, and where do its parts go."""

import json
from typing import TYPE_CHECKING, Any

import click

from quantkit.checks import MAX_SLOTS
from quantkit.cli.adapters import adapter_options
from quantkit.cli.drafting import drafting_options
from quantkit.cli.images import projector_options
from quantkit.cli.options import (
    cache_options,
    context_options,
    device_options,
    parse_size,
    placement_options,
    rank_split_option,
)
from quantkit.cli.progress import progress_bar
from quantkit.cli.reuse_options import snapshot_options
from quantkit.cli.terminal import printable

if TYPE_CHECKING:
    from quantkit.format import GGUFFile

_LEAST_BYTES = 1 << 20


def _size(text: str) -> int:
    if 0 < (size := parse_size(text)) < _LEAST_BYTES:
        raise click.BadParameter(f"{text} is only {size:,} bytes. Add a unit, as in 24GiB.")
    return size


def _one_size(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if (size := None if text is None else _size(text.removesuffix("/s"))) == 0:
        raise click.BadParameter("It must be above 0.")
    return size


def _sizes(context: click.Context, parameter: click.Parameter, text: str | None) -> list[int] | None:
    return None if text is None else list(map(_size, text.split(",")))


def _hosts(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> list[list[int]]:
    hosts = [list(map(_size, text.split(","))) for text in texts]
    if not all(ram for ram, *_ in hosts):
        raise click.BadParameter("Each host's RAM must be above 0.")
    return hosts


@click.command("plan")
@click.argument("model")
@click.option("--ram", metavar="SIZE", callback=_one_size, help="Plan for this much RAM, such as 256GiB.")
@click.option("--vram", metavar="SIZE[,SIZE]", callback=_sizes, help="Plan for GPUs of these sizes.")
@click.option(
    "--host",
    "hosts",
    metavar="RAM[,VRAM...]",
    multiple=True,
    callback=_hosts,
    help="Plan a pipeline. Repeat it for each machine, as in --host 128GiB,24GiB --host 64GiB.",
)
@click.option(
    "--ram-bandwidth",
    metavar="SIZE",
    callback=_one_size,
    help="Bytes a second, for the estimate of speed.  [default: measured; 60GB with --ram]",
)
@click.option(
    "--vram-bandwidth",
    metavar="SIZE",
    callback=_one_size,
    help="The same for each GPU.  [default: measured; 500GB with --vram]",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@drafting_options
@projector_options
@context_options
@cache_options
@snapshot_options
@click.option(
    "-np",
    "--parallel",
    type=click.IntRange(1, MAX_SLOTS),
    default=1,
    help="Plan for a server with so many slots, each with recurrent state of its own.  [default: 1]",
)
@adapter_options()
@device_options
@placement_options
@rank_split_option
def command(
    model: str,
    hosts: list[list[int]],
    ram_bandwidth: int | None,
    vram_bandwidth: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Show whether a model fits and what goes where, from its headers alone.

    The plan is for this machine's free memory, or for the machine that --ram and --vram describe. For a hub
    repository of GGUF files it shows which of them fit.
    """
    if hosts:
        if options["ram"] or options["vram"]:
            raise click.UsageError("--host gives each machine's memory. Leave --ram and --vram out.")
        options |= {"ram": hosts[0][0], "vram": hosts[0][1:]}

    from quantkit.cli.plan_text import lines_of
    from quantkit.evaluate.forecast import Forecaster
    from quantkit.runtime.options.settings import Settings
    from quantkit.sources.drafts import draft_for
    from quantkit.sources.preview import preview
    from quantkit.sources.projectors import projector_for

    def headers(name: object) -> "GGUFFile":
        with progress_bar("Reading headers") as advance:
            file = preview(str(name), advance)
        if isinstance(file, dict):
            raise click.UsageError(f"-md names several files. Choose one, as in {name}:Q8_0.")
        return file

    forecaster = Forecaster(settings := Settings(**options), ram_bandwidth, vram_bandwidth, hosts)
    with progress_bar("Reading headers") as advance:
        found = preview(model, advance)
    files = found.values() if isinstance(found, dict) else [found]
    if first := next((file for file in files if not isinstance(file, Exception)), None):
        forecaster.projector = projector_for(model, first, settings.mmproj, headers_only=True)
        forecaster.draft = None if hosts else draft_for(first, settings.drafting, headers)
    report = forecaster.compare(model, found) if isinstance(found, dict) else forecaster.report(model, found)
    click.echo(json.dumps(report) if as_json else "\n".join(map(printable, lines_of(report))))
