"""The tokens of a GGUF file, checked, and the roles that llama.cpp gives them.

Many published files leave roles out or mark a terminator as ordinary text, so some are known by spelling.
"""

import logging
import string
from enum import IntEnum
from typing import Any

from quantkit.errors import FormatError
from quantkit.format import GGUFFile

logger = logging.getLogger("quantkit")

KEY_PREFIX = "tokenizer.ggml."


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


HIDDEN_TYPES = frozenset({TokenType.UNKNOWN, TokenType.CONTROL})
SPECIAL_TYPES = HIDDEN_TYPES | {TokenType.USER_DEFINED}

_TERMINATORS = (
    "</s> <eos> [EOS] <EOT> _<EOT> [EOT] [e~[ <|end|> <|endoftext|> <|end_of_text|> <｜end▁of▁sentence｜> "
    "<|im_end|> <|ifm|im_end|> <|eot|> <|eot_id|> <|eom_id|> <end_of_turn> <end_of_utterance> <turn|> "
    "<|return|> <|call|> <|calls|> <|flush|> <|tool_response>"
)
# Fill-in-the-middle markers, for files that name none under the role's key or its older one.
_INFILL_SPELLINGS = {
    ("fim_pre", "prefix"): "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> "
    "<|code_prefix|> <|prefix|>",
    ("fim_suf", "suffix"): "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> "
    "<|code_suffix|> <|suffix|>",
    ("fim_mid", "middle"): "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> "
    "<|code_middle|> <|middle|>",
    ("fim_pad",): "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    ("fim_rep",): "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    ("fim_sep",): "<|file_sep|>",
}
_STOPPING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_ROLES = ("bos", "eos", "eot", "eom", "unknown", "seperator", "padding", "mask")  # sic: the key's spelling
# These divide a reply into reasoning and answer, so they must show in it.
_CHANNEL_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
_REASONING_TAGS = ("<think>", "</think>")


def read_array(file: GGUFFile, name: str, kinds: set[type], length: int | None = None) -> list[Any]:
    """The array `tokenizer.ggml.<name>`, with one item for each of `length` tokens if that is given."""
    items = file.get(KEY_PREFIX + name, list)
    if not set(map(type, items)) <= kinds:
        raise malformed(file, f"{KEY_PREFIX}{name} holds values of the wrong type")
    if length is not None and len(items) < length:
        raise malformed(file, f"{KEY_PREFIX}{name} has {len(items):,} entries for {length:,} tokens")
    return items[:length]


def malformed(file: GGUFFile, cause: str) -> FormatError:
    return FormatError(f"{file.path} has a damaged tokenizer: {cause}. Download or convert the model again.")


class Vocabulary:
    def __init__(self, file: GGUFFile, default_roles: dict[str, int]) -> None:
        self.tokens: list[str] = read_array(file, "tokens", {str})
        count = len(self.tokens)
        if not count:
            raise malformed(file, f"{KEY_PREFIX}tokens is empty")
        self.ids = dict(zip(self.tokens, range(count), strict=True))
        self.types: list[int] = [TokenType.NORMAL] * count
        if KEY_PREFIX + "token_type" in file.metadata:
            self.types = read_array(file, "token_type", {int}, count)

        self.roles = {role: token for role, token in default_roles.items() if token < count}
        for role in _ROLES:
            self._read_role(file, role, role)
        self._find_infill_markers(file)
        self.stop_ids = self._find_terminators(file)
        for token in self._spelled(*_CHANNEL_MARKERS):
            self.types[token] = TokenType.USER_DEFINED
        self._reasoning_tags = self._spelled(*_REASONING_TAGS)

    def is_hidden(self, token: int) -> bool:
        """Whether replies leave it out. Templates look for the reasoning tags in earlier replies."""
        return self.types[token] in HIDDEN_TYPES and token not in self._reasoning_tags

    def _spelled(self, *spellings: str) -> list[int]:
        return [self.ids[spelling] for spelling in spellings if spelling in self.ids]

    def _read_role(self, file: GGUFFile, role: str, name: str) -> None:
        key = f"{KEY_PREFIX}{name}_token_id"
        token = file.get(key, int, None)
        if token is None or token in (-1, 2**32 - 1):  # how converters write "none"
            return
        if 0 <= token < len(self.tokens):
            self.roles[role] = token
        else:
            logger.warning(
                f"{file.path}: ignoring {key} = {token}, as there are {len(self.tokens):,} tokens."
            )

    def _find_infill_markers(self, file: GGUFFile) -> None:
        for names, spellings in _INFILL_SPELLINGS.items():
            role = names[0]
            for name in names:
                self._read_role(file, role, name)
            if role not in self.roles and (found := self._spelled(*spellings.split())):
                self.roles[role] = found[0]
                self.types[found[0]] = TokenType.CONTROL

    def _find_terminators(self, file: GGUFFile) -> frozenset[int]:
        spellings = _TERMINATORS.split()
        if file.get(KEY_PREFIX + "pre", str, "") == "flint":
            spellings += ["<|user|>", "<|observation|>"]
        stops = set(self._spelled(*spellings))
        for token in stops:
            self.types[token] = TokenType.CONTROL
        stops.update(self.roles[role] for role in _STOPPING_ROLES if role in self.roles)
        eos = self.roles.get("eos")
        is_guess = file.metadata.get(KEY_PREFIX + "eos_token_id") != eos
        if eos is not None and is_guess and self.tokens[eos] in string.punctuation:
            stops.discard(eos)  # llama.cpp's default is GPT-2's comma
        if KEY_PREFIX + "eos_token_ids" in file.metadata:  # Ollama's key
            stops.update(t for t in read_array(file, "eos_token_ids", {int}) if 0 <= t < len(self.tokens))

        def demote(spelling: str, token_type: TokenType) -> None:
            for token in self._spelled(spelling):
                stops.discard(token)
                self.types[token] = token_type

        if self._spelled("<|call|>", "<|calls|>") and self._spelled("<|return|>", "<|flush|>"):
            demote("<|end|>", TokenType.USER_DEFINED)  # here it ends one channel, not the reply
        if self._spelled("<|tool_response>", '<rfl:parameter name="'):
            demote("</s>", TokenType.NORMAL)  # here it is the HTML tag
        return frozenset(stops)
