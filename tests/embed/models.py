"""Tiny random embedding models and rerankers, laid out as llama.cpp's converter writes them."""

import string

import numpy as np

from tests.tiny_models import CASES, YARN, Tiny

WIDTH, CONTEXT, VOCAB = 256, 320, 512
WORDS = ["the", "river", "rose", "town", "cafe", "no", "body", "day"]
TEXTS = [
    "The river rose.",
    "Nobody in the Café could say why it rose, on day 17 or on any other day.",
    "a",
    "the town, " * 30,
]
_MEAN, _CLS, _LAST, _RANK = 1, 2, 3, 4


def word_pieces():
    """As BERT spells them."""
    letters = string.ascii_lowercase + string.digits
    inner = [f"##{piece}" for piece in (*letters, "body", "ing")]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *string.punctuation, *WORDS, *inner]
    return tokens + [f"[unused{number}]" for number in range(VOCAB - len(tokens))]


def _word_piece_keys():
    tokens = word_pieces()
    spelled = tokens[:5] + [token[2:] if token.startswith("##") else f"▁{token}" for token in tokens[5:]]
    keys = {
        "model": "bert",
        "tokens": spelled,
        "token_type": [3] * 5 + [1] * (VOCAB - 5),
        "token_type_count": 2,
    }
    keys |= dict.fromkeys(("scores", "merges", "add_bos_token", "add_eos_token", "add_space_prefix"))
    keys |= {
        f"{role}_token_id": number
        for number, role in enumerate(["padding", "unknown", "bos", "seperator", "mask"])
    }
    keys["eos_token_id"] = 3
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": None}


def _affine(**shapes):
    return lambda block: {
        name: size
        for stem, shape in shapes.items()
        for name, size in ((stem, shape), (f"{stem}.bias", shape[:1]))
    }


def _plain(**shapes):
    return lambda block: shapes


def _experts_in_odd_blocks(block):
    if block.index % 2 == 0:
        return _affine(ffn_up=_SQUARE, ffn_down=_SQUARE)(block)
    return {"ffn_gate_inp": (4, WIDTH), "ffn_up_exps": (4, *_SQUARE), "ffn_down_exps": (4, *_SQUARE)}


def _encoder(architecture, keys, block, *outer):
    unused = [*YARN, "rope.freq_base", "attention.layer_norm_rms_epsilon", "attention.head_count_kv"]
    usual = dict.fromkeys([*unused, "attention.key_length", "attention.value_length"])
    usual |= {"context_length": CONTEXT, "attention.head_count": 4, "attention.causal": False}
    usual |= {"attention.layer_norm_epsilon": 1e-5}
    norms = _affine(attn_output_norm=(WIDTH,), layer_output_norm=(WIDTH,))
    embeddings = _plain(**{"token_embd_norm.bias": (WIDTH,), "token_types": (2, WIDTH)})
    return Tiny(
        architecture,
        usual | keys,
        (norms, *block),
        output_norm="token_embd_norm",
        outer=(embeddings, *outer),
        tied_output=True,
    )


_SQUARE = (WIDTH, WIDTH)
_BERT = [
    _affine(**dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"], _SQUARE))
]
_FUSED = {"attn_qkv": (3 * WIDTH, WIDTH), "attn_output": _SQUARE}
_POSITIONS = _plain(position_embd=(CONTEXT, WIDTH))
_ROPE = {"rope.freq_base": 1000.0}
_GEMMA, _QWEN = CASES["gemma3"], CASES["qwen3"]
_NO_SCALING = dict.fromkeys([*YARN, "final_logit_softcapping"]) | {"context_length": CONTEXT}

MODELS = {
    "bert": _encoder("bert", {"pooling_type": _CLS}, _BERT, _POSITIONS),
    "bert-reranker": _encoder(
        "bert", {}, _BERT, _POSITIONS, _affine(**{"cls": _SQUARE, "cls.output": (1, WIDTH)})
    ),
    "nomic-bert": _encoder(
        "nomic-bert",
        {"pooling_type": _MEAN, **_ROPE},
        [_plain(**_FUSED, ffn_gate=_SQUARE, ffn_up=_SQUARE, ffn_down=_SQUARE)],
    ),
    "nomic-bert-moe": _encoder(
        "nomic-bert-moe",
        {"pooling_type": _MEAN, "moe_every_n_layers": 2, "expert_count": 4, "expert_used_count": 2, **_ROPE},
        [_affine(**_FUSED), _experts_in_odd_blocks],
    ),
    "gemma-embedding": Tiny(
        "gemma-embedding",
        _GEMMA.keys | _NO_SCALING | {"pooling_type": _MEAN, "dense_2_feat_out": 96, "dense_3_feat_in": 96},
        _GEMMA.block,
        outer=[_plain(dense_2=(96, WIDTH), dense_3=(WIDTH, 96))],
        tied_output=True,
    ),
    "qwen3": _QWEN.but(_NO_SCALING | {"pooling_type": _LAST}),
    "qwen3-reranker": Tiny(
        "qwen3",
        _NO_SCALING | {"pooling_type": _RANK, "classifier.output_labels": ["yes", "no"]},
        _QWEN.block,
        outer=[_plain(**{"cls.output": (2, WIDTH)})],
        tied_output=True,
    ),
}
EMBEDDERS = [name for name in MODELS if "reranker" not in name]


def write_encoder(path, name="bert", *, metadata=None, **options):
    """Any of MODELS. The options are `Tiny.write`'s."""
    own = _word_piece_keys() if "bert" in name else {}
    if name == "qwen3-reranker":
        own["tokenizer.chat_template.rerank"] = "<|im_start|>Is {document} about {query}?<|im_end|>"
    return MODELS[name].write(path, vocab=VOCAB, metadata=own | (metadata or {}), **options)


def cosines(one, other):
    return (one * other).sum(-1) / np.linalg.norm(one, axis=-1) / np.linalg.norm(other, axis=-1)
