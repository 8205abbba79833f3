"""Finds the most exact weights that a MODEL has, to quantize from or to compare with."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from quantkit.convert.applying import merged_header, merged_source
from quantkit.convert.folder import is_checkpoint
from quantkit.errors import ArgumentError
from quantkit.format import GGUFFile, open_gguf
from quantkit.notices import no_notices
from quantkit.quantizer.recipes import Recipe
from quantkit.quantizer.source import Source, gguf_source
from quantkit.runtime.options.adapters import ScaledAdapter
from quantkit.sources.gguf_choice import GGUFChoice
from quantkit.sources.hub_cache import at_hand
from quantkit.sources.resolve import resolve_model
from quantkit.sources.spec import parse_spec

if TYPE_CHECKING:
    from quantkit.convert.checkpoint import Checkpoint
    from quantkit.sources.hub import Repository

Progress = Callable[[int, int], None]
_MOST_EXACT_FIRST = ("BF16", "F16", "F32")


class Origin:
    """A checkpoint is read as it is, unless MODEL names a QUANT. Construction fetches no weights."""

    def __init__(self, spec: str | os.PathLike[str]) -> None:
        self.spec = spec
        """What to give `resolve_model` for a file that can run."""
        self._checkpoint: Checkpoint | None = None
        self._repository: Repository | None = None
        self.adapters: Sequence[ScaledAdapter] = ()
        model = parse_spec(spec)
        if model.quant:
            return
        if isinstance(model.location, str):
            self.spec = model.location
            self._look_on_hub(model.location)
        elif os.path.isdir(model.location) and is_checkpoint(model.location):
            from quantkit.sources.prepare import local_checkpoint

            self._checkpoint = local_checkpoint(model.location)

    def merge(self, adapters: Sequence[ScaledAdapter]) -> None:
        """Into what `header` and `open` give."""
        self.adapters = adapters
        if self._checkpoint:
            self._checkpoint.merge(adapters)

    def _look_on_hub(self, repo: str) -> None:
        from quantkit.sources import hub, prepare
        from quantkit.sources.hub_errors import UnreachableError

        try:
            found = prepare.look_up(repo)
        except UnreachableError:
            self.spec = _cached_unquantized(repo) or repo  # or else `resolve_model` explains
            return
        if not isinstance(found, hub.Repository):
            self._checkpoint = found
        elif found.has_checkpoint:
            self._checkpoint, self._repository = found.checkpoint_without_weights(), found
        elif name := next(filter(GGUFChoice(repo, found.sizes).matching, _MOST_EXACT_FIRST), None):
            self.spec = f"{repo}:{name}"

    @property
    def is_checkpoint(self) -> bool:
        return self._checkpoint is not None

    def header(self, progress: Progress) -> GGUFFile:
        """Without downloading or converting any weights."""
        if self._checkpoint:
            return self._checkpoint.header()
        return merged_header(self._stored_header(progress), self.adapters)

    def _stored_header(self, progress: Progress) -> GGUFFile:
        from quantkit.sources.preview import preview

        found = preview(self.spec, progress, every_model=False)
        assert not isinstance(found, dict)
        return found

    def open(self, progress: Progress, check: Callable[[GGUFFile], object]) -> Source:
        """`check` is given the headers before any weight is downloaded or converted, and may raise."""
        if self._checkpoint is None:
            path = resolve_model(self.spec, progress, lambda file: check(merged_header(file, self.adapters)))
            return merged_source(gguf_source(open_gguf(path)), self.adapters)
        check(self._checkpoint.header())
        if self._repository:
            self._repository.download_weights(self._checkpoint)
        return self._checkpoint.source()

    def write_projector(self, model: Path, recipe: Recipe, progress: Progress) -> None:
        """A checkpoint's, beside the model that was made of it. Call `open` first."""
        if self._checkpoint:
            from quantkit.sources.prepare import write_projector

            write_projector(self._checkpoint, model, recipe, progress)

    def runnable(self, progress: Progress, check: Callable[[GGUFFile], object]) -> GGUFFile:
        """The same weights as a file. A checkpoint is converted without quantizing it."""
        if self._checkpoint is None:
            return open_gguf(resolve_model(self.spec, progress, check))
        if self._repository:
            from quantkit.convert.checkpoint import outlined

            with no_notices():
                headers = outlined(self._checkpoint, "F16")
            check(headers)
            self._repository.download_weights(self._checkpoint)
        return open_gguf(resolve_model(f"{self.spec}:{self._checkpoint.exact_type()}", progress, check))


def open_base(spec: str, progress: Progress, check: Callable[[GGUFFile], object]) -> GGUFFile:
    """A model to compare others with. It is quantized only if `spec` names such a file or QUANT."""
    model = parse_spec(spec)
    if model.quant or not isinstance(model.location, str):
        return Origin(spec).runnable(progress, check)

    def require_unquantized(file: GGUFFile) -> None:
        if packed := [
            one.type for one in file.tensors.values() if not one.refusal and one.ggml_type.block_size > 1
        ]:
            raise ArgumentError(
                f"No unquantized model of {spec} was found to compare with: the one at hand has {packed[0]} "
                "tensors. "
                "Give the original checkpoint, or add :QUANT to compare with a quantized file."
            )

    def check_both(headers: GGUFFile) -> None:
        require_unquantized(headers)
        check(headers)

    file = Origin(_cached_unquantized(model.location) or spec).runnable(progress, check_both)
    require_unquantized(file)  # what was cached has not been checked
    return file


def _cached_unquantized(repo: str) -> str | None:
    return next((f"{repo}:{name}" for name in _MOST_EXACT_FIRST if at_hand(repo, name)), None)
