"""A user's program, as each rank runs it. It notes the weights that it reads."""

import sys
from pathlib import Path

import numpy as np

import quantkit
from quantkit.graph.weights import Weights

TOKENS = np.random.default_rng(0).integers(300, size=600).tolist()
OPTIONS = {"device": "cpu", "threads": 1}


def begun(model):
    """Most of its prompt needs no logits, and so is pipelined."""
    return model.complete(model.tokenizer.decode(TOKENS[:280]), max_tokens=8, temperature=0)


def reply(model):
    return "".join(begun(model))


def logits_from_a_copied_page(model):
    """Those of position 10, for a prompt that shares a part of a page."""
    model.logits(TOKENS[:10])
    return model._engine.next_logits(TOKENS[:11])


def main(path, folder, rank, context):
    read, names = Weights.read, (folder / f"read-{rank}.txt").open("w", buffering=1)
    Weights.read = lambda weights, name: (print(name, file=names), read(weights, name))[1]
    try:
        model = quantkit.load(path, context=context, pipeline=True, **OPTIONS)
        np.savez(
            folder / "results.npz",
            logits=model.logits(TOKENS),
            reply=reply(model),
            again="".join(second := begun(model)),
            statistics=second.statistics(),
            copied=logits_from_a_copied_page(model),
        )
        print("ready", flush=True)
        sys.stdin.readline()
        model.logits(TOKENS[:3])
    except quantkit.Error as error:
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
