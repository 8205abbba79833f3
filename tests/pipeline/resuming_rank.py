"""A rank whose model resumes from a snapshot, and then from disk. It gives no context."""

import sys
from pathlib import Path

import numpy as np

import quantkit
from tests.pipeline.rank import OPTIONS

TOKENS = np.random.default_rng(0).integers(300, size=900).tolist()
MARK = 150


def resumed(model):
    """How many tokens each of three prompts reused, and the logits after them."""
    engine, results = model._engine, []
    for tokens in (TOKENS, [*TOKENS[:MARK], 1, 2], TOKENS[:]):
        if len(results) == 2:
            engine._cache._archive.folder.flush()
            engine.clear()
        results.append((engine.begin(tokens, [MARK]), engine.next_logits(tokens, growing=True)))
    return zip(*results, strict=True)


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    model = quantkit.load(sys.argv[1], pipeline=True, prompt_cache=folder, **OPTIONS)
    reused, logits = resumed(model)
    np.savez(folder / "results.npz", reused=reused, logits=logits, context=model.context)
