"""Gives the headers of any form of MODEL, without downloading or converting its weights."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from quantkit.convert.folder import is_checkpoint
from quantkit.errors import Error, FormatError, StorageError, UnsupportedError
from quantkit.format import GGUFFile, open_gguf
from quantkit.sources.cache import cached_model, local_entry
from quantkit.sources.gguf_choice import GGUFChoice
from quantkit.sources.hub_cache import at_hand
from quantkit.sources.resolve import resolve_model
from quantkit.sources.spec import default_quant, parse_spec

if TYPE_CHECKING:
    from quantkit.sources.hub import Repository

_CONNECTIONS = 8
Progress = Callable[[int, int], None]


def preview(
    spec: str | os.PathLike[str], progress: Progress, *, every_model: bool = True
) -> GGUFFile | dict[str, GGUFFile | Error]:
    """A repository of GGUF files with no QUANT gives each of its models, or why that cannot be read."""
    model = parse_spec(spec)
    if isinstance(location := model.location, str):
        return _from_hub(location, model.quant, progress, every_model)
    quant = model.quant or default_quant(location)
    if os.path.isdir(location) and is_checkpoint(location) and not cached_model(local_entry(location, quant)):
        from quantkit.convert.checkpoint import Checkpoint, outlined

        return outlined(Checkpoint(location, str(location)), quant)
    return open_gguf(resolve_model(spec))


def _from_hub(
    repo: str, quant: str | None, progress: Progress, every_model: bool
) -> GGUFFile | dict[str, GGUFFile | Error]:
    cached = at_hand(repo, quant)
    if cached and (quant or not every_model):
        return open_gguf(cached)

    from quantkit.convert.checkpoint import Checkpoint, outlined
    from quantkit.quantizer.recipes import find_recipe
    from quantkit.sources import prepare
    from quantkit.sources.hub_errors import UnreachableError
    from quantkit.sources.remote import remote_file

    try:
        found = prepare.look_up(repo)
    except UnreachableError:
        if cached := cached or at_hand(repo, quant, loosely=True):
            return open_gguf(cached)
        raise
    wanted = quant or prepare.default_of(found)
    if isinstance(found, Checkpoint):
        return open_gguf(cached) if cached else outlined(found, wanted)
    choice = GGUFChoice(repo, found.sizes)
    if choice.models and not quant and every_model:
        return _every_model(found, choice, progress)
    if model := choice.matching(quant) if quant else choice.default(usual_only=found.has_checkpoint):
        return remote_file(found, choice.files(model))
    if cached:
        return open_gguf(cached)
    if not found.has_checkpoint or not ((recipe := find_recipe(wanted)) and recipe.base):
        raise prepare._not_on_offer(found, wanted, choice)
    return outlined(found.checkpoint_without_weights(), wanted)


def _every_model(
    repository: "Repository", choice: GGUFChoice, progress: Progress
) -> dict[str, GGUFFile | Error]:
    from quantkit.sources.remote import remote_file

    def read(model: str) -> GGUFFile | Error:
        try:
            names = choice.files(model)
        except StorageError as error:
            return error
        try:
            return remote_file(repository, names)
        except (FormatError, UnsupportedError) as error:  # a failing network ends the whole command
            return error

    files: dict[str, GGUFFile | Error] = {}
    pool = ThreadPoolExecutor(_CONNECTIONS)
    try:
        for model, file in zip(choice.models, pool.map(read, choice.models), strict=True):
            files[choice.label(model)] = file
            progress(len(files), len(choice.models))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return files
