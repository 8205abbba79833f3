"""The prompt that asks a code model for the text between a prefix and a suffix."""

from collections.abc import Sequence

from quantkit.serve.refusals import RequestError
from quantkit.text.tokenizer import Tokenizer
from quantkit.text.vocabulary import Vocabulary

_SNIPPET = "\n\n--- snippet ---\n\n"


def can_infill(vocabulary: Vocabulary) -> bool:
    return {"fim_pre", "fim_suf", "fim_mid"} <= vocabulary.roles.keys()


def infill_prompt(
    tokenizer: Tokenizer,
    prefix: list[int],
    suffix: list[int],
    files: Sequence[tuple[str, str]],
    room: int | None,
    suffix_first: bool,
) -> list[int]:
    """`files` are names and texts. To fit a `room`, what lies farthest from the gap is dropped."""
    if not can_infill(tokenizer.vocabulary):
        raise RequestError(
            "This model has no fill-in-the-middle tokens, so it cannot take a suffix. Use a code model.",
            "suffix",
        )

    def plain(text: str) -> list[int]:
        return tokenizer.encode(text, add_bos=False, parse_special=False)

    roles = tokenizer.vocabulary.roles
    # The repository's layout of arXiv:2409.12186, with the stand-in names that llama-server sends.
    others = [roles["fim_rep"], *plain("myproject\n")] if "fim_rep" in roles else []
    for name, text in files:
        others += [roles["fim_sep"], *plain(name + "\n")] if "fim_sep" in roles else plain(_SNIPPET)
        others += plain(text)
    others += [roles["fim_sep"], *plain("filename\n")] if "fim_sep" in roles else []
    start = [tokenizer.bos_id] if tokenizer.adds_bos and tokenizer.bos_id is not None else []
    if room is not None:
        room = max(room - len(start) - 3, 0)
        suffix = suffix[: max(room // 4, room - len(prefix))]
        prefix = _last(prefix, room - len(suffix))
        others = _last(others, room - len(suffix) - len(prefix))
    before, after = [roles["fim_pre"], *prefix], [roles["fim_suf"], *suffix]
    return [*others, *start, *(after + before if suffix_first else before + after), roles["fim_mid"]]


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(len(tokens) - count, 0) :]
