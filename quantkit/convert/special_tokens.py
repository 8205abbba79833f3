"""Which tokens begin and end a text, and the chat template."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gguf import GGUFValueType, GGUFWriter

from quantkit.convert.folder import SPECIAL_TOKENS, TEMPLATE, TEMPLATE_JSON, file_names, is_named_template
from quantkit.files import read_text
from quantkit.format import refuse_impostor
from quantkit.models.mapping.settings import Settings, read_settings


def add_special_tokens(
    tokenizer: Settings,
    tokenizer_config: Settings,
    config: Settings,
    generation: Settings,
    writer: GGUFWriter,
    ids: dict[str, int],
) -> None:
    folder = config.path.parent
    names = {
        "unk_token": tokenizer.section("model").values.get("unk_token"),
        **read_settings(folder / SPECIAL_TOKENS, optional=True).values,
        **tokenizer_config.values,
    }
    texts = {token_id: text for text, token_id in ids.items()}

    def candidates(role: str) -> list[int]:
        """The tokenizer's choice first. Configurations are full of ids like -1 that stand for none."""
        name = names.get(f"{role}_token")
        name = name.get("content") if isinstance(name, dict) else name
        found = [ids.get(name) if isinstance(name, str) else None]
        for settings in (config, generation):
            found += _stated_ids(settings, f"{role}_token_id")
        return list(dict.fromkeys(id_ for id_ in found if type(id_) is int and id_ in texts))

    before, after = _wrapping_tokens(tokenizer, ids)
    roles = {role: candidates(role) for role in ("bos", "eos", "unk", "sep", "pad", "mask")}
    roles["bos"][:0], roles["eos"][:0] = before, after
    if type(unknown := tokenizer.section("model").values.get("unk_id")) is int and unknown in texts:
        roles["unk"][:0] = [unknown]
    if "max_input_chars_per_word" in tokenizer.section("model").values:  # WordPiece ends a text with SEP
        roles["sep"][:0] = after
    for role, found in roles.items():
        if found:
            getattr(writer, f"add_{role}_token_id")(found[0])
    # Always stated: the pre-tokenizer's name would imply an answer, and families share names.
    writer.add_add_bos_token(bool(roles["bos"]) and tokenizer_config.get("add_bos_token", bool, bool(before)))
    writer.add_add_eos_token(bool(roles["eos"]) and tokenizer_config.get("add_eos_token", bool, bool(after)))

    if _has_two_separators(tokenizer):
        writer.add_add_sep_token(True)
    elif isinstance(tokenizer.section("model").values.get("vocab"), list):  # where we would assume two
        writer.add_add_sep_token(False)

    # llama.cpp has two more keys for tokens that end a reply: end of turn and end of message.
    ends = list(dict.fromkeys(roles["eos"]))
    others = ends[1:]
    kept = sorted(others[:2], key=lambda token_id: "eom" in texts[token_id])
    for add, token_id in zip((writer.add_eot_token_id, writer.add_eom_token_id), kept, strict=False):
        add(token_id)
    if others[2:]:
        writer.add_key_value("tokenizer.ggml.eos_token_ids", ends, GGUFValueType.ARRAY, GGUFValueType.INT32)
        logging.getLogger("quantkit").warning(
            f"{folder} has more than the three end-of-text tokens that llama.cpp reads. There, replies may "
            "run on past: " + ", ".join(repr(texts[token_id]) for token_id in others[2:])
        )


def _stated_ids(settings: Settings, key: str) -> Iterator[int]:
    """One id or a list of them. 2, 2.0 and "2" are the same."""
    given = settings.values.get(key)
    for item in given if isinstance(given, list) else [given]:
        if whole := re.fullmatch(r"(-?[0-9]{1,18})(\.0)?", str(item)):
            yield int(whole[1])
        elif item is not None:
            logging.getLogger("quantkit").warning(
                f"{settings.path}: {key} has {item!r:.60}, which is no id, so it is left out."
            )


def _wrapping_tokens(tokenizer: Settings, ids: dict[str, int]) -> tuple[list[int], list[int]]:
    """What the post-processor puts before and after a text."""
    outer = tokenizer.section("post_processor")
    sides: tuple[list[int], list[int]] = ([], [])
    for processor in outer.get("processors", list, [outer.values] if outer.values else []):
        match processor:
            case {"type": "ByteLevel"}:  # changes only offsets
                pass
            case {
                "type": "BertProcessing" | "RobertaProcessing",
                "cls": [_, int(first)],
                "sep": [_, int(last)],
            } if {first, last} <= set(ids.values()):
                sides = [first], [last]
            case {"type": "TemplateProcessing", "single": list(pieces)}:
                side = 0
                for piece in pieces:
                    match piece:
                        case {"Sequence": _} | {"seq": _}:
                            side = 1
                        case {"SpecialToken": {"id": str(text)}} if text in ids and not sides[side]:
                            sides[side].append(ids[text])
                        case {"ids": [int(token_id)]} if token_id in ids.values() and not sides[side]:
                            sides[side].append(token_id)
                        case _:
                            raise tokenizer.unsupported(f"{piece!r:.100} around every text")
            case _:
                raise tokenizer.unsupported(f"the post-processor {processor!r:.100}")
    return sides


def _has_two_separators(tokenizer: Settings) -> bool:
    """Between the texts of a pair, as RoBERTa has."""
    outer = tokenizer.section("post_processor")
    for processor in outer.get("processors", list, [outer.values]):
        match processor:
            case {"type": "RobertaProcessing"}:
                return True
            case {"pair": [_, {"Sequence": _} | {"seq": _}, end, separator, _, _]} if end == separator:
                return True
    return False


def add_chat_template(tokenizer_config: Settings, writer: GGUFWriter) -> None:
    match _chat_template(tokenizer_config.path.parent, tokenizer_config):
        case None | "":
            pass
        case str(template):
            writer.add_chat_template(template)
        case dict(texts) if all(isinstance(text, str) for text in texts.values()):
            writer.add_chat_template([{"name": name, "template": text} for name, text in texts.items()])
        case list(named) if all(map(_has_name_and_text, named)):
            writer.add_chat_template(named)
        case _:
            raise tokenizer_config.damaged("'chat_template' is neither text nor a list of named templates")


def named_template(tokenizer_config: Settings, name: str) -> object:
    stated = _chat_template(tokenizer_config.path.parent, tokenizer_config)
    if isinstance(stated, list):
        stated = {entry["name"]: entry["template"] for entry in filter(_has_name_and_text, stated)}
    return stated.get(name) if isinstance(stated, dict) else None


def _chat_template(folder: Path, tokenizer_config: Settings) -> Any:
    """As in transformers, Jinja files win over tokenizer_config.json."""
    paths = {"default": folder / TEMPLATE} if os.path.lexists(folder / TEMPLATE) else {}
    paths |= {Path(name).stem: folder / name for name in file_names(folder) if is_named_template(name)}
    for path in paths.values():
        refuse_impostor(path)
    if paths:
        return {name: read_text(path) for name, path in paths.items()}
    stated = tokenizer_config.values.get("chat_template")
    return stated or read_settings(folder / TEMPLATE_JSON, optional=True).values.get("chat_template")


def _has_name_and_text(entry: object) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("name", "template"))
