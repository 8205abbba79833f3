import pytest

from quantkit.reference.types import ALL_TYPES


@pytest.fixture(params=ALL_TYPES, ids=lambda ggml_type: ggml_type.name)
def ggml_type(request):
    return request.param
