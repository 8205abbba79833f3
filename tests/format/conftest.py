import itertools

import pytest


@pytest.fixture
def saved(tmp_path):
    """`saved(content)` is the path of a new file: Windows cannot rewrite one that is still mapped."""
    numbers = itertools.count()

    def save(content, name=None):
        path = tmp_path / (name or f"model{next(numbers)}.gguf")
        path.write_bytes(content)
        return path

    return save
