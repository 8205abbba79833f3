"""`quantkit serve`: a server for the clients of OpenAI, Anthropic, Ollama and llama-server."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from quantkit.cli.adapters import adapter_options
from quantkit.cli.drafting import drafting_options
from quantkit.cli.images import projector_options
from quantkit.cli.llama_flags import LlamaServerCommand
from quantkit.cli.model_options import drop_layers_without_gpu, model_options, with_hub_options
from quantkit.cli.options import (
    FiniteFloat,
    batch_threads_option,
    cache_options,
    context_options,
    device_options,
    placement_options,
    pooling_option,
    rank_split_option,
    threads_option,
)
from quantkit.cli.reply_options import reply_options, template_options
from quantkit.cli.reuse_options import prefix_options, snapshot_options
from quantkit.cli.serve_options import access_options, batching_options, config_of, continuing_options, items
from quantkit.errors import UnsupportedError

_IDLE_SECONDS = 300  # Ollama's


@click.command("serve", cls=LlamaServerCommand, context_settings={"show_default": True})
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@model_options
@click.option("--models-dir", type=click.Path(path_type=Path), help="Serve the GGUF files in this folder.")
@click.option("-a", "--alias", default="", metavar="NAME[,...]", help="A lone model's name in the API.")
@access_options
@batching_options
@template_options
@reply_options
@continuing_options
@pooling_option
@click.option("--rerank", "--reranking", is_flag=True, help="--pooling rank.")
@drafting_options
@projector_options
@context_options
@click.option("--rope-freq-scale", type=FiniteFloat(1e-6, 1000), help="1 / --rope-scale.")
@cache_options
@snapshot_options
@prefix_options
@threads_option
@batch_threads_option
@adapter_options()
@device_options
@placement_options
@rank_split_option
def command(
    models: tuple[str, ...], named: tuple[str, ...], models_dir: Path | None, alias: str, **options: Any
) -> None:
    """Serve models through the APIs of OpenAI, Anthropic, Ollama and llama-server, with a chat page at /.

    Several models are loaded as they are asked for. With none named, those in the cache are served.

    Flags are llama-server's. Those that bear on no reply, such as --jinja and --mlock, are accepted.
    Sampling flags set the defaults of requests.
    """
    models, config = with_hub_options((*models, *named), options), config_of(options)
    _merge_synonyms(options)
    if not (is_lone := len(models) == 1 and not models_dir):
        _check_several(options | {"alias": alias})
    try:
        from quantkit.serve.http.server import check_address, serve
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f'The server needs {error.name}. Install the `serve` extra: pip install ".[serve]" in the clone.'
        ) from error
    from quantkit.cli.serve_models import ModelsOnDisk, lone_card, several_cards
    from quantkit.runtime.distributed.ranks import started_by_torchrun
    from quantkit.runtime.options.settings import Settings

    idle = config.idle_seconds
    may_sleep = idle is not None and idle >= 0
    if started_by_torchrun() and (may_sleep or not is_lone):
        raise click.UsageError("A pipeline serves one model, which stays loaded. Name it, and no other.")
    if os.environ.get("RANK", "0") == "0":  # of a pipeline, only the first listens
        check_address(config)
    drop_layers_without_gpu(options)
    if not config.cache_prompt:
        options["ctx_checkpoints"] = 0
    settings = Settings(**options, parallel=config.slots)
    if is_lone:
        cards = [lone_card(models[0], items(alias), settings, may_sleep=may_sleep)]
        idle = idle if may_sleep else None
    else:
        if models or models_dir:
            cards = several_cards(models, models_dir, settings)
        else:
            on_disk = ModelsOnDisk(settings)
            cards, config = on_disk.first_cards(), replace(config, rescan=on_disk.cards)
        idle = _IDLE_SECONDS if idle is None else idle
    serve(cards, replace(config, idle_seconds=idle))


def _check_several(options: dict[str, Any]) -> None:
    for flag, is_given in (
        ("--alias", options["alias"]),
        ("--mmproj", not isinstance(options["mmproj"], bool)),
        ("--lora", options["lora"]),
        ("-md", options["drafting"].model),
        ("--pooling", options["pooling"] != "auto"),
    ):
        if is_given:
            raise click.UsageError(f"{flag} is for one model. Name just one, or leave it out.")


def _merge_synonyms(options: dict[str, Any]) -> None:
    shrinking = options.pop("rope_freq_scale")
    if shrinking and options["rope_scale"] not in (None, 1 / shrinking):
        raise click.UsageError("--rope-scale and --rope-freq-scale set the same thing, but differ. Drop one.")
    options["rope_scale"] = options["rope_scale"] or (shrinking and 1 / shrinking)
    if options.pop("rerank"):
        options["pooling"] = "rank"
