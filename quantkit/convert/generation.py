"""The sampling defaults and the forbidden tokens of generation_config.json."""

import logging
from collections.abc import Container

from gguf import GGUFValueType, GGUFWriter

from quantkit.models.mapping.settings import Settings

_MOST = 2**31 - 1
# Each GGUF key after `general.sampling.`, its names in the file, its kind, and its range.
_NUMBERS = (
    ("temp", ("temperature",), float, 0, _MOST),
    ("top_k", ("top_k",), int, -1, _MOST),
    ("top_p", ("top_p",), float, 0, 1),
    ("min_p", ("min_p",), float, 0, 1),
    ("penalty_repeat", ("penalty_repeat", "repetition_penalty"), float, 0.001, 1000),
    ("penalty_last_n", ("penalty_last_n",), int, -1, _MOST),
    ("xtc_probability", ("xtc_probability",), float, 0, 1),
    ("xtc_threshold", ("xtc_threshold",), float, 0, 1),
    ("mirostat", ("mirostat",), int, 0, 2),
    ("mirostat_tau", ("mirostat_tau",), float, 0, _MOST),
    ("mirostat_eta", ("mirostat_eta",), float, 0, _MOST),
)
# Ways to choose tokens for which GGUF has no key, each with the value that turns it off.
_WITHOUT_A_KEY = {
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "begin_suppress_tokens": None,
    "sequence_bias": None,
    "stop_strings": None,
    "forced_bos_token_id": None,
    "guidance_scale": 1,
}

_log = logging.getLogger("quantkit")


def add_generation(generation: Settings, writer: GGUFWriter, tokens: Container[int]) -> None:
    """This is advice from the publisher, so what GGUF cannot hold is named and stops nothing."""
    values = generation.values
    left_out = [key for key, off in _WITHOUT_A_KEY.items() if values.get(key) and values[key] != off]
    for key, names, kind, least, most in _NUMBERS:
        if name := next(filter(values.__contains__, names), None):
            value = values[name]
            if type(value) not in (int, float) or not least <= value <= most or kind(value) != value:
                left_out.append(name)
            elif kind is int:  # vLLM turns top_k off with -1
                writer.add_int32(
                    f"general.sampling.{key}", max(int(value), 0) if key == "top_k" else int(value)
                )
            else:
                writer.add_float32(f"general.sampling.{key}", float(value))
    if sequence := generation.get("sequence", str, ""):
        writer.add_string("general.sampling.sequence", sequence)

    suppressed = list(generation.get("suppress_tokens", list, []))
    ends = values.get("eos_token_id")
    for word in generation.get("bad_words_ids", list, []):
        if not isinstance(word, list) or len(word) != 1:
            left_out.append("bad_words_ids")
        elif word[0] not in (ends if isinstance(ends, list) else [ends]):  # as in transformers
            suppressed += word
    if any(type(token) is not int for token in suppressed):
        raise generation.damaged("suppress_tokens and bad_words_ids should hold token ids")
    if kept := [token for token in dict.fromkeys(suppressed) if token in tokens]:
        writer.add_key_value("tokenizer.ggml.suppress_tokens", kept, GGUFValueType.ARRAY, GGUFValueType.INT32)

    if left_out:
        shown = ", ".join(f"{key} = {values[key]!r:.40}" for key in dict.fromkeys(left_out))
        _log.warning(f"{generation.path} has advice on sampling that GGUF cannot hold: {shown}.")
