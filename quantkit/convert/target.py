"""The output that a user names, checked before there is a model."""

from pathlib import Path

from quantkit.convert.folder import is_checkpoint_file
from quantkit.errors import ArgumentError
from quantkit.format.output import Output


def output_at(path: Path, shard_size: int | None = None) -> Output:
    output = Output(path.expanduser(), shard_size)
    if is_checkpoint_file(path.name):
        raise ArgumentError(f"{path} is named like a checkpoint's file. Give a name that ends in .gguf.")
    output.check_place()
    return output
