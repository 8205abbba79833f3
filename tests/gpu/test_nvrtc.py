"""The choice of NVRTC for a card and driver, its remedies, and the calls into the real one."""

import re
import sys
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import pytest

from quantkit.errors import ArgumentError, DeviceError
from quantkit.kernels.cuda import splits
from quantkit.kernels.cuda.source import SOURCES, CudaKernel
from quantkit.kernels.gpu import nvrtc


@dataclass(frozen=True)
class Wheel:
    version: tuple
    architectures: tuple

    __str__ = nvrtc.Nvrtc.__str__


# The lists of 12.9 and 13.5 are what their nvrtcGetSupportedArchs gives.
UP_TO_HOPPER = (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90)
V11_8, V12_4 = Wheel((11, 8), UP_TO_HOPPER), Wheel((12, 4), UP_TO_HOPPER)
V12_8 = Wheel((12, 8), (*UP_TO_HOPPER, 100, 101, 120))
V12_9 = Wheel((12, 9), (*UP_TO_HOPPER, 100, 101, 103, 120, 121))
V13_5 = Wheel((13, 5), (75, 80, 86, 87, 88, 89, 90, 100, 103, 107, 110, 120, 121))

# The libraries in the wheels 12.9.86 and 13.5.79, under site-packages/nvidia. NVRTC comes first.
LAYOUTS = {
    "linux-12": "cuda_nvrtc/lib: libnvrtc.so.12 libnvrtc.alt.so.12 libnvrtc-builtins.so.12.9 "
    "libnvrtc-builtins.alt.so.12.9",
    "linux-13": "cu13/lib: libnvrtc.so.13 libnvrtc-builtins.so.13.5",
    "windows-12": "cuda_nvrtc/bin: nvrtc64_120_0.dll nvrtc64_120_0.alt.dll nvrtc-builtins64_129.dll",
    "windows-13": "cu13/bin/x86_64: nvrtc64_130_0.dll nvrtc-builtins64_135.dll",
}


@pytest.fixture(autouse=True)
def no_override(monkeypatch):
    monkeypatch.delenv("QUANTKIT_CUDA_CAPABILITY", raising=False)


@pytest.fixture
def install(monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    return lambda *wheels: monkeypatch.setattr(nvrtc, "_load_all", lambda: (list(wheels), []))


@pytest.fixture
def real():
    if not nvrtc.installed():
        pytest.skip(f"NVRTC is not installed: {nvrtc.INSTALL}")
    return nvrtc.cubin_compiler(80).nvrtc


def chosen(capability, driver):
    compiler = nvrtc.compiler_for(capability, driver)
    return compiler.nvrtc, f"{'compute' if compiler.only_ptx else 'sm'}_{compiler.architecture}"


@pytest.mark.parametrize(
    ("wheels", "capability", "driver", "want"),
    [
        pytest.param([V12_9, V13_5], 70, 13000, (V12_9, "sm_70"), id="volta-with-both"),
        pytest.param([V13_5, V12_9], 90, 13050, (V12_9, "sm_90"), id="12-when-both-serve"),
        pytest.param([V12_4, V12_9], 80, 12090, (V12_9, "sm_80"), id="newest-12"),
        pytest.param([V12_9], 61, 12000, (V12_9, "sm_61"), id="cubin-under-an-older-minor"),
        pytest.param([V13_5], 75, 13000, (V13_5, "sm_75"), id="only-13"),
        pytest.param([V12_9, V13_5], 110, 13000, (V13_5, "sm_110"), id="card-that-only-13-knows"),
        pytest.param([V12_9], 110, 13000, (V12_9, "compute_103"), id="new-generation-takes-ptx"),
        pytest.param([V12_9], 107, 13050, (V12_9, "sm_103"), id="same-generation-takes-a-cubin"),
        pytest.param([V12_9], 88, 12090, (V12_9, "compute_86"), id="tegra-takes-no-desktop-cubin"),
        pytest.param([V12_8], 103, 12090, (V12_8, "sm_100"), id="desktop-takes-no-tegra-cubin"),
        pytest.param([V12_9], 87, 12020, (V12_9, "sm_87"), id="tegra-takes-its-own"),
        pytest.param([V12_8], 121, 13000, (V12_8, "sm_120"), id="12.1-with-12.8"),
        pytest.param([V12_4], 120, 12080, (V12_4, "compute_90"), id="blackwell-with-12.4"),
        pytest.param([V12_9, V13_5], 130, 13000, (V12_9, "compute_121"), id="ptx-no-newer-than-the-driver"),
    ],
)
def test_choice(install, wheels, capability, driver, want):
    install(*wheels)
    assert chosen(capability, driver) == want


@pytest.mark.parametrize(
    ("wheels", "capability", "driver", "message"),
    [
        ([], 80, 12040, r"is not installed\. Run: pip install .*cu12==12\.9"),
        ([V13_5], 70, 13000, r"NVRTC 13\.5 cannot compile for capability 7\.0 .* Run: .*cu12==12\.9"),
        ([V13_5], 80, 12080, r"under a driver for CUDA 12\.8\. Run: .*cu12==12\.9"),
        ([V11_8], 80, 12080, r"NVRTC 11\.8 cannot .* Run: .*cu12==12\.9"),
        ([V12_9], 80, 11080, r"too old .* Install driver 525"),
        ([V12_9], 60, 12090, r"capability 6\.0, and kernels need 6\.1\. Use --device cpu"),
    ],
)
def test_refusal(install, wheels, capability, driver, message):
    install(*wheels)
    with pytest.raises(DeviceError, match=message):
        nvrtc.compiler_for(capability, driver)


def test_following_any_remedy_fixes_the_case(install, monkeypatch):
    sets = [[], [V11_8], [V12_4], [V12_9], [V13_5], [V12_4, V13_5], [V12_9, V13_5]]
    cards = (61, 70, 75, 87, 88, 90, 103, 110, 121, 130)
    refused = 0
    for wheels, capability, driver, asked in product(sets, cards, (12000, 12080, 13000), ("", "6.1")):
        install(*wheels)
        monkeypatch.setenv("QUANTKIT_CUDA_CAPABILITY", asked)
        try:
            nvrtc.compiler_for(capability, driver)
            continue
        except DeviceError as error:
            message, refused = str(error), refused + 1
        assert nvrtc.INSTALL not in message or V12_9 not in wheels
        if nvrtc.INSTALL in message:
            install(V12_9, *(wheel for wheel in wheels if wheel.version[0] == 13))
        compiler = nvrtc.compiler_for(capability, 12090 if "driver 575" in message else driver)
        assert compiler.architecture <= (61 if asked else capability)
    assert refused > 100


@pytest.mark.parametrize(
    ("asked", "target"),
    [("80", "sm_80"), ("7.5", "compute_75"), (" SM_70 ", "compute_70"), ("72", "compute_70"), ("", "sm_86")],
)
def test_an_older_capability_can_be_asked_for(install, monkeypatch, asked, target):
    install(V12_9)
    monkeypatch.setenv("QUANTKIT_CUDA_CAPABILITY", asked)
    assert chosen(86, 12090) == (V12_9, target)


@pytest.mark.parametrize("asked", ["90", "60", "8", "volta", "7..5", ".75", "-70", "999999"])
def test_a_capability_that_the_card_cannot_run_is_refused(install, monkeypatch, asked):
    install(V12_9)
    monkeypatch.setenv("QUANTKIT_CUDA_CAPABILITY", asked)
    with pytest.raises(DeviceError, match=r"QUANTKIT_CUDA_CAPABILITY is .* from 61 to 86"):
        nvrtc.compiler_for(86, 12090)


def test_ptx_under_an_older_driver_blames_the_override(install, monkeypatch):
    install(V12_9)
    monkeypatch.setenv("QUANTKIT_CUDA_CAPABILITY", "70")
    with pytest.raises(DeviceError, match=r"capability 7\.0 .* Unset QUANTKIT_CUDA_CAPABILITY.* driver 575"):
        nvrtc.compiler_for(90, 12040)


def test_compiling_ahead_takes_the_compiler_that_the_card_will(install):
    install(V12_9, V13_5)
    for capability in {*V12_9.architectures, *V13_5.architectures} - {50, 52, 53, 60}:
        assert nvrtc.cubin_compiler(capability) == nvrtc.compiler_for(capability, 13000)


@pytest.mark.parametrize(
    ("wheels", "capability", "kind", "message"),
    [
        ([V13_5], 70, DeviceError, nvrtc.INSTALL),
        ([V11_8], 70, DeviceError, nvrtc.INSTALL),
        ([], 80, DeviceError, nvrtc.INSTALL),
        ([V12_9], 110, DeviceError, nvrtc.INSTALL_13),
        ([V12_9], 60, ArgumentError, "no kernels for capability 6.0"),
        ([V12_9], 99, ArgumentError, "no kernels for capability 9.9"),
    ],
)
def test_compiling_ahead_names_the_wheel_to_install(install, wheels, capability, kind, message):
    install(*wheels)
    with pytest.raises(kind, match=re.escape(message)):
        nvrtc.cubin_compiler(capability)


def unpack(layout, site):
    place, names = LAYOUTS[layout].split(": ")
    folder = site / "nvidia" / place
    folder.mkdir(parents=True)
    for name in names.split():
        (folder / name).write_bytes(b"not a library")
    return (folder / names.split()[0]).resolve()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_wheel_gives_one_library(tmp_path, layout):
    library = unpack(layout, tmp_path)
    assert nvrtc.libraries_in([str(tmp_path), str(tmp_path / "nvidia" / ".."), "absent.zip"]) == [library]


def test_a_damaged_wheel_is_to_be_reinstalled_by_force(tmp_path, monkeypatch, caplog):
    unpack("linux-12", tmp_path)
    unpack("linux-13", tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(nvrtc, "_load_all", cache(nvrtc._load_all.__wrapped__))
    with pytest.raises(DeviceError, match='pip install --force-reinstall "nvidia-cuda-nvrtc-cu12'):
        nvrtc.compiler_for(80, 12090)
    assert re.search(r'so\.13 does not load .* --force-reinstall .*"nvidia-cuda-nvrtc==13', caplog.text)


def test_the_table_agrees_with_the_installed_wheel(real):
    if real.version != (12, 9):
        pytest.skip(f"the table is for NVRTC 12.9, not {real}")
    assert tuple(real.architectures) == V12_9.architectures
    assert tuple(number for number in real.architectures if number >= 61) == nvrtc._KNOWN_TO_12_9


def test_calls_agree_with_the_header(real):
    """Each argument is a pointer or an int as nvrtc.h says, and what a pointer points to has its size."""
    header = next(path for up in real.path.parents if (path := up / "include" / "nvrtc.h").exists())
    text = re.sub(r"/\*.*?\*/", "", header.read_text(encoding="utf-8"), flags=re.DOTALL)
    declared = dict(re.findall(r"\b(nvrtc\w+)\(([^)]*)\);", text))
    passed_as = {
        "int": "int",
        "nvrtcResult": "int",
        "int*": "(&c_int|c_int_Array_.*)",
        "size_t*": "&c_u(long|longlong)",
        "nvrtcProgram": "c_void_p",
        "nvrtcProgram*": "&c_void_p",
        "constchar*": "bytes",
        "char*": "c_char_Array_.*",
        "constchar*const*": "c_char_p_Array_.*",
    }
    library, called = real._library, set()

    class Checked:
        def __getattr__(self, name):
            def call(*arguments):
                for parameter, argument in zip(declared[name].split(","), arguments, strict=True):
                    kind = re.sub(r"\w+\s*$|\s", "", parameter)
                    target = getattr(argument, "_obj", argument)
                    given = "&" * (target is not argument) + type(target).__name__
                    assert re.fullmatch(passed_as[kind], given), (name, parameter)
                called.add(name)
                return getattr(library, name)(*arguments)

            return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nvrtc.ctypes, "CDLL", lambda path: checked)
        checked = Checked()
        checked.nvrtcGetErrorString = library.nvrtcGetErrorString
        again = nvrtc.Nvrtc(real.path)
    assert again.compile(splits.REDUCE, 80).cubin.startswith(b"\x7fELF")
    assert len(called) == 12


def test_ptx_ends_in_the_null_that_the_driver_needs(real):
    compiled = real.compile(splits.REDUCE, 80, only_ptx=True)
    assert compiled.cubin == b""
    assert compiled.ptx.endswith(b"\0")
    assert b".entry reduce(" in compiled.ptx


def test_a_failure_is_one_line_that_names_the_kernel_and_cause(real):
    with pytest.raises(DeviceError, match=r"^NVRTC .* compile absent\(\) for sm_80: .*absent\.cu.*\.$"):
        real.compile(CudaKernel("absent", 32), 80)


def test_the_cache_is_keyed_by_source_options_compiler_and_target(real, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTKIT_CACHE", str(tmp_path))
    compiler, kernel = nvrtc.Compiler(real, 80, False), splits.REDUCE
    sources, counts = dict(nvrtc._sources(SOURCES)), []

    def compile(compiler=compiler, kernel=kernel):
        compiler.image(kernel)
        counts.append(len(list((tmp_path / "kernels").iterdir())))

    compile()
    with monkeypatch.context() as patch:
        patch.setattr(real, "compile", None)
        compile()
    compile(replace(compiler, architecture=86))
    compile(replace(compiler, only_ptx=True))
    compile(kernel=replace(kernel, threads=2 * kernel.threads))
    monkeypatch.setattr(real, "options", (*real.options, "--fmad=false"))
    compile()
    monkeypatch.setattr(real, "version", (12, 0))
    compile()
    monkeypatch.setattr(nvrtc, "_sources", lambda _: sources)
    for edited in (b"gemm.cu", b"weights.cuh", b"ptx.cuh"):  # it includes the last, through two others
        sources[edited] += b"\n"
        compile()
    assert counts == [1, 1, 2, 3, 4, 5, 6, 6, 6, 7]
