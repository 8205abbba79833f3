"""What becomes of each `tokenizer.*` key. One that is in none of these tables refuses the tokenizer."""

from collections.abc import Collection

from quantkit.format import GGUFFile
from quantkit.format.unused_keys import matches, refuse_unused
from quantkit.text.vocabulary import KEY_PREFIX

OWN_PREFIX = "quantkit.tokenizer."
"""`convert` writes these for settings of tokenizer.json that llama.cpp has no key for."""
_OWN = "ignore_merges lstrip_tokens rstrip_tokens single_word_tokens"

# By the kinds of tokenizer that llama.cpp uses them for, by templates or by sampling.
_USED = (
    "model pre tokens token_type scores merges add_bos_token add_eos_token add_space_prefix normalizer.nfc "
    "metaspace.prepend_scheme suppress_tokens *_token_id eos_token_ids tokenizer.chat_template*"
)
_USED_BY_KIND = {
    "bert": "normalizer.lowercase normalizer.strip_accents",
    "t5": "remove_extra_whitespaces precompiled_charsmap",
}
_HARMLESS = " ".join(
    [
        # Converters write them for every role, but only BOS and EOS are ever put around one text.
        "add_*_token *_token_ids token_type_count",
        # Other forms of the vocabulary.
        "added_tokens tokenizer.huggingface.json tokenizer.rwkv.world",
        # llama.cpp applies them to no reply.
        "clean_spaces tokenizer.tts_dict*",
    ]
)
_NEUTRAL: dict[str, Collection[object]] = {
    "normalizer.lowercase normalizer.strip_accents remove_extra_whitespaces dna_auto_tags": (False,),
    "precompiled_charsmap": (0,),
}


def refuse_unknown(file: GGUFFile, kind: str) -> None:
    keys = [key for key in file.metadata if key.startswith("tokenizer.")]
    known = f"{_USED} {_USED_BY_KIND.get(kind, '')} {_HARMLESS}"
    unknown = [key for key in keys if not matches(key.removeprefix(KEY_PREFIX), known)]
    own = [key for key in file.metadata if key.startswith(OWN_PREFIX)]
    unknown += [key for key in own if not matches(key.removeprefix(OWN_PREFIX), _OWN)]
    refuse_unused(file, unknown, _NEUTRAL, KEY_PREFIX)
