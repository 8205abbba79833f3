import pytest

from tests.convert.conftest import cache  # noqa: F401
from tests.gpu.conftest import use_gpu  # noqa: F401
from tests.large_models import write_deepseek_r1, write_ling_mini


@pytest.fixture(scope="session")
def r1(tmp_path_factory):
    return write_deepseek_r1(tmp_path_factory.mktemp("r1"))


@pytest.fixture(scope="session")
def ling(tmp_path_factory):
    return write_ling_mini(tmp_path_factory.mktemp("ling"))
