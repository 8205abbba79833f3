"""The licence and lineage of a model card, under the keys of llama.cpp's converter."""

import pytest

from quantkit.format import open_gguf
from quantkit.sources.resolve import resolve_model
from tests.commands import run_cli
from tests.convert.test_hub import REPO, hub  # noqa: F401
from tests.convert.test_resolve import never

CARD = """---
license: other
license_name: tiny-1.0
license_link: LICENSE
language: [en, no]
pipeline_tag: text-generation
tags:
- chat
- base_model:adapter:/home/me/base
base_model:
- Maker/Tiny-Base
- /home/me/base
- C:\\models\\base
- ../base
---
# Tiny
"""
KEYS = {
    "general.license": "other",
    "general.license.name": "tiny-1.0",
    "general.base_model.count": 1,
    "general.base_model.0.name": "Tiny-Base",
    "general.base_model.0.organization": "Maker",
    "general.base_model.0.repo_url": "https://huggingface.co/Maker/Tiny-Base",
    "general.tags": ["chat", "text-generation"],
    "general.languages": ["en", "no"],
}


def provenance(file):
    kinds = tuple(f"general.{kind}" for kind in ("license", "base_model", "source", "tags", "languages"))
    return {key: value for key, value in file.metadata.items() if key.startswith(kinds)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_keys_outlast_quantizing_and_a_checkpoint_and_tell_of_no_folder(
    encoding, folder, convert, tmp_path
):
    (folder / "README.md").write_text(CARD, encoding, newline="\r\n" if "sig" in encoding else "\n")
    assert provenance(file := convert(folder)) == KEYS
    assert run_cli("quantize", file.path, "-o", tmp_path / "q.gguf", "--type", "Q8_0").exit_code == 0
    assert provenance(open_gguf(tmp_path / "q.gguf")) == KEYS
    assert run_cli("dequant", file.path, "-o", tmp_path / "back", "--backend", "reference").exit_code == 0
    assert provenance(convert(tmp_path / "back")) == KEYS


def test_a_repository_is_named_by_its_public_address(hub, convert):  # noqa: F811
    (hub.root / REPO / "README.md").write_text(CARD, "utf-8")
    assert provenance(convert(REPO)) == KEYS | {
        "general.source.repo_url": f"https://huggingface.co/{REPO}",
        "general.license.link": f"https://huggingface.co/{REPO}/blob/main/LICENSE",
    }


@pytest.mark.parametrize(
    ("card", "warns"),
    [
        (b"# No front matter\n---\nlicense: mit\n---\n", False),
        (b"---\n- a list\n---\n", False),
        (b"---\nlicense: {a: b}\ntags: [[x]]\nbase_model: null\nlicense_link: /srv/LICENSE\n---\n", False),
        (b"---\nlicense: [unclosed\n---\n", True),
        (b"---\nlicense: \xff\n---\n", True),
    ],
)
def test_an_odd_card_stops_nothing(card, warns, folder, convert):
    (folder / "README.md").write_bytes(card)
    file = convert(folder)
    assert (provenance(file), "README.md cannot be read" in file.stderr) == ({}, warns)


def test_a_card_leaves_a_cached_conversion_valid(folder, cache):
    path = resolve_model(folder)
    (folder / "README.md").write_text(CARD, "utf-8")
    assert resolve_model(folder, never) == path
