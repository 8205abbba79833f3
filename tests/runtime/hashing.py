"""A model whose logits are a hash of all that a row has seen, to check the cache manager's books."""

from functools import reduce
from itertools import accumulate
from types import SimpleNamespace

import numpy as np

from quantkit.format import open_gguf
from quantkit.runtime.cache.manager import CacheManager
from quantkit.runtime.cache.step import NO_SLOT, PAGE, Store, pages_for
from quantkit.runtime.cache.windows import WindowSizes
from quantkit.runtime.engine import Engine
from quantkit.runtime.generate.batch import Batch
from quantkit.runtime.options.settings import Settings


def mixed(state, token):
    return (state * 1009 + token + 1) % 16_777_213  # float32 holds it


def truth(tokens):
    return reduce(mixed, tokens, 0)


class Hasher:
    """It checks each step against what `Step` promises the devices. A window's cell holds the hash so far."""

    rows, layout = 100, "hashes"

    def __init__(self, page_count, slots, windows=None):
        self.cells, self.states, self.windows = np.full((page_count, PAGE), -1), np.full(slots, -1), windows
        self.seen = np.full((windows.page_count + windows.host_page_count if windows else 0, PAGE), -1)
        self.stores = dict(zip(Store, (self.cells, self.seen, self.states[:, None]), strict=True))
        self.computed, self.saved, self.steps, self.failure = 0, 0, [], None

    def copy_page(self, source, target, windowed=False):
        cells = self.seen if windowed else self.cells
        cells[target] = cells[source]
        self.saved += windowed and target >= self.windows.page_count

    def read(self, kind, number):
        return self.stores[kind][number].copy().view(np.uint8)

    def write(self, kind, number, data):
        self.stores[kind][number] = data.view(np.int64)

    def run(self, step):
        self.cells.reshape(-1)[step.cells] = step.tokens
        self.computed += len(step.tokens)
        self.steps.append(step.tokens.tolist())
        after = self._scan(step) if len(self.states) else None
        if self.windows:
            self._look(step)
        if failure := self.failure:
            self.failure = None
            raise failure
        logits = [
            truth(self.cells[step.pages[step.sequences[row]]].ravel()[: step.positions[row] + 1].tolist())
            for row in step.logit_rows
        ]
        assert after is None or [after[row] for row in step.logit_rows] == logits
        return np.array(logits, np.float32).reshape(-1, 1)

    def _look(self, step):
        assert step.window_pages.shape == step.pages.shape
        assert step.window_pages.max() < self.windows.page_count
        checks = []
        for sequence, (pages, windows) in enumerate(zip(step.pages, step.window_pages, strict=True)):
            own = step.positions[step.sequences == sequence]
            tokens = self.cells[pages].ravel()[: own[-1] + 1].tolist()
            hashes = np.array(list(accumulate(tokens, mixed, initial=0))[1:])
            self.seen[windows[own // PAGE], own % PAGE] = hashes[own]
            sight = np.arange(max(own[0] - self.windows.reach * PAGE, 0), own[-1] + 1)
            checks.append(((windows[sight // PAGE], sight % PAGE), hashes[sight]))
        assert all((self.seen[cells] == want).all() for cells, want in checks)

    def _scan(self, step):
        after, targets = [], step.state_runs[:, 3].tolist()
        assert len(set(targets)) == len(targets)
        for index, (first, rows, source, target) in enumerate(step.state_runs.tolist()):
            assert first == len(after)
            (sequence,) = set(step.sequences[first : first + rows])
            if first and sequence == step.sequences[first - 1]:
                assert source == targets[index - 1]
            else:
                assert source == target or source not in targets
                assert (source == NO_SLOT) == (step.positions[first] == 0)
            state = 0 if source == NO_SLOT else int(self.states[source])
            after += [state := mixed(state, token) for token in step.tokens[first : first + rows].tolist()]
            self.states[target] = state
        assert len(after) == len(step.tokens)
        return after


def windows_for(sequences, snapshots, reach=2):
    """With only two pages for a step, so that many are cut."""
    return WindowSizes(reach, sequences, sequences * (reach + 1) + 2, snapshots * (reach + 1), True)


def batch_with(state_slots, context=1280, windows=None, archive=None):
    model = Hasher(pages_for(context), state_slots, windows)
    cache = CacheManager(model, pages_for(context), state_slots, windows, archive)
    engine = SimpleNamespace(
        loaded_plan=lambda: model,
        new_cache=lambda one_user: cache,
        check_logits=len,
        vision=None,
        step_end=lambda _, stop: stop,
    )
    return Batch(engine, 4), model


def engine_with(path, context=4096, **settings):
    engine, pages = Engine(open_gguf(path), Settings(context=context, **settings)), pages_for(context)
    engine.run_through(model := Hasher(pages, engine.state_slots, engine.caches.windows(pages)))
    return engine, model
