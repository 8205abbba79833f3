"""The options that decide what is kept of earlier prompts."""

import click

from quantkit.checks import MAX_SNAPSHOTS
from quantkit.cli.options import together

snapshot_options = together(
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

prefix_options = together(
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
