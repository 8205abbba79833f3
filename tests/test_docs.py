"""Runs the commands and programs that the manual shows, with tiny stand-ins for its models and texts."""

import importlib
import re
import shlex
import shutil
import sys
from itertools import groupby
from pathlib import Path

import click
import pytest

from bench.common import output_of
from quantkit.cli import cli
from quantkit.reference.types import ALL_TYPES
from tests.commands import root_context, run_cli
from tests.convert.checkpoints import write_checkpoint
from tests.convert.test_hub import REPO, hub  # noqa: F401
from tests.embed.models import write_encoder
from tests.gpu import ON_HARDWARE
from tests.images.checkpoints import noise, write_seeing
from tests.llama_cpp import CHECKOUT
from tests.tiny_models import CHATML, write_llama

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
TEXT = " ".join(f"On day {day} the river rose {day * 37 % 101} inches." for day in range(40))
CALIBRATING = {"--calibration", "--effort", "--target-size", "--target-bpw", "IQ2_M"}
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def commands(page):
    for block in blocks(page, "sh"):
        for line in block.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            yield from (list(part) for joins, part in groupby(words, {"&&", "|"}.__contains__) if not joins)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    shape = {"width": 256, "ffn": 256, "heads": 4, "types": "F16"}
    write_llama(folder / "model.gguf", **shape, context_length=2048, metadata={"general.url": "none"})
    write_checkpoint(folder / "checkpoint", hidden_size=256, intermediate_size=256)
    write_encoder(folder / "embedder.gguf")
    write_encoder(folder / "reranker.gguf", "bert-reranker")
    write_seeing(folder / "seeing", "smolvlm")
    noise(50, 40).save(folder / "photo.png")
    (folder / "text.txt").write_text(TEXT, "utf-8")
    (folder / "template.jinja").write_text(CHATML, "utf-8")
    assert (
        run_cli(
            "imatrix", folder / "model.gguf", "-f", folder / "text.txt", "-o", folder / "imatrix.gguf"
        ).exit_code
        == 0
    )
    return folder


@pytest.fixture
def folder(stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "user"))


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def with_stand_ins(name, words):
    """What an earlier command of the page wrote is used as it is."""
    words = ["text.txt" if word.endswith((".txt", ".jsonl")) else word for word in words]
    if name not in ("doctor", "matrix", "completion"):
        place = words.index("-m") + 1 if "-m" in words else 0
        if not Path(words[place]).exists():
            words[place] = "checkpoint" if name == "convert" else "model.gguf"
    if "--image" in words:
        words = ["photo.png" if word.endswith((".jpg", ".png")) else word for word in words]
        words = ["seeing", *words[1:], "--backend", "reference"]
    if "-md" in words:
        words[words.index("-md") + 1] = "model.gguf"
    if name == "serve":
        words = ["embedder.gguf" if re.fullmatch(r"[\w-]+/[\w.:-]+", word) else word for word in words]
    if name == "embed":
        words = ["reranker.gguf" if "--query" in words else "embedder.gguf", *words[1:]]
    if "--target-size" in words and words[place := words.index("--target-size") + 1] != "auto":
        words[place] = "800K"
    if name == "quantize" and "--imatrix" not in words and CALIBRATING & set(words):
        # The reference backend spares compiling a product for each type of a mix.
        words += ["--chunks", "4", "--chunk-size", "16", "--backend", "reference"]
    if name == "imatrix":
        words += ["-c", "32", *["--chunks", "3"] * ("--chunks" not in words)]  # or it would write for long
    if name == "compare":
        words += ["-c", "32", "--chunks", "1", "-r", "0", "--backend", "reference"]
    if "--base" in words:
        words[words.index("--base") + 1] = "model.gguf"
    if "-o" in words and words[words.index("-o") + 1] == "model.gguf":
        words[words.index("-o") + 1] = "output.gguf"
    return [*words, "-n", "2"] if name == "run" and "-n" not in words else words


def check_quantkit(name, *words):
    words = with_stand_ins(name, list(words))
    if "--compile-for" in words:  # which takes minutes
        cli.get_command(click.Context(cli), name).make_context(name, words, root_context())
        return
    result = run_cli(name, *words, input="Hello\n")
    if re.search(r"cuda|-ts\b|triton", " ".join(words), re.I) and name != "plan" and not ON_HARDWARE:
        assert result.exit_code == 1, f"{name} {words}: {result.stderr}"
        assert re.search("GPU|NVIDIA", result.stderr), result.stderr
    else:
        assert result.exit_code == 0, f"{name} {words}: {result.stderr}"


def check_storage(name, *words, cache):
    """With a mock hub and a cache of its own, where there is always a model to list or remove."""
    for command in (["pull", REPO], [name, *(word if word[0] == "-" else REPO for word in words)]):
        result = run_cli(*command, env={"QUANTKIT_CACHE": str(cache)})
        assert result.exit_code == 0, f"{command}: {result.stderr}"


def check_script(module, *words):
    """Benchmarks take too long, so only their options are checked."""
    is_package = hasattr(importlib.import_module(module), "__path__")
    main = importlib.import_module(f"{module}.__main__" if is_package else module).main
    if isinstance(main, click.Command):
        known = {name for option in main.params for name in option.opts}
    else:
        known = set(re.findall(r"--[\w-]+", output_of(sys.executable, "-m", module, "--help")))
    assert {word for word in words if re.match("--?[a-z]", word)} <= known, module


@every_page
def test_commands(page, folder, hub, cache, monkeypatch):  # noqa: F811
    for name in ("check_address", "serve"):  # so `serve` ends once it has opened its models
        monkeypatch.setattr(f"quantkit.serve.http.server.{name}", lambda *_: None)
    for words in commands(page):
        if words[0] == "torchrun":
            check_quantkit(*words[words.index("quantkit") + 1 :])
        elif words[0] == "quantkit" and words[1] in ("pull", "list", "rm"):
            check_storage(*words[1:], cache=cache)
        elif words[0] == "quantkit":
            check_quantkit(*words[1:])
        elif words[:2] == ["python", "-m"] and words[2].startswith(("bench.", "fuzz.")):
            with monkeypatch.context() as patch:
                patch.chdir(CHECKOUT)
                check_script(*words[2:])


@pytest.mark.parametrize("name", ["README.md", "docs/api.md"])
def test_programs(name, folder, capsys):
    program = "".join(blocks(CHECKOUT / name, "python"))
    program = re.sub('"HuggingFaceTB/[^"]*"', '"model.gguf"', program)
    exec(program.replace("temperature=0)", "temperature=0, max_tokens=8)"), {})
    assert capsys.readouterr().out


@every_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                link
            )


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text("utf-8")] == []


def test_the_page_on_types_has_each_with_its_size():
    text = (CHECKOUT / "docs" / "types.md").read_text("utf-8")
    sizes = {name: float(bits) for name, bits in re.findall(r"(\w+) \(([\d.]+)\)", text)}
    assert sizes == {each.name: round(8 * each.block_bytes / each.block_size, 2) for each in ALL_TYPES}
