"""Chunks from several sources, which take turns."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from quantkit.checks import AUTO
from quantkit.errors import ArgumentError
from quantkit.format import GGUFFile
from quantkit.notices import no_notices
from quantkit.quantizer.quantization import ProgressBars
from quantkit.quantizer.texts.logs import Log, is_log
from quantkit.quantizer.texts.own import USUAL_TOKENS, OwnText
from quantkit.runtime.options.settings import Settings
from quantkit.text.chunks import Chunks, Corpus
from quantkit.text.tokenizer import Tokenizer


class Texts:
    """A source is the string "auto", a text file or a chat log. Construction reads and checks the files.

    With `held_out`, the model writes from other prompts and seeds than it is ever calibrated on.
    """

    def __init__(
        self,
        sources: Sequence[str | os.PathLike[str]],
        *,
        parse_special: bool = False,
        held_out: bool = False,
    ) -> None:
        if not sources:
            raise ArgumentError(f"There is no text. Give a file, or {AUTO} to let the model write one.")
        self._parse_special, self._held_out = parse_special, held_out
        paths = dict.fromkeys(map(_path_of, sources))
        self._sources = [path and _read(path) for path in paths]
        """None stands for the model."""
        self.files = tuple(path for path in paths if path)
        self.is_written_by_model = None in paths
        self.names = tuple(path.name if path else f"{AUTO} (model-written)" for path in paths)
        self.name = ", ".join(self.names)
        self._cut: dict[object, Chunks] = {}

    def chunks(
        self,
        file: GGUFFile,
        settings: Settings,
        size: int,
        limit: int | None,
        progress_bar: ProgressBars,
        most: int | None = None,
    ) -> Chunks:
        """[chunks, size]: the first `limit`. Without one, at most `most`, taken evenly from each file."""
        return self._mixed(file, settings, size, limit, most, lambda own, n: own.chunks(n, progress_bar))

    def outline(
        self, header: GGUFFile, settings: Settings, size: int, limit: int | None, most: int | None = None
    ) -> Chunks:
        """The same from headers alone, with zeros in the chunks that are the model's."""
        return self._mixed(header, settings, size, limit, most, lambda _, n: np.zeros((n, size), np.int32))

    def _mixed(
        self,
        file: GGUFFile,
        settings: Settings,
        size: int,
        limit: int | None,
        most: int | None,
        write: Callable[[OwnText, int], Chunks],
    ) -> Chunks:
        tokenizer = Tokenizer(file)
        parts = [
            self._chunks_of(source, file, tokenizer, size, limit, most)
            if source
            else OwnText(file, tokenizer, settings, size, self._held_out)
            for source in self._sources
        ]
        offers = [_offer(part, limit or max(USUAL_TOKENS // size, 1)) for part in parts]
        turns = sorted((n, source) for source, offer in enumerate(offers) for n in range(offer))[
            : limit or most
        ]
        if limit and len(turns) < limit:
            name = ", ".join(map(str, self.files)) or self.name
            logging.getLogger("quantkit").warning(
                "%s fills only %d of the %d chunks asked for.", name, len(turns), limit
            )
        chunks, owners = np.empty((len(turns), size), np.int32), np.array([source for _, source in turns])
        for source, part in enumerate(parts):
            if not (count := int((owners == source).sum())):
                raise ArgumentError(
                    f"{len(turns)} chunk(s) leave none for {self.names[source]}. Give more (--chunks), or "
                    "fewer texts."
                )
            if isinstance(part, OwnText):
                chunks[owners == source] = write(part, count)
            else:
                chunks[owners == source] = part[np.arange(count) * (count if limit else len(part)) // count]
        return chunks

    def _chunks_of(
        self,
        source: Corpus | Log,
        file: GGUFFile,
        tokenizer: Tokenizer,
        size: int,
        limit: int | None,
        most: int | None,
    ) -> Chunks:
        """They are kept, as a long text takes long to tokenize."""
        key = source, size, limit, most, hash(tuple(tokenizer.vocabulary.tokens))
        if key in self._cut:
            return self._cut[key]
        if isinstance(source, Log):
            chunks = source.chunks(file, tokenizer, size, limit or most, self._parse_special)
        else:
            with no_notices():  # another source may make up for a short one
                chunks = source.chunks(tokenizer, size, limit, parse_special=self._parse_special)
        return self._cut.setdefault(key, chunks)


def _path_of(source: str | os.PathLike[str]) -> Path | None:
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"{source!r:.60} is not a text. Give the path of a file, or {AUTO!r}.")
    return None if isinstance(source, str) and source.lower() == AUTO else Path(source).expanduser()


def _read(path: Path) -> Corpus | Log:
    corpus = Corpus(path)
    return Log(path, corpus.text) if is_log(path, corpus.text) else corpus


def _offer(part: Chunks | OwnText, wanted: int) -> int:
    if not isinstance(part, OwnText):
        return len(part)
    return wanted if part.prompts is None else min(wanted, len(part.prompts))
