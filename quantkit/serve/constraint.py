"""Holds a reply to a grammar, through llguidance."""

import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from quantkit.runtime.devices.device import Floats
from quantkit.serve.gbnf import lark_of_gbnf
from quantkit.serve.grammars.keywords import SchemaError, unenforceable
from quantkit.serve.refusals import RequestError
from quantkit.text.tokenizer import Tokenizer

# Forcing would spell fixed text by our tokenizer. Without it the model chooses the spelling that it knows.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_SPECIAL = b"\xff"  # how llguidance marks a token that is no text
# Its defaults refuse an object with 550 optional properties. `schemas.py` has the limits that users meet.
_LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    step_max_items=5_000_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=2_000_000,
    verbose_errors=False,
)
# It compiles by recursion, and overflowing the stack would end the process. Only what it uses is touched.
_STACK_BYTES = 255 << 20


class Constraint:
    def __init__(self, matcher: LLMatcher, vocabulary: LLTokenizer, is_slow: bool = False) -> None:
        self._matcher, self._vocabulary, self._ends = matcher, vocabulary, frozenset(vocabulary.eos_tokens)
        self.is_slow = is_slow
        """Whether to try a token first, and to mask only if it is refused, as llama.cpp does."""

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocabulary, self.is_slow)

    def begin_with(self, text: str) -> None:
        if not self._matcher.consume_tokens(self._vocabulary.greedy_tokenize(text)):
            raise RequestError(
                "The last message does not begin a reply of the format that is asked for. Change or drop it.",
                "messages",
            )

    def allows(self, token: int) -> bool:
        if token in self._ends:
            return self._matcher.is_accepting()
        return self._matcher.validate_tokens([token]) == 1

    def masked(self, logits: Floats) -> Floats:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[
            : len(logits)
        ]  # the head may lack tokens
        self.check()
        masked: Floats = np.where(allowed, logits, np.float32(-np.inf))
        return masked

    def accept(self, token: int) -> bool:
        """Give whether nothing can follow it."""
        self._matcher.consume_token(token)
        self.check()
        return self._matcher.is_stopped()

    def check(self) -> None:
        if self._matcher.is_error():
            first, *rest = self._matcher.get_error().split("\n")
            reasons = [line.removeprefix("error:") for line in rest if line.startswith("error:")]  # a regex's
            raise unenforceable("".join([first, *reasons])[:300].rstrip("."))


class Constraints:
    """Makes the constraints of one tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._vocabularies: dict[frozenset[int], LLTokenizer] = {}

    def of_gbnf(self, source: str) -> Constraint:
        try:
            constraint = self.of(lark_of_gbnf(source, self._tokenizer.vocabulary.ids))
        except SchemaError as error:
            raise RequestError(str(error).replace("The JSON schema", "The grammar"), "grammar") from None
        constraint.is_slow = True
        return constraint

    def of(self, lark: str, markers: Iterable[int] = ()) -> Constraint:
        """The grammar names `markers` by their ids, and does not take them as text."""
        shown = frozenset(token for token in markers if not self._tokenizer.vocabulary.is_hidden(token))
        with ThreadPoolExecutor(1) as thread:
            with self._lock:
                vocabulary, usual = self._vocabulary(shown), threading.stack_size(_STACK_BYTES)
                try:
                    matcher = thread.submit(
                        LLMatcher, vocabulary, _OPTIONS + lark, log_level=0, limits=_LIMITS
                    )
                finally:
                    threading.stack_size(usual)
            constraint = Constraint(matcher.result(), vocabulary)
        constraint.check()
        return constraint

    def _vocabulary(self, markers: frozenset[int]) -> LLTokenizer:
        if not (stops := sorted(self._tokenizer.stop_ids)):
            raise RequestError("This model has no token that ends a reply, which schemas and tools need.")
        if markers not in self._vocabularies:
            spellings = TokenizerWrapper(_Spellings(self._tokenizer, markers))
            self._vocabularies[markers] = LLTokenizer(spellings, eos_token=stops)
        return self._vocabularies[markers]


class _Spellings:
    """A tokenizer as llguidance reads one."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, markers: frozenset[int]) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, min(tokenizer.stop_ids)
        self.tokens = [
            (token not in tokenizer.stop_ids and token not in markers and tokenizer.token_bytes(token))
            or _SPECIAL + b"<[%d]>" % token
            for token in range(tokenizer.vocab_size)
        ]

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode(), add_bos=False, parse_special=False)
