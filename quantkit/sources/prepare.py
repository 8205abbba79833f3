"""Makes the GGUF that a MODEL stands for, in the cache or at a chosen path."""

import logging
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from quantkit.convert.checkpoint import Checkpoint, outlined
from quantkit.convert.folder import CONFIG, is_checkpoint
from quantkit.convert.target import output_at
from quantkit.errors import ArgumentError, FormatError, NumericError, StorageError, UnsupportedError
from quantkit.format import GGUFFile, open_gguf
from quantkit.notices import no_notices
from quantkit.quantizer.recipes import PLAIN_RECIPES, Recipe, find_recipe, is_plain_recipe, plain_recipe_named
from quantkit.runtime.options.adapters import ScaledAdapter
from quantkit.sources import cache
from quantkit.sources.gguf_choice import GGUFChoice
from quantkit.sources.hub_cache import at_hand
from quantkit.sources.projector_names import name_for
from quantkit.sources.spec import DEFAULT_QUANT, ONLY_MODEL, default_quant, parse_spec, split_revision

if TYPE_CHECKING:
    from quantkit.sources.hub import Repository

Progress = Callable[[int, int], None] | None
Check = Callable[[GGUFFile], object] | None


def convert_model(
    spec: str,
    target: Path,
    type_name: str | None = None,
    progress: Progress = None,
    adapters: Sequence[ScaledAdapter] = (),
    keep_mtp: bool = False,
) -> None:
    """Convert a checkpoint folder or repository to `target`: as `type_name`, its own :QUANT, or F16."""
    model = parse_spec(spec)
    recipe = plain_recipe_named(type_name or model.quant or "F16")
    if model.quant and find_recipe(model.quant) is not recipe:
        raise ArgumentError(f"{spec} asks for {model.quant}, but the type given is {type_name}. Drop one.")
    output_at(target)

    if isinstance(model.location, str):
        found = look_up(model.location)
        checkpoint = found if isinstance(found, Checkpoint) else found.checkpoint()
    elif model.location.is_dir() and is_checkpoint(model.location):
        checkpoint = local_checkpoint(model.location)
    else:
        raise ArgumentError(
            f"{model.location} is not a checkpoint folder. Give the folder that holds config.json and the "
            ".safetensors files; `quantkit quantize` and `quantkit dequant` take GGUF files."
        )
    if keep_mtp:
        checkpoint.keep_draft_head()
    checkpoint.merge(adapters)
    checkpoint.convert(target, recipe, progress)
    write_projector(checkpoint, target, recipe, progress)


def write_projector(checkpoint: Checkpoint, model: Path, recipe: Recipe, progress: Progress) -> None:
    """Beside `model`, if the checkpoint has an image encoder."""
    from quantkit.convert.projectors.conversion import ProjectorConversion

    try:
        if conversion := ProjectorConversion.of(checkpoint, exact=recipe.name == "F32"):
            conversion.convert(target := model.with_name(name_for(model.name)), progress)
            logging.getLogger("quantkit").info(f"Its projector, for images, is {target}")
    except (FormatError, NumericError, UnsupportedError) as error:
        logging.getLogger("quantkit").warning(
            f"No projector was written, so the model takes only text. {error}"
        )


def prepare_local(folder: Path, quant: str, progress: Progress, check: Check) -> Path:
    recipe = plain_recipe_named(quant)
    entry = cache.local_entry(folder, recipe.name)

    def write(target: Path) -> list[Path]:
        files = _convert_into(target, _checked(local_checkpoint(folder), recipe, check), recipe, progress)
        if cache.local_entry(folder, recipe.name) != entry:
            raise StorageError(f"{folder} changed during its conversion. Try again once it is complete.")
        return files

    return cache.fill(entry, str(folder.resolve()), write)


def prepare_from_hub(repo: str, quant: str | None, progress: Progress, check: Check) -> Path:
    from quantkit.sources.hub_errors import UnreachableError

    try:
        found = look_up(repo)
    except UnreachableError:
        if path := at_hand(repo, quant, loosely=True):
            logging.getLogger("quantkit").info(f"The hub cannot be reached; using {path}")
            return path
        raise
    if not isinstance(found, Checkpoint):
        if not quant and not found.has_checkpoint and (path := at_hand(repo, None, loosely=True)):
            return path
        return from_repository(found, repo, quant, progress, check)
    recipe = plain_recipe_named(quant or default_of(found))
    return cache.fill(
        _conversion_entry(repo, quant, recipe.name),
        f"{split_revision(repo)[0]}@{found.folder.name}",
        lambda target: _convert_into(target, _checked(found, recipe, check), recipe, progress),
    )


def from_repository(
    repository: "Repository",
    repo: str,
    quant: str | None,
    progress: Progress,
    check: Check,
    *,
    entry: Path | None = None,
    updates: bool = False,
) -> Path:
    """`repo` is the name that was asked for, with its revision."""
    choice = GGUFChoice(repo, repository.sizes)
    model = choice.matching(quant) if quant else choice.default(usual_only=repository.has_checkpoint)
    if model is None:
        wanted = quant or default_of(repository)
        if not (repository.has_checkpoint and is_plain_recipe(wanted)):
            raise _not_on_offer(repository, wanted, choice)
        recipe = plain_recipe_named(wanted)

        def write(target: Path) -> list[Path]:
            checkpoint = _checked(repository.checkpoint_without_weights(), recipe, check)
            repository.download_weights(checkpoint)
            return _convert_into(target, checkpoint, recipe, progress)

        entry = entry or _conversion_entry(repo, quant, wanted)
        return cache.fill(entry, repository.source, write, repository.notes(), updates=updates)

    if not updates and (path := at_hand(repo, model)):  # under another spelling
        return path
    if not quant and len(choice.models) == 1 and not choice.default(usual_only=True):
        quant = ONLY_MODEL
    elif not quant or quant.lower() == model.lower():
        quant = choice.label(model)
    entry, names = entry or cache.hub_entry(repo, quant), choice.files(model)
    is_new = not cache.is_current(entry, repository.source, repository.notes(names))
    if check and is_new and (headers := _remote_headers(repository, names)):
        check(headers)
    return download_into(entry, repository, names, updates=updates)


def _conversion_entry(repo: str, asked: str | None, made: str) -> Path:
    return cache.hub_entry(repo, asked or (made if made == DEFAULT_QUANT else ONLY_MODEL))


def default_of(found: "Repository | Checkpoint") -> str:
    if isinstance(found, Checkpoint):
        return default_quant(found.folder)
    if not found.has_checkpoint or GGUFChoice(found.id, found.sizes).models:
        return DEFAULT_QUANT
    return default_quant(found.download([CONFIG])[0].parent)


def _checked(checkpoint: Checkpoint, recipe: Recipe, check: Check) -> Checkpoint:
    if check:
        with no_notices():
            headers = outlined(checkpoint, recipe.name)
        check(headers)
    return checkpoint


def _remote_headers(repository: "Repository", names: list[str]) -> GGUFFile | None:
    """A mirror that cannot give them may still give the whole files."""
    from quantkit.sources.remote import remote_file

    try:
        return remote_file(repository, names)
    except StorageError:
        return None


def look_up(repo: str) -> "Repository | Checkpoint":
    from quantkit.sources import hub
    from quantkit.sources.hub_errors import UnreachableError

    try:
        return hub.list_repository(repo)
    except UnreachableError:
        if checkpoint := hub.downloaded_checkpoint(repo):
            return checkpoint
        raise


def _not_on_offer(repository: "Repository", quant: str, choice: GGUFChoice) -> UnsupportedError:
    offered = list(dict.fromkeys([*choice.labels(), *(PLAIN_RECIPES if repository.has_checkpoint else ())]))
    if not offered:
        return UnsupportedError(
            f"{repository.id} has neither GGUF files nor a safetensors checkpoint. "
            "Give a repository that has one of them."
        )
    cause = ""
    if repository.has_checkpoint:
        recipe = find_recipe(quant)
        cause = ", and quantkit cannot encode that type"
        if recipe and recipe.needs_importance:
            cause = (
                f". Make one with `quantkit quantize {repository.id} --type {recipe.name} -o OUT`, which "
                "measures importance on text that the model writes, or on --calibration"
            )
    return UnsupportedError(
        f"{repository.id} has no {quant} file{cause}. Use {repository.id}:QUANT with one of: "
        f"{', '.join(offered)}."
    )


def local_checkpoint(folder: Path) -> Checkpoint:
    return Checkpoint(folder, Path(os.path.abspath(folder)).name)


def _convert_into(entry: Path, checkpoint: Checkpoint, recipe: Recipe, progress: Progress) -> list[Path]:
    files = cache.model_files(entry, 1)
    checkpoint.convert(files[0], recipe, progress)
    return files


def download_into(entry: Path, repository: "Repository", names: list[str], *, updates: bool = False) -> Path:
    def write(target: Path) -> list[Path]:
        files = cache.model_files(target, len(names))
        for downloaded, file in zip(
            repository.download_to(target / cache.DOWNLOADS, names), files, strict=True
        ):
            downloaded.replace(file)
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        shutil.rmtree(target / cache.DOWNLOADS)
        open_gguf(files[0]).close()  # what is not a whole GGUF must not be kept
        return files

    return cache.fill(entry, repository.source, write, repository.notes(names), updates=updates)
