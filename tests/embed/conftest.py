from functools import cache

import pytest

from tests.embed.models import write_encoder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(name)` is the path of one of MODELS."""
    folder = tmp_path_factory.mktemp("embed")
    return cache(lambda name: write_encoder(folder / f"{name}.gguf", name))
