"""Finds the file that is to draft for a model: the one that was named, or a head that lies beside it."""

import logging
import os
from collections.abc import Callable

from quantkit.errors import Error
from quantkit.format import GGUFFile, open_gguf
from quantkit.runtime.draft_files import head_file_beside, with_head_from
from quantkit.runtime.options.drafting import HEAD, Drafting


def draft_for(
    file: GGUFFile, drafting: Drafting, opened: Callable[[str | os.PathLike[str]], GGUFFile]
) -> GGUFFile | None:
    """`opened` takes any form of MODEL."""
    if drafting.model is not None:
        return None if drafting.is_off else opened(drafting.model)
    has_own = any(".nextn." in name for name in file.tensors)
    if has_own or not drafting.allows(HEAD) or not (path := head_file_beside(file.path, drafting)):
        return None
    try:
        with_head_from(file, head := open_gguf(path))
    except Error as error:  # nobody named it
        logging.getLogger("quantkit").warning("Not using the draft head. %s", error)
        return None
    return head
