"""A real model, from the hub to its answer."""

import numpy as np
import pytest

import quantkit
from tests.commands import run_cli
from tests.conftest import SMOLLM
from tests.llama_cpp import CHECKOUT
from tests.runtime.common import ask

QUESTION = "What is the capital of France?"


def test_the_readme_command_answers_paris(smollm):
    result = run_cli("run", SMOLLM, "--temp", 0, input=QUESTION + "\n")
    assert result.exit_code == 0
    assert "Paris" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["F16", "Q4_0", "Q4_K_M"])
def test_other_types_answer_paris(smollm, recipe):
    assert "Paris" in "".join(quantkit.load(smollm(recipe)).chat(ask(QUESTION), temperature=0, max_tokens=20))


@pytest.mark.slow
def test_top_tokens_agree_with_llama_cpp(smollm, llama_cpp):
    """`bench.agreement` does this over 2,000 tokens, which takes minutes without a native llama.cpp."""
    model = quantkit.load(smollm("F16"))
    tokens = model.tokenizer.encode((CHECKOUT / "docs" / "files.md").read_text("utf-8"))[:300]
    assert len(tokens) == 300
    assert (
        np.mean(model.logits(tokens).argmax(1) == llama_cpp.logits(smollm("F16"), tokens).argmax(1)) >= 0.99
    )
