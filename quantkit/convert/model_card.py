"""The licence, languages and lineage in a checkpoint's model card, as llama.cpp's `general.*` keys."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from gguf import GGUFWriter, Keys

from quantkit.convert.folder import CARD, MAX_CARD_BYTES
from quantkit.errors import Error
from quantkit.files import read_text

_HUB = "https://huggingface.co"  # not HF_ENDPOINT, which may be a private mirror
_MOST_ITEMS, _MOST_CHARACTERS = 1024, 1024
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.S | re.M)
_REPOSITORY = re.compile(rf"(?:{re.escape(_HUB)}/)?(\w[\w.-]*)/(\w[\w.-]*)/?", re.A)
_WEB_ADDRESS = re.compile(r"https?://[^\s/@]+(/\S*)?")
# Training scripts write their own folders into cards, also inside tags such as base_model:adapter:/home/x.
_PATH = re.compile(r"(^|[\s:=])(~|\.{0,2}/)|\\")
_LISTS = {Keys.General.TAGS: ("tags", "pipeline_tag"), Keys.General.LANGUAGES: ("language", "languages")}
_LICENSE = {"license": Keys.General.LICENSE, "license_name": Keys.General.LICENSE_NAME}


def read_card(folder: Path) -> dict[str, Any]:
    """Its front matter. A card says nothing about the weights, so one that is odd stops nothing."""
    path = folder / CARD
    if not os.path.isfile(path):
        return {}
    try:
        if path.stat().st_size > MAX_CARD_BYTES:
            raise ValueError
        front = _FRONT_MATTER.match(read_text(path))
        # This loader makes only strings, lists and dicts. To the others, Norwegian's `no` is false.
        card = yaml.load(front[1], yaml.BaseLoader) if front else None
    except (Error, OSError, ValueError, RecursionError, yaml.YAMLError):
        logging.getLogger("quantkit").warning(
            f"The metadata of {path} cannot be read, so the model gets no licence from it. "
            "`quantkit edit --set general.license=NAME` adds one."
        )
        return {}
    return {key.lower(): value for key, value in card.items()} if isinstance(card, dict) else {}


def add_provenance(writer: GGUFWriter, card: Mapping[str, Any], repository: str | None) -> None:
    """`repository` is the checkpoint's own, if it came from the hub."""
    for name, key in _LICENSE.items():
        writer.add_string(key, ", ".join(_words(card, name)))  # it leaves out an empty one
    for link in _texts(card, "license_link")[:1]:
        if _WEB_ADDRESS.fullmatch(link):
            writer.add_license_link(link)
        elif repository and re.fullmatch(r"(\./)?\w[\w.-]*", link):
            writer.add_license_link(f"{_HUB}/{repository}/blob/main/{link.removeprefix('./')}")
    if repository:
        writer.add_source_repo_url(f"{_HUB}/{repository}")
    if bases := [found for text in _texts(card, "base_model") if (found := _REPOSITORY.fullmatch(text))]:
        writer.add_base_model_count(len(bases))
    for index, (owner, name) in enumerate(base.groups() for base in bases):
        writer.add_base_model_name(index, name)
        writer.add_base_model_organization(index, owner)
        writer.add_base_model_repo_url(index, f"{_HUB}/{owner}/{name}")
    for key, names in _LISTS.items():
        writer.add_array(key, _words(card, *names))


def card_of(metadata: Mapping[str, Any]) -> str:
    """The way back: front matter for a checkpoint that is made of a file with these keys."""
    keys = _LICENSE | {"license_link": Keys.General.LICENSE_LINK}
    keys |= {names[0]: key for key, names in _LISTS.items()}
    card = {name: texts for name, key in keys.items() if (texts := _texts(metadata, key))}
    single = {name: texts[0] for name, texts in card.items() if name.startswith("license")}
    lineage = [key for key in metadata if re.fullmatch(r"general\.base_model\.\d+\.repo_url", key)]
    addresses = _texts(metadata, Keys.General.SOURCE_REPO_URL) or _texts(metadata, *lineage)
    if bases := ["/".join(found.groups()) for found in map(_REPOSITORY.fullmatch, addresses) if found]:
        card["base_model"] = bases
    return f"---\n{yaml.safe_dump(card | single, sort_keys=False)}---\n" if card else ""


def _texts(card: Mapping[str, Any], *names: str) -> list[str]:
    """Each of these keys may have one text or a list. Whatever else it has is passed over."""
    values = (card.get(name) for name in names)
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    texts = (item.strip() for item in items if isinstance(item, str) and len(item) <= _MOST_CHARACTERS)
    kept = (text for text in texts if text.isprintable() and text.lower() not in ("", "~", "null"))
    return list(dict.fromkeys(kept))[:_MOST_ITEMS]


def _words(card: Mapping[str, Any], *names: str) -> list[str]:
    return [text for text in _texts(card, *names) if not _PATH.search(text)]
