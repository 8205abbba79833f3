"""Lets `run` and `serve` name a model, and ask for GPU layers, as llama.cpp's programs do."""

import logging
import os
from typing import Any

import click

from quantkit.cli.options import together
from quantkit.errors import DeviceError

_LOG = logging.getLogger("quantkit")

model_options = together(
    click.option(
        "-m",
        "--model",
        "-hf",
        "-hfr",
        "--hf-repo",
        "named",
        multiple=True,
        metavar="MODEL",
        help="Another way to give MODEL.",
    ),
    click.option("-hff", "--hf-file", hidden=True),
    click.option("-hft", "--hf-token", hidden=True),
    click.option("--offline", is_flag=True, help="Use only what is cached."),
)


def with_hub_options(models: tuple[str, ...], options: dict[str, Any]) -> tuple[str, ...]:
    if options.pop("offline"):
        os.environ["HF_HUB_OFFLINE"] = "1"
    if token := options.pop("hf_token"):
        os.environ["HF_TOKEN"] = token
    if not (file := options.pop("hf_file")):
        return models
    if len(models) != 1:
        raise click.UsageError("-hff or --hf-file names a file of one repository. Give that with -hf.")
    return (f"{models[0].partition(':')[0]}:{file.rpartition('/')[2].removesuffix('.gguf')}",)


def drop_layers_without_gpu(options: dict[str, Any]) -> None:
    """To llama.cpp -ngl is an upper limit, so its command lines carry it to machines with no GPU."""
    from quantkit.kernels.backends import Choice, named_choice
    from quantkit.runtime.options.rules import parse_gpu_layers

    layers = options["gpu_layers"]
    if layers is None or not parse_gpu_layers(layers):
        return
    choice = named_choice(options["device"], options["backend"])
    cause = "The device or backend is the CPU's." if choice and choice.ordinal is None else None
    if choice is None:
        try:
            Choice("cuda", 0).open_gpu()
        except DeviceError as error:
            cause = str(error)
    if cause:
        _LOG.warning("-ngl %s has no GPU to use, so the model runs on the CPU. %s", layers, cause)
        options["gpu_layers"] = 0
