"""Small seeded vocabularies, and text that is hard to split.

Any two characters of ALPHABET can merge, so a cut in the wrong place changes the ids.
"""

import itertools
import random
from functools import cache

import gguf
from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from quantkit.format import open_gguf
from quantkit.text.tokenizer import Tokenizer

ALPHABET = (
    "abdelmrstvAELRST0123 \t\n\r\x0b\x1c\x85\xa0\u2003\u2028\u3000'.,!/-(|`~$<>_"
    "\xe9\xc9\u017f\u01c5\u02b0\u0301\u093f\u0915\u0436\u0416\u0e01\u4e2d\u6587\u3042\u30ab\ud55c\u3105"
    "\U00020000\uf900\u3005\xb2\u0663\u2167\u3002\uff0c\u2019\u2026\u20ac\u200d\ufe0f\ufeff\u2581\U0001f999"
)
# Tokens that no merge leads to: only a family that looks up whole words finds them.
WHOLE_WORDS = (" zebra", "\n\n\n\n\n")
_FRAGMENTS = (
    *("'s", "'T", "'re", "'LL", "'ve", "'d", "'m", "  ", "    ", "\r\n", "\n\n", " \n ", "1230123", "3.01"),
    *(" Best", "arEa", " TEST", "<s>", "</s>", "<|im_end|>", "<think>", "nk>lo", "<|im_", "z", "\U0001f600"),
    *WHOLE_WORDS,
)
CONTROL = ("<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>")
USER_DEFINED = ("<think>", "</think>", "ink>long")


def nasty_text(seed, length):
    rng = random.Random(seed)
    return "".join(rng.choice(_FRAGMENTS if rng.random() < 0.3 else ALPHABET) for _ in range(length))


@cache
def _merges(letters):
    """Every pair of the letters, then some longer pieces, in a seeded order."""
    rng = random.Random(0)
    merges = list(itertools.product(letters, repeat=2))
    pairs = ["".join(pair) for pair in merges]
    merges += [(rng.choice(pairs), rng.choice(letters)) for _ in range(3000)]
    merges += [(letter * 2, letter * 2) for letter in letters]
    rng.shuffle(merges)
    return merges


def _metadata(model, pieces, byte_tokens, added):
    types = dict.fromkeys(CONTROL, TokenType.CONTROL) | {"<unk>": TokenType.UNKNOWN}
    types |= dict.fromkeys(USER_DEFINED, TokenType.USER_DEFINED)
    types |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256) if byte_tokens}
    types |= dict.fromkeys(pieces, TokenType.NORMAL) | (added or {})
    return {
        "model": model,
        "tokens": list(types),
        "token_type": [int(kind) for kind in types.values()],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


def byte_level(pre="gpt-2", added=None):
    spelling = bytes_to_unicode()

    def spell(text):
        return "".join(spelling[byte] for byte in text.encode())

    letters = tuple(map(spell, ALPHABET))
    within_letters = [(letter[:end], letter[end]) for letter in letters for end in range(1, len(letter))]
    merges = within_letters + _merges(letters)
    pieces = [*spelling.values(), *map("".join, merges), *map(spell, WHOLE_WORDS)]
    return _metadata("gpt2", pieces, False, added) | {"pre": pre, "merges": list(map(" ".join, merges))}


def _character_merges():
    letters = tuple(ALPHABET.replace(" ", ""))
    # Half of the letters never join a space after them, so that some cuts are safe and some are not.
    unsafe = tuple(letter + "▁" for letter in letters[:40])
    merges = [pair for pair in _merges(letters) if not any(map("".join(pair).__contains__, unsafe))]
    return letters, merges


def character_bpe(pre="gemma4"):
    letters, merges = _character_merges()
    merges = [pair for pair in merges if "\n" not in "".join(pair)]  # llama.cpp allows none
    pieces = [*letters, *map("".join, merges), WHOLE_WORDS[1]]
    return _metadata("gpt2", pieces, True, None) | {"pre": pre, "merges": list(map(" ".join, merges))}


def sentencepiece(added=None):
    letters, merges = _character_merges()
    metadata = _metadata("llama", [*letters, *map("".join, merges)], True, added)
    rng = random.Random(0)
    return metadata | {"scores": [float(-rng.randrange(20)) for _ in metadata["tokens"]]}  # many ties


def write_vocabulary(path, metadata, name="test", template=None):
    """A file with no tensors. Keys are under tokenizer.ggml, and those set to None are left out."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    for key, value in metadata.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(f"tokenizer.ggml.{key}", value)
        elif value is not None:
            writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    if template is not None:
        writer.add_key_value("tokenizer.chat_template", template, gguf.GGUFValueType.get_type(template))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def load_tokenizer(path):
    with open_gguf(path) as file:
        return Tokenizer(file)
