"""The source `auto`: text that the model writes itself, or the prompts alone if it cannot write."""

import logging
import random
from dataclasses import replace

import numpy as np

from quantkit.format import GGUFFile
from quantkit.notices import no_notices
from quantkit.quantizer.quantization import ProgressBars
from quantkit.quantizer.texts.prompts import all_prompts
from quantkit.quantizer.texts.store import Store, key_of
from quantkit.quantizer.texts.writer import quick_copy, write
from quantkit.quantizer.texts.writing import Author, Writing
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.text.chunks import Chunks, cut
from quantkit.text.tokenizer import Tokenizer

USUAL_TOKENS = 1 << 15
_LOG = logging.getLogger("quantkit")


class OwnText:
    """Construction checks the model from its headers."""

    def __init__(
        self, file: GGUFFile, tokenizer: Tokenizer, settings: Settings, size: int, held_out: bool
    ) -> None:
        self._file, self._size, self._held_out = file, size, held_out
        self._settings, self._tokenizer = replace(settings, context=size), tokenizer
        with no_notices():
            self._engine = Engine(file, self._settings)
        self.prompts = self._prompts_alone() if self._engine.pooling else None
        """All that there is, for a model that makes vectors."""

    def _prompts_alone(self) -> Chunks:
        prompts = all_prompts(self._held_out)
        random.Random(0).shuffle(prompts)
        tokens = self._tokenizer.encode("\n\n".join(prompts), parse_special=False)
        return cut(np.resize(tokens, max(len(tokens), self._size)).tolist(), self._tokenizer, self._size)

    def chunks(self, count: int, bars: ProgressBars) -> Chunks:
        if self.prompts is not None:
            _LOG.info("%s cannot write, so it reads the prompts that come with quantkit.", self._file.path)
            return self.prompts[:count]
        store = Store(key_of(self._file, self._settings, self._size, self._held_out))
        if (written := store.load()).keys() >= set(range(count)):
            _LOG.info("Using the text that the model wrote before.")
        else:
            written = self._write(store, count, bars)
        return cut([token for n in range(count) for token in written[n]], self._tokenizer, self._size)

    def _write(self, store: Store, count: int, bars: ProgressBars) -> dict[int, list[int]]:
        author = Author(self._file, self._tokenizer, self._size, self._engine.trained_context, self._held_out)
        with store.filling() as scratch:
            written = store.load()  # another process may have been at work
            jobs = [Writing(author, number) for number in range(count) if number not in written]
            total = sum(job.length for job in jobs)

            def keep_finished() -> None:
                if new := {j.number: j.chunk for j in jobs if j.is_over and j.number not in written}:
                    written.update(new)
                    store.save(written)

            keep_finished()  # a prompt may fill a short chunk
            if unfinished := [job for job in jobs if not job.is_over]:
                _LOG.info("The model writes %s chunk(s) of %s tokens.", f"{len(jobs):,}", f"{self._size:,}")
                with (
                    quick_copy(self._file, self._settings, scratch / "writer.gguf", bars) as copy,
                    bars("Writing text") as advance,
                ):

                    def step() -> None:
                        keep_finished()
                        advance(sum(min(len(job.tokens), job.length) for job in jobs), total)

                    write(copy, self._settings, unfinished, step)
        return written
