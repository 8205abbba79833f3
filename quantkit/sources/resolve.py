"""Turns any form of MODEL into the path of a local GGUF. Only a cache miss imports anything heavy."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from quantkit.convert.folder import is_checkpoint
from quantkit.errors import ArgumentError
from quantkit.sources.cache import cached_model, local_entry
from quantkit.sources.hub_cache import at_hand
from quantkit.sources.ollama import model_of_blob, ollama_model
from quantkit.sources.spec import DEFAULT_QUANT, default_quant, parse_spec

if TYPE_CHECKING:
    from quantkit.format import GGUFFile


def resolve_model(
    spec: str | os.PathLike[str],
    progress: Callable[[int, int], None] | None = None,
    check: "Callable[[GGUFFile], object] | None" = None,
    *,
    repairs: bool = True,
) -> Path:
    """Download and convert if need be. `progress` is given the bytes converted and their total.

    `check` is given the headers before any weight is downloaded or converted, and may raise.
    Without `repairs`, a cached model whose bytes have changed is returned as it is.
    """
    model = parse_spec(spec)
    location, quant = model.location, model.quant or DEFAULT_QUANT
    if isinstance(location, str):
        if path := at_hand(location, model.quant, repairs=repairs):
            if stored := model_of_blob(path):
                stored.announce()
            return path
        from quantkit.sources.prepare import prepare_from_hub

        return prepare_from_hub(location, model.quant, progress, check)

    is_folder = os.path.isdir(location)
    if is_folder and is_checkpoint(location):
        quant = model.quant or default_quant(location)
        if path := cached_model(local_entry(location, quant), repairs=repairs):
            return path
        from quantkit.sources.prepare import prepare_local

        return prepare_local(location, quant, progress, check)

    if model.quant:
        raise ArgumentError(f"{location} is not a checkpoint folder, so :{quant} cannot apply. Leave it out.")
    if is_folder:
        from quantkit.format.shards import model_in_folder

        return model_in_folder(location)
    if not os.path.lexists(spec) and (stored := ollama_model(os.fspath(spec))):
        stored.announce()
    return location
