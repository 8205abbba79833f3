"""Tokenizers and sentence-transformers' files, to put beside a checkpoint's weights."""

import string

import numpy as np

from tests.convert.checkpoints import added_token, save_weights, write_json
from tests.embed.models import WORDS, word_pieces


def write_word_piece(folder, lowercase=True):
    tokens = word_pieces()
    model = {"type": "WordPiece", "vocab": {token: number for number, token in enumerate(tokens)}}
    model |= {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    flags = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": lowercase}
    ends = {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]}
    _write(folder, tokens[:5], model, {"type": "BertNormalizer", **flags}, {"type": "BertPreTokenizer"}, ends)


def write_unigram(folder):
    special, letters = ["<s>", "<pad>", "</s>", "<unk>"], "▁" + string.ascii_letters + string.digits + ".,"
    pieces = [*letters, *(word for word in WORDS), *(f"▁{word}" for word in WORDS)]
    scores = np.random.default_rng(0).uniform(-12, -2, len(pieces)).astype(np.float32).tolist()
    model = {
        "type": "Unigram",
        "unk_id": 3,
        "vocab": [*([t, 0.0] for t in special), *zip(pieces, scores, strict=True)],
    }
    steps = [
        {"type": "WhitespaceSplit"},
        {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
    ]
    ends = {
        "type": "RobertaProcessing",
        "cls": ["<s>", 0],
        "sep": ["</s>", 2],
        "trim_offsets": True,
        "add_prefix_space": True,
    }
    _write(folder, special, model, None, {"type": "Sequence", "pretokenizers": steps}, ends)


def _write(folder, special, model, normalizer, pre_tokenizer, post_processor):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [added_token(number, text) | flags for number, text in enumerate(special)]
    parts = {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "post_processor": post_processor}
    write_json(folder / "tokenizer.json", {"version": "1.0", "added_tokens": added, **parts, "model": model})


def write_modules(folder, pooling, limit=None, dense=()):
    """`dense` has (weight, bias or None, activation) for each such module."""
    paths = {"": "Transformer", "1_Pooling": "Pooling"}
    paths |= {f"{2 + index}_Dense": "Dense" for index in range(len(dense))} | {"9_Normalize": "Normalize"}
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in paths.items()]
    write_json(folder / "modules.json", listed)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": limit, "do_lower_case": False})
    (folder / "1_Pooling").mkdir()
    write_json(
        folder / "1_Pooling/config.json", {"pooling_mode_max_tokens": False, f"pooling_mode_{pooling}": True}
    )
    for index, (weight, bias, activation) in enumerate(dense, 2):
        (own := folder / f"{index}_Dense").mkdir()
        sizes = {"out_features": weight.shape[0], "in_features": weight.shape[1], "bias": bias is not None}
        write_json(own / "config.json", sizes | {"activation_function": f"torch.nn.modules.{activation}"})
        save_weights(
            own / "model.safetensors",
            {"linear.weight": weight} | ({} if bias is None else {"linear.bias": bias}),
        )
