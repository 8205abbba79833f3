"""Each tensor gets the type that llama-quantize gives it."""

import re
from functools import cache

import numpy as np
import pytest
from gguf import LlamaFileType

from quantkit.format import open_gguf
from quantkit.quantizer.importance import Entry, Importance
from quantkit.quantizer.importance_files import write_importance
from quantkit.quantizer.recipes import ALIASES, PLAIN_RECIPES, RECIPES, recipe_named
from quantkit.quantizer.selection import Override, Selection
from tests.commands import run_cli
from tests.large_models import write_deepseek_r1, write_ling_mini, write_sparse
from tests.tiny_models import CASES

MIXES = [name for name in RECIPES if name != "COPY"]


def deep(architecture="llama", layers=19, kv_heads=8, experts=0, width=256, ffn=512, tied=False):
    """Layers enough for every rule about depth, over no data."""

    def write(folder):
        shapes = {"token_embd.weight": (512, width), "output_norm.weight": (width,)}
        if not tied:
            shapes["output.weight"] = (512, width)
        stack, suffix = ((experts,), "_exps") if experts else ((), "")
        block = {f"attn_{role}": (width, width) for role in ("q", "k", "v", "output")}
        block |= {f"ffn_{role}{suffix}": (*stack, ffn, width) for role in ("gate", "up")}
        block[f"ffn_down{suffix}"] = (*stack, width, ffn)
        shapes |= {f"blk.{n}.{name}.weight": shape for n in range(layers) for name, shape in block.items()}
        keys = {
            "block_count": layers,
            "context_length": 512,
            "embedding_length": width,
            "feed_forward_length": ffn,
            "attention.head_count": 8,
            "attention.head_count_kv": kv_heads,
            "attention.layer_norm_epsilon": 1e-5,
            "rope.dimension_count": None,
            "expert_count": experts,
            "expert_used_count": min(experts, 2),
        }
        return write_sparse(folder / "model.gguf", architecture, keys, shapes, {"*": "F16"}, shards=1)

    return write


MODELS = {
    "dense": deep(),
    "seventy-billion": deep(layers=80, kv_heads=1),
    "eight-experts": deep(experts=8, kv_heads=2),
    "falcon": deep("falcon", layers=33),
    "rows-of-896": deep(layers=3, width=896, ffn=224, tied=True),
    "rows-of-100": deep(layers=1, ffn=100),
    "ling": write_ling_mini,
    "r1": lambda folder: write_deepseek_r1(folder, "F16", {"*": "F16"}),
    **{name: lambda folder, case=case: case.write(folder / "model.gguf") for name, case in CASES.items()},
}
# Every recipe on every model would take a minute, so most get those whose rules they can reach.
THOROUGH = ("dense", "eight-experts", "rows-of-896", "deepseek2")
FEWER = {
    "seventy-billion": ("Q4_K_M", "Q3_K_S", "Q2_K_S", "IQ3_S", "IQ2_S"),
    "falcon": ("Q4_K_M", "Q4_K_S", "Q3_K_L", "Q3_K_M", "Q2_K", "IQ1_S"),
}
CHANGED_BY_IMPORTANCE = ("Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS", "IQ3_XXS")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return cache(lambda name: open_gguf(MODELS[name](tmp_path_factory.mktemp(name))))


@pytest.fixture(scope="module")
def any_importance(tmp_path_factory):
    """A dry run asks only whether there is one."""
    path = tmp_path_factory.mktemp("importance") / "importance.gguf"
    entry = Entry(np.ones((1, 256), np.float32), np.ones(1))
    write_importance(path, Importance("text", {"blk.0.attn_q.weight": entry}, ("text",), 1, 1))
    return path


def oracles_types(llama_cpp, file, recipe, *options):
    """Also whether it wants importance. None if this release has no fallback for the recipe's type."""
    done = llama_cpp.run("llama-quantize", "--dry-run", *options, file.path, recipe, check=False)
    if "no tensor type fallback is defined" in done.stderr:
        return None
    assert done.returncode == 0, done.stderr[-1000:]
    lines = re.findall(
        r"^\[ *\d+/ *\d+\] (\S+) .*type = +(\w+), size = .*?(?:\((\w+)\))?$", done.stderr, re.M
    )
    types = {name: (new or old).upper() for name, old, new in lines}
    return types, "will require an imatrix" in done.stderr


def compare(llama_cpp, file, selection, *options):
    name = selection.recipe.name
    if name not in llama_cpp.recipes or not (found := oracles_types(llama_cpp, file, name, *options)):
        assert name in ("Q1_0", "Q2_0", "F8_E4M3")
        return
    choices = selection.choose(file, has_importance="--imatrix" in options)
    want, wants_importance = found
    if name == "MXFP4_MOE":  # older releases take any stack of matrices for experts
        want |= {tensor: "Q8_0" for tensor in want if re.search(r"attn_[kv]_b\.", tensor)}
    assert {choice.tensor.name: choice.ggml_type.name for choice in choices} == want, name
    if "--imatrix" not in options:
        assert any(choice.needs_importance for choice in choices) == wants_importance, name


@pytest.mark.parametrize("name", MODELS)
def test_types_are_llama_quantizes(name, model, llama_cpp, any_importance):
    for recipe in MIXES if name in THOROUGH else FEWER.get(name, ("Q4_K_M", "IQ2_M")):
        compare(llama_cpp, model(name), Selection(RECIPES[recipe]))
        if recipe in CHANGED_BY_IMPORTANCE:
            compare(llama_cpp, model(name), Selection(RECIPES[recipe]), "--imatrix", any_importance)


@pytest.mark.parametrize("recipe", ["Q4_K_M", "IQ2_M"])
def test_pure_and_stated_types_are_llama_quantizes(recipe, model, llama_cpp):
    name = "dense"
    compare(llama_cpp, model(name), Selection(RECIPES[recipe], pure=True), "--pure")
    texts = [r"blk\.1\.attn_q=q8_0", "attn_q|token_embd=Q5_K", "ffn_down=BF16"]
    options = [word for text in texts for word in ("--tensor-type", text)]
    compare(
        llama_cpp, model(name), Selection(RECIPES[recipe], False, list(map(Override.parse, texts))), *options
    )


def test_every_name_of_llama_quantize_is_known_under_its_number(llama_cpp):
    usage = llama_cpp.run("llama-quantize", "--help", check=False).stdout
    numbered = re.findall(r"^ *(\d+) +or +(\w+) *:", usage, re.MULTILINE)
    assert len(numbered) > 30
    assert [(str(recipe_named(name.lower()).file_type), name) for _, name in numbered] == numbered
    assert RECIPES["Q4_K_M"].file_type == LlamaFileType.MOSTLY_Q4_K_M


def test_the_help_sorts_every_recipe_by_its_need_of_importance():
    recipes = run_cli("quantize", "--help").stdout.partition("Recipes:")[2]
    plain, measured, ternary = (set(re.findall(r"\b[A-Z][A-Z\d_]+\b", part)) for part in recipes.split(":"))
    assert plain | ternary == {*PLAIN_RECIPES, "COPY"}
    assert measured == RECIPES.keys() - plain - ternary
    assert set(ALIASES.values()) <= plain


@pytest.mark.parametrize("name", ["Q1_0", "Q2_0", "NVFP4", "Q8_K"])
def test_types_that_llama_quantize_cannot_place_fall_back_too(name, tmp_path):
    file = open_gguf(deep(layers=1, width=96, ffn=100)(tmp_path))
    choices = Selection(RECIPES["Q8_0"], overrides=[Override.parse(f"ffn={name}")]).choose(file)
    types = {choice.tensor.name: choice.ggml_type for choice in choices}
    assert types["blk.0.ffn_up.weight"].block_size == 32
    assert types["blk.0.ffn_down.weight"].name == "F16"
