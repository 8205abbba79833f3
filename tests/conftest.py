"""Settings and fixtures for the whole suite. Files that fixtures give are shared: copy before changing."""

import gc
import os
import shutil
import tempfile
from functools import cache, partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.cpus import CPUS, require_cpu
from tests.gpu import ON_HARDWARE
from tests.llama_cpp import CHECKOUT, LlamaCppMissingError, find_llama_cpp
from tests.tiny_models import write_llama

pytest_plugins = ["tests.oracles"]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The same examples on every run, and no verdict that depends on how busy the machine is.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Keep out of the user's cache. A fixture would come too late for code that runs at collection."""
    if config.args_source == config.ArgsSource.TESTPATHS and not config.option.keyword:
        config.option.markexpr = config.option.markexpr or "not slow and not exhaustive"
    if name := os.environ.get("QUANTKIT_TEST_CPU"):
        from tests.kernels.modelled import model_cpu

        model_cpu(name, pytest.MonkeyPatch())
    if hasattr(config, "workerinput"):  # workers inherit the settings, and so compile each kernel only once
        return
    folder = tempfile.mkdtemp(prefix="quantkit-cache-")
    config.add_cleanup(partial(shutil.rmtree, folder, ignore_errors=True))
    if kept := os.environ.get("QUANTKIT_TEST_CACHE"):  # saves compiling again while developing
        Path(kept).mkdir(parents=True, exist_ok=True)
        Path(folder, "kernels").symlink_to(Path(kept).resolve(), target_is_directory=True)
    patch = pytest.MonkeyPatch()
    if not (ON_HARDWARE and os.environ.get("QUANTKIT_CACHE")):  # a GPU's time is too dear to compile twice
        patch.setenv("QUANTKIT_CACHE", folder)
    patch.setenv("QUANTKIT_TUNE", "off")  # tests name the kernels that they expect
    if not ON_HARDWARE:  # or `auto` would move the CPU's tests to a GPU
        patch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    if config.getoption("numprocesses", None):  # idle BLAS threads spin, and would slow the other workers
        patch.setenv("OPENBLAS_NUM_THREADS", "1")
    config.add_cleanup(patch.undo)


def pytest_collection_finish():
    """Tracing a kernel sets off full collections, which need not walk the modules and tests each time."""
    gc.freeze()


@pytest.fixture(scope="session")
def shared_data() -> Path:
    folder = CHECKOUT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the optional WikiText-2 and tokenizer vectors are not in {folder}")
    return folder


@pytest.fixture(scope="session")
def llama_cpp():
    try:
        return find_llama_cpp()
    except LlamaCppMissingError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def llama_quantize(llama_cpp):
    """`llama_cpp.quantize` without options, for many IQ recipes in a row."""
    from tests.libllama_quantizer import lasting_quantizer

    with lasting_quantizer(llama_cpp) as quantize:
        yield quantize


@pytest.fixture(scope="session")
def smollm(request, tmp_path_factory):
    """`smollm(recipe)` is the path of SmolLM2-135M-Instruct as a GGUF."""
    import huggingface_hub

    from quantkit.sources.resolve import resolve_model

    # Asked apart from resolve_model, so that a fault of ours fails instead of skipping.
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(SMOLLM, "config.json"))
    except Exception as error:  # the HTTP client, and so its errors, changes with the library's version
        pytest.skip(f"cannot reach {SMOLLM} on the Hugging Face hub: {type(error).__name__}")
    folder = tmp_path_factory.mktemp("smollm")

    @cache
    def make(recipe: str = "Q8_0") -> Path:
        if recipe in ("F16", "Q8_0", "Q4_0"):
            return resolve_model(f"{SMOLLM}:{recipe}")
        return request.getfixturevalue("llama_cpp").quantize(make("F16"), folder / f"{recipe}.gguf", recipe)

    return make


@pytest.fixture(scope="session")
def tiny_recipe(llama_cpp, tmp_path_factory):
    """`tiny_recipe(recipe)` is the path of the default `write_llama` model after llama-quantize."""
    folder = tmp_path_factory.mktemp("recipes")
    source = write_llama(folder / "source.gguf")

    @cache
    def make(recipe: str) -> Path:
        return llama_cpp.quantize(source, folder / f"{recipe}.gguf", recipe)

    return make


@pytest.fixture(params=CPUS)
def cpu(request, monkeypatch):
    monkeypatch.setenv("QUANTKIT_CPU", request.param)
    require_cpu()
