"""Picks one model among a repository's GGUF files."""

import re
from collections.abc import Iterable
from contextlib import suppress

from quantkit.errors import ArgumentError, StorageError
from quantkit.format.sidecars import models_among

_GGUF_NAME = re.compile(r"(?P<model>.*?)(?:-(?P<number>\d{5})-of-(?P<count>\d{5}))?\.gguf", re.I)
_QUANT_IN_NAME = re.compile(r"(?<![a-z0-9])(?:[IT]?Q\d\w*|B?FP?16|FP?32|(?:MX|NV)FP4\w*)", re.I)
_USUAL = ("Q4_K_M", "Q8_0")


class GGUFChoice:
    def __init__(self, repo: str, file_names: Iterable[str]) -> None:
        self._repo = repo
        self._files: dict[str, list[re.Match[str]]] = {}
        for match in filter(None, map(_GGUF_NAME.fullmatch, sorted(file_names))):
            self._files.setdefault(match["model"], []).append(match)
        self.models = models_among(self._files)

    def matching(self, quant: str) -> str | None:
        """The model with `quant` as a whole word in its name: F16 is not BF16, nor Q4_K Q4_K_M."""
        word = _spellings(quant)
        in_name = rf"(?<![a-z0-9]){word}(?![a-z0-9_])"
        as_written = in_name.replace(word, re.escape(quant))
        # The whole name first. Q2_K means UD-Q2_K only if the repository has no plain Q2_K.
        for pattern in (f"^{word}$", f"/{word}$", rf"(?<!-ud-){as_written}", rf"(?<!-ud-){in_name}", in_name):
            found = [model for model in models_among(self._files, quant) if re.search(pattern, model, re.I)]
            if len(found) == 1:
                return found[0]
            if found:
                raise ArgumentError(
                    f"{self._repo} has {len(found)} models that match {quant}: {', '.join(found[:8])}. "
                    "Put more of the file's name after the colon."
                )
        return None

    def default(self, *, usual_only: bool = False) -> str | None:
        """As in llama.cpp: the first Q4_K_M, else the first Q8_0, else the first of all."""
        words = [rf"(?:^|[-./]){quant}(?:[-.]|$)" for quant in _USUAL] + ([] if usual_only else [""])
        return next((model for word in words for model in self.models if re.search(word, model, re.I)), None)

    def certain(self, quant: str | None) -> str | None:
        """For some of a repository's files: a choice that its other files are unlikely to overturn."""
        ending = rf"(?<![a-z0-9])(?<!-ud-){_spellings(quant)}$" if quant else "."
        # The empty name stands for a model that is not here, beside which m-MTP-Q4_0 is a draft head.
        found = [one for one in models_among([*self._files, ""], quant or "") if re.search(ending, one, re.I)]
        if not quant:
            return GGUFChoice(self._repo, (f"{model}.gguf" for model in found)).default()
        return found[0] if len(found) == 1 else None

    def label(self, model: str) -> str:
        """A short QUANT that selects the model."""
        usual = _usual_label(model)
        for label in (usual, f"UD-{usual}", model.rpartition("/")[2]):
            with suppress(ArgumentError):
                if self.matching(label) == model:
                    return label
        return model

    def files(self, model: str) -> list[str]:
        matches = self._files[model]
        if whole := [match[0] for match in matches if not match["count"]]:
            return whole[:1]
        count = int(matches[0]["count"])
        shards = {int(match["number"]): match[0] for match in matches if int(match["count"]) == count}
        numbers = range(1, max(count, 1) + 1)
        if missing := [number for number in numbers if number not in shards]:
            raise StorageError(
                f"{self._repo} is missing the shard {model}-{missing[0]:05}-of-{count:05}.gguf. "
                "Choose another type, or try again when its upload has finished."
            )
        return [shards[number] for number in numbers]

    def labels(self) -> list[str]:
        """What to write after the colon for each model."""
        return list(dict.fromkeys(map(_usual_label, self.models)))


def _usual_label(model: str) -> str:
    return str((_QUANT_IN_NAME.findall(model) or [model.rpartition("/")[2]])[-1])


def _spellings(quant: str) -> str:
    """A pattern. F16 is also written fp16."""
    return re.sub(r"^(b?)fp?(16|32)$", r"\1fp?\2", re.escape(quant.lower().removesuffix(".gguf")))
