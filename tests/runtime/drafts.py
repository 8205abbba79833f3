"""Models with draft heads, and a clock by which drafts pay or do not."""

import numpy as np

from quantkit.format import open_gguf
from quantkit.reference.decode import decode
from quantkit.runtime.generate import batch, drafting, reply
from quantkit.runtime.generate.stream import Stream
from quantkit.runtime.plan import Plan
from tests import tiny_parts as parts
from tests.tiny_decoders import DECODERS
from tests.tiny_models import CASES, Tiny

_THIRD = {"block_count": 3, "nextn_predict_layers": 1}


def _with_norms(case, *norms):
    return Tiny(**vars(case) | {"block": (*case.block, parts.draft_head(*norms))})


HEADS = {
    **{name: CASES[name].but(_THIRD) for name in ("qwen35", "qwen35moe", "qwen3next", "bailingmoe2")},
    "glm4moe": DECODERS["glm4moe"].but(_THIRD),
    "glm4": _with_norms(DECODERS["glm4"], "nextn.shared_head_norm").but(_THIRD),
    "deepseek2": _with_norms(CASES["deepseek2"], "nextn.shared_head_norm").but(_THIRD),
    "nemotron_h_moe": _with_norms(
        CASES["nemotron_h_moe"], "nextn.shared_head_norm", "post_attention_norm"
    ).but(
        {
            "block_count": 4,
            "nextn_predict_layers": 1,
            "attention.head_count_kv": [0, 2, 0, 2],
            "feed_forward_length": [0, 0, 256, 256],
        }
    ),
}


def values_of(path):
    return {
        name: decode(tensor.data, tensor.ggml_type).reshape(tensor.shape)
        for name, tensor in open_gguf(path).tensors.items()
    }


def write_guessable(case, path, strength=0.25):
    """Its blocks are weak, so that the embedding says much of what follows. The head passes that on."""
    weights = values_of(case.write(path))
    tensors = {
        name: values * np.float32(strength)
        for name, values in weights.items()
        if any(part in name for part in ("attn_output", "ffn_down", "ssm_out"))
    }
    for name, values in weights.items():
        if "eh_proj" in name:
            tensors[name] = np.eye(*values.shape, dtype=np.float32) + values * np.float32(0.05)
        elif "enorm" in name:
            tensors[name] = np.ones_like(values)
        elif "shared_head_norm" in name or "layer_output_norm" in name:
            tensors[name] = weights["output_norm.weight"]
    return case.write(path.with_name(f"guessable-{path.name}"), tensors=tensors)


def guesses(model, tokens, further=()):
    """The head's logits after the tokens, with 5 for the last, and then after each further one."""
    engine, tokens = model._engine, tokens[:-1]
    engine.next_logits(tokens, growing=True)
    sequence = engine.reserve(tokens, len(tokens) + 1 + len(further))
    drafts = (list(further[:count]) for count in range(len(further) + 1))
    return np.concatenate([engine.head.logits([(sequence, [*tokens, 5], draft)]) for draft in drafts])


class Clock:
    """A step of a model takes 1, and `row` for each further row. A head's or a `cheap` plan's takes less."""

    def __init__(self, monkeypatch, row=0.02, guess=0.05):
        self.now, self.rows, self.cheap, run = 0.0, [], [], Plan.run

        def timed(plan, step, *hidden):
            is_guess = plan in self.cheap or not plan._recording.layers
            self.rows += [] if is_guess else [len(step.tokens)]
            self.now += (guess if is_guess else 1) * (1 + row * (len(step.tokens) - 1))
            return run(plan, step, *hidden)

        monkeypatch.setattr(Plan, "run", timed)
        for module in (batch, drafting, reply):
            monkeypatch.setattr(module, "perf_counter", lambda: self.now)


def look_up_in(monkeypatch, truth, wrong_every):
    """The lookup then knows the reply, but for some of its tokens."""
    guesses = [token + (place % wrong_every == 0) for place, token in enumerate(truth)]
    looked_up = Stream.looked_up

    def knowing(stream, most):
        stream._lookup.continuation = lambda most: (32, guesses[len(stream.tokens) :][:most])
        return looked_up(stream, most)

    monkeypatch.setattr(Stream, "looked_up", knowing)
