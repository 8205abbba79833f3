from functools import cache

import pytest

from quantkit.sources.prepare import convert_model
from tests.images.checkpoints import write_seeing


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """`seeing(family)` is the path of a tiny model, with its projector beside it."""

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp("seeing")
        convert_model(str(write_seeing(folder / "checkpoint", name)), folder / "m.gguf", "F16")
        return folder / "m.gguf"

    return make
