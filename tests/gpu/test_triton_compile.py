"""The real compiler on a sample of the Triton kernels, their cache, and the reasons to refuse the backend."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

import quantkit.kernels.triton as backend
from quantkit.errors import DeviceError
from quantkit.kernels.gpu.matrix import GPU_TYPES
from quantkit.kernels.triton import catalog
from quantkit.kernels.triton.kernel import TritonKernel
from quantkit.reference.types import TYPES_BY_NAME
from tests.sampling import sampled

pytest.importorskip("triton")

from tests.gpu.triton_compiled import CAPABILITIES, check_compiled, faults_in

Q4_K, F16, F32 = (TYPES_BY_NAME[name] for name in ("Q4_K", "F16", "F32"))


def kernels_of(ggml_type):
    found = (
        kernel for operation in catalog.OPERATIONS for kernel in catalog.kernels_for(ggml_type, operation)
    )
    return list(dict.fromkeys(found))


def sample():
    """Each type once, so that every variant meets each capability about once; then what has no type."""
    for number, ggml_type in enumerate(reversed(GPU_TYPES)):
        variants = [kernel for kernel in kernels_of(ggml_type) if kernel.ggml_type]
        yield variants[(number + number // 6) % len(variants)], CAPABILITIES[number % 6]
    yield from [(catalog.gemm(Q4_K, 128), 90), (catalog.gemm(F16, 128), 86), (catalog.gemm(F32, 32), 80)]
    yield from zip([catalog.TOTAL, *map(catalog.stage, catalog.KIND_BYTES)], CAPABILITIES[2:], strict=True)


@pytest.mark.parametrize(
    ("kernel", "capability"),
    [sampled(*case, keep=turn % 5 == 0) for turn, case in enumerate(sample())],
    ids=str,
)
def test_compiles_to_the_expected_instructions(kernel, capability):
    check_compiled(kernel, capability)


@pytest.mark.slow
def test_the_checks_notice_faults():
    kernel = catalog.gemm(Q4_K, 32)
    compiled = kernel.compile(86)
    ptx = compiled.ptx.replace("mma.sync", "other").replace(".param .u32", ".param .u64", 1)
    faults = faults_in(replace(compiled, ptx=ptx, shared_bytes=100 << 10), kernel, 86)
    assert [fault.split()[0] for fault in faults] == ["lacks", "takes", "needs"]
    too_large = catalog.gemm(F32, 256)
    assert any("bytes of stack" in fault for fault in faults_in(too_large.compile(80), too_large, 80))


def card(capability, architecture=None, shared_limit=99 << 10, cuda_version=13000):
    return SimpleNamespace(
        capability=capability,
        architecture=architecture or capability,
        shared_limit=shared_limit,
        driver=SimpleNamespace(cuda_version=cuda_version),
    )


@pytest.mark.parametrize(
    ("capability", "architecture", "target", "is_cubin"),
    [
        (86, 86, b"sm_86", True),
        (89, 80, b"sm_80", True),
        (90, 80, b"sm_80", False),
        (103, 100, b"sm_103a", True),
    ],
)
def test_builds_an_image_that_the_card_can_load(capability, architecture, target, is_cubin):
    binary = catalog.TOTAL.build(card(capability, architecture))
    assert binary.image.startswith(b"\x7fELF") if is_cubin else binary.image.endswith(b"\0")
    assert target in binary.image
    assert (binary.entry, binary.threads, binary.hidden_parameters) == ("total", 128, 2)


def test_refuses_a_kernel_beyond_the_cards_shared_memory():
    with pytest.raises(DeviceError, match=r"bytes of shared memory.*--backend cuda"):
        catalog.gather(F16).build(card(80, shared_limit=16))


def test_a_cold_start_needs_no_tools_or_home_and_a_warm_one_no_triton(tmp_path):
    script = (
        "import sys; from quantkit.kernels.triton import catalog, products\n"
        "print(len(catalog.TOTAL.binary(80).image), 'triton' in sys.modules, 'torch' in sys.modules)"
    )
    (home := tmp_path / "home").mkdir()
    environment = {"QUANTKIT_CACHE": str(tmp_path / "café cache"), "HOME": str(home), "PATH": ""}
    cold, warm = (
        subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
        for _ in range(2)
    )
    assert cold[1:] == ["True", "False"]
    assert warm == [cold[0], "False", "False"]
    assert not list(home.iterdir())


def test_a_failed_compile_is_one_line():
    with pytest.raises(DeviceError, match=r"could not compile gemv\(Q4_K, tokens=3\) for sm_80") as caught:
        TritonKernel.of("gemv", 256, Q4_K, tokens=3).compile(80)
    assert "power of 2" in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("gpu", "version", "message"),
    [
        (card(75), "3.6.0", r"needs capability 8\.0\. Use --backend cuda"),
        (card(130), "3.6.0", "not made for"),
        (card(120, cuda_version=12080), "3.7.1", "driver 580"),
        (card(90, cuda_version=12090), "3.9.0", "driver 580"),
        (card(90, 70), "3.6.0", r"QUANTKIT_CUDA_CAPABILITY asks for 7\.0"),
        (card(80), None, r'not installed.*pip install "triton'),
        (card(80), "3.5.1", r'3\.5\.1 is installed.*pip install "triton'),
        (card(80), "3.60.0", r"3\.60\.0 is installed"),
    ],
)
def test_refusals_give_the_remedy(gpu, version, message, monkeypatch):
    monkeypatch.setattr(backend, "installed_version", lambda: version)
    with pytest.raises(DeviceError, match=message):
        backend.check_usable(gpu)


@pytest.mark.parametrize(("capability", "version"), [(89, "3.9.0"), (90, "3.8.0"), (120, "3.6.0")])
def test_a_driver_for_cuda_12_serves_where_ptxas_is_of_12(capability, version, monkeypatch):
    monkeypatch.setattr(backend, "installed_version", lambda: version)
    backend.check_usable(card(capability, cuda_version=12090))


def test_refuses_to_compile_in_interpreter_mode(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(DeviceError, match="TRITON_INTERPRET is set"):
        backend.check_usable(card(80))
