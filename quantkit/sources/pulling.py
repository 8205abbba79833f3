"""Gets a model ahead of its use, or brings the cached one up to date."""

from pathlib import Path

from quantkit.format import open_gguf
from quantkit.sources import cache, hub, prepare
from quantkit.sources.gguf_choice import GGUFChoice
from quantkit.sources.hub_cache import entries_for, held_by_others
from quantkit.sources.projectors import projector_for, update_projector
from quantkit.sources.removal import dropping_outdated_downloads
from quantkit.sources.resolve import resolve_model
from quantkit.sources.spec import ONLY_MODEL, parse_spec


def pull(spec: str, progress: prepare.Progress = None, check: prepare.Check = None) -> Path:
    """With its projector. The old copy serves until the new one is whole."""
    model = parse_spec(spec)
    if isinstance(repo := model.location, str):
        with dropping_outdated_downloads(repo):
            path = _newest(repo, model.quant, progress, check)
            with open_gguf(path) as file:
                update_projector(repo, file, progress)
    else:
        path = resolve_model(spec, progress, check)
    with open_gguf(path) as file:
        projector_for(spec, file, True, progress)
    return path


def _newest(repo: str, quant: str | None, progress: prepare.Progress, check: prepare.Check) -> Path:
    repository = hub.list_repository(repo)
    choice = GGUFChoice(repo, repository.sizes)
    entries = entries_for(repo, quant, loosely=not quant and not repository.has_checkpoint)
    if entry := next(filter(cache.record_of, entries), None):
        same = GGUFChoice(repo, cache.record_of(entry).get("files", ())).models
        if same and same[0] in choice.models:
            quant = same[0]
        else:
            quant = None if entry.name == ONLY_MODEL else cache.quant_of(entry)
    elif held := held_by_others(repo, quant):
        for model in filter(None, [choice.matching(held.quant)] if held.quant else choice.models):
            if repository.is_same(choice.files(model), held.files):
                return held.files[0]
        quant = quant or held.quant
    return prepare.from_repository(repository, repo, quant, progress, check, entry=entry, updates=True)
