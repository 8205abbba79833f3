import pytest

from quantkit.reference.types import ALL_TYPES
from tests.cpus import require_cpu
from tests.kernels.harness import BACKENDS


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def backend(request, monkeypatch):
    for name, value in request.param.environment.items():
        monkeypatch.setenv(name, value)
    require_cpu()
    return request.param


@pytest.fixture(params=ALL_TYPES, ids=lambda ggml_type: ggml_type.name)
def ggml_type(request):
    return request.param
