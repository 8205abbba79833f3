"""The emulator computes what a GPU would, and catches faults planted in small kernels."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from quantkit.errors import DeviceError
from quantkit.kernels.gpu.launch import Launch
from tests.gpu.emulator import BuildError, EmulatorMissingError, emulation_of, toolchain
from tests.gpu.emulator.probes import BOTH_ORDERS, prepare, report_of, run

__all__ = ["prepare"]

ACCESS = """(int* out, const u8* in, int what, i64 at) {
  __shared__ __align__(16) int shared[64];
  int own[4] = {};
  int *volatile hidden = shared, *volatile hidden_own = own;
  shared[threadIdx.x] = 1;
  __syncthreads();
  if (what == 0) *out = in[at];
  if (what == 1) out[at] = 1;
  if (what == 2) *out = __ldg((const uint4*)(in + at)).x;
  if (what == 3) *(float2*)((u8*)out + at) = make_float2(1, 2);
  if (what == 4) *out = shared[at];
  if (what == 5) *out = hidden[at];
  if (what == 6) *out = hidden_own[at];
  if (what == 7) *out = (int)at * 65536;
  if (what == 8) copy_async(shared, in + at), wait_for_copies();
  if (what == 9) copy_async((u8*)shared + at, in), wait_for_copies();
  if (what == 10) *out = dynamic_shared()[at];
  if (what == 11) copy_async(dynamic_shared() + at, in), wait_for_copies();
  if (what == 12) *out = load_once((const uint4*)(in + at)).x;
  if (what == 13) prefetch(in + at, 512);
  if (what == 14) prefetch(in, at);
  if (what == 15) *out = pick_bytes(1, 2, at);
  if (what == 16) *out = shared_address(at ? (const void*)in : shared);
}"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("what", "good", "bad", "error", "report"),
    [
        pytest.param(
            0, 1000, 1001, "ILLEGAL_ADDRESS", "offset 1,001 of an allocation of 1,001", id="read-after"
        ),
        pytest.param(0, 0, -1, "ILLEGAL_ADDRESS", "offset -1 of an allocation of 1,001", id="read-before"),
        pytest.param(0, 0, 100_000, "ILLEGAL_ADDRESS", "offset 100,000 of", id="read-far"),
        pytest.param(1, 2, 3, "ILLEGAL_ADDRESS", "WRITE of size 4", id="write-after"),
        pytest.param(2, 976, 992, "ILLEGAL_ADDRESS", "READ of size", id="wide-read-partly-after"),
        pytest.param(2, 16, 8, "MISALIGNED_ADDRESS", "16 byte alignment", id="misaligned-load"),
        pytest.param(3, 0, 4, "MISALIGNED_ADDRESS", "8 byte alignment", id="misaligned-store"),
        pytest.param(4, 63, 64, "ILLEGAL_ADDRESS", "shared[at]", id="shared-index"),
        pytest.param(5, 63, 64, "ILLEGAL_ADDRESS", "global-buffer-overflow", id="shared-pointer-after"),
        pytest.param(5, 0, -1, "ILLEGAL_ADDRESS", "hidden[at]", id="shared-pointer-before"),
        pytest.param(5, 0, 5000, "ILLEGAL_ADDRESS", "hidden[at]", id="shared-pointer-far"),
        pytest.param(6, 3, 4, "ILLEGAL_ADDRESS", "stack-buffer-overflow", id="local-array"),
        pytest.param(7, 32767, 32768, "LAUNCH_FAILED", "signed integer overflow", id="offset-beyond-int"),
        pytest.param(8, 976, 1008, "ILLEGAL_ADDRESS", "offset 1,008 of", id="copy-from-outside"),
        pytest.param(8, 16, 4, "MISALIGNED_ADDRESS", "16 byte alignment", id="copy-from-misaligned"),
        pytest.param(9, 240, 256, "ILLEGAL_ADDRESS", "global-buffer-overflow", id="copy-to-outside"),
        pytest.param(9, 16, 8, "MISALIGNED_ADDRESS", "16 byte alignment", id="copy-to-misaligned"),
        pytest.param(10, 99, 100, "ILLEGAL_ADDRESS", "dynamic_shared()[at]", id="dynamic-after"),
        pytest.param(10, 0, -1, "ILLEGAL_ADDRESS", "dynamic_shared()[at]", id="dynamic-before"),
        pytest.param(11, 80, 112, "ILLEGAL_ADDRESS", "WRITE of size", id="copy-to-outside-dynamic"),
        pytest.param(12, 976, 992, "ILLEGAL_ADDRESS", "offset 992 of", id="load-once-after"),
        pytest.param(13, 480, 496, "ILLEGAL_ADDRESS", "offset 496 of", id="prefetch-after"),
        pytest.param(13, 0, -16, "ILLEGAL_ADDRESS", "offset -16 of", id="prefetch-before"),
        pytest.param(13, 16, 8, "MISALIGNED_ADDRESS", "16 byte alignment", id="prefetch-misaligned"),
        pytest.param(14, 16, 24, "LAUNCH_FAILED", "no multiple of 16", id="prefetch-odd-size"),
        pytest.param(14, 0, -16, "ILLEGAL_ADDRESS", "-16 bytes", id="prefetch-negative-size"),
        pytest.param(15, 0x87777, 0x8777, "LAUNCH_FAILED", "bit 3", id="selector"),
        pytest.param(16, 0, 1, "ILLEGAL_ADDRESS", "not shared memory", id="shared-address-of-global"),
    ],
)
def test_a_bad_access_is_a_sticky_error_with_a_report(prepare, capsys, what, good, bad, error, report):
    gpu, kernel = prepare(ACCESS, dynamic_shared=100)
    arguments = np.zeros(3, np.int32), np.zeros(1001, np.uint8), what
    run(gpu, kernel, 1, *arguments, good)
    with pytest.raises(DeviceError, match=error):
        run(gpu, kernel, 1, *arguments, bad)
    assert report in emulation_of(gpu).report
    assert report in capsys.readouterr().err
    with pytest.raises(DeviceError, match=error):
        gpu.allocate(1)


WAITS = """(int* out, int what) {
  const int t = threadIdx.x;
  if (what == 0 && t == 37) return;
  if (what == 1 && t == 37) __syncthreads();
  if (what == 2 && t == 37) __syncwarp();
  if (what == 3) __syncwarp(0xFFFF);
  out[t] = __shfl_xor_sync(~0u, t, 1);
  if (what == 4 && t < 32) __syncthreads();
  if (what == 5 && t % 3) return;
  __syncthreads();
}"""


@pytest.mark.slow
@BOTH_ORDERS
@pytest.mark.parametrize(
    ("what", "report"),
    list(
        enumerate(["thread 37 has exited", "deadlock", "divergent warp", "full masks", "divergent barrier"])
    ),
)
def test_threads_that_wait_in_different_places_are_reported(prepare, reverse, what, report):
    gpu, kernel = prepare(WAITS, reverse=reverse)
    with pytest.raises(DeviceError, match="LAUNCH_FAILED"):
        run(gpu, kernel, 1, np.zeros(64, np.int32), what)
    assert report in emulation_of(gpu).report


@BOTH_ORDERS
def test_exited_threads_do_not_hold_up_a_barrier(prepare, reverse):
    gpu, kernel = prepare(WAITS, reverse=reverse)
    np.testing.assert_array_equal(run(gpu, kernel, 2, np.zeros(64, np.int32), 5), np.arange(64) ^ 1)


def test_a_partial_warp_cannot_shuffle(prepare):
    gpu, kernel = prepare(WAITS, threads=48)
    with pytest.raises(DeviceError, match="LAUNCH_FAILED"):
        run(gpu, kernel, 1, np.zeros(48, np.int32), 5)
    assert "thread 48 has exited" in emulation_of(gpu).report


MIRROR = """(float4* out, const float4* in, int use_copy, int wait, int barrier) {
  __shared__ float4 shared[THREADS];
  if (use_copy) shared[threadIdx.x] = in[threadIdx.x], copy_async(shared + threadIdx.x, in + threadIdx.x);
  else shared[threadIdx.x] = in[threadIdx.x];
  if (wait) wait_for_copies();
  if (barrier) __syncthreads();
  out[blockIdx.x * blockDim.x + threadIdx.x] = shared[THREADS - 1 - threadIdx.x];
}"""


@BOTH_ORDERS
@pytest.mark.parametrize(
    ("use_copy", "wait", "barrier", "spoiled"),
    [
        pytest.param(0, 0, 1, 0, id="stores"),
        pytest.param(1, 1, 1, 0, id="copies"),
        pytest.param(0, 0, 0, 32, id="no-syncthreads"),
        pytest.param(1, 0, 1, 64, id="no-wait-for-copies"),
    ],
)
def test_shared_memory_read_too_early_is_nan_in_every_block(
    prepare, reverse, use_copy, wait, barrier, spoiled
):
    gpu, kernel = prepare(MIRROR, reverse=reverse)
    values = np.arange(256, dtype=np.float32).reshape(64, 4)
    got = run(gpu, kernel, 3, np.zeros((3, 64, 4), np.float32), values, use_copy, wait, barrier)
    want = values[::-1].copy()
    want[slice(64 - spoiled, 64) if reverse else slice(spoiled)] = np.nan
    np.testing.assert_array_equal(got, [want] * 3)


@BOTH_ORDERS
def test_order_of_blocks_and_threads(prepare, reverse):
    code = "(int* out) { out[1 + atomicAdd(out, 1)] = blockIdx.x * blockDim.x + threadIdx.x + gridDim.x; }"
    gpu, kernel = prepare(code, threads=1024, reverse=reverse)
    got = run(gpu, kernel, 3, np.zeros(1 + 3 * 1024, np.int32))
    np.testing.assert_array_equal(got[1:], 3 + np.arange(3 * 1024)[:: -1 if reverse else 1])


def test_new_memory_is_nan(prepare):
    gpu, _ = prepare(ACCESS)
    buffer = gpu.allocate(12)
    assert buffer.address % 256 == 0
    assert np.isnan(gpu.download(buffer, [3], np.float32)).all()


def test_offsets_beyond_32_bits(prepare):
    gpu, kernel = prepare(ACCESS)
    large, at = gpu.allocate(5 << 30), (5 << 30) - 1
    gpu.upload(np.uint8([77]), large.part(at))
    assert run(gpu, kernel, 1, np.zeros(1, np.int32), large, 0, at) == [77]


def test_a_graph_that_outlives_its_memory_faults(prepare):
    gpu, kernel = prepare(ACCESS)
    launch = Launch(kernel, 1, gpu.allocate(4), gpu.allocate(4), 0, 0)
    graph = gpu.capture([launch])
    gpu.replay(graph)
    launch.arguments = ()
    gpu.replay(graph)
    with pytest.raises(DeviceError, match="ILLEGAL_ADDRESS"):
        gpu.synchronize()
    assert "no live allocation" in emulation_of(gpu).report


PARAMETERS = """(double* out, int a, i64 b, float c, const int* d, u32 e) {
  out[0] = a, out[1] = b, out[2] = c, out[3] = !d, out[4] = e;
}"""


def test_each_kind_of_parameter(prepare):
    gpu, kernel = prepare(PARAMETERS)
    got = run(gpu, kernel, 1, np.zeros(5), -(1 << 31), -(1 << 40), -1.5, None, (1 << 32) - 1)
    assert got.tolist() == [-(1 << 31), -(1 << 40), -1.5, 1, (1 << 32) - 1]


@pytest.mark.parametrize(
    ("arguments", "report"),
    [
        ((0, 0, 0.0, None), "takes 6 arguments, not 5"),
        ((0, 0, 0.0, None, 0, 0), "takes 6 arguments, not 7"),
        ((1 << 31, 0, 0.0, None, 0), "too much for an int"),
        ((0, 0, 1, None, 0), "not a float"),
        ((0, 0, 0.0, 64, 0), "no live allocation"),
        ((0, 0, 0.0, None, 1 << 32), "too much for a u32"),
    ],
)
def test_arguments_that_do_not_fit_the_signature_are_refused(prepare, arguments, report):
    gpu, kernel = prepare(PARAMETERS)
    with pytest.raises(DeviceError, match="INVALID_VALUE in cuLaunchKernel"):
        run(gpu, kernel, 1, np.zeros(5), *arguments)
    assert report in emulation_of(gpu).report


def bits(value):
    return int(np.float32(value).view(np.uint32))


NEAR_ONE = bits(1 + 2**-12)
WORKED_BY_HAND = {
    "__dp4a((int)a, (int)b, (int)c)": [((0x80FF027F, 0x80030405, 10), 16384 - 3 + 8 + 635 + 10)],
    "__byte_perm(a, b, c)": [
        ((0x83828180, 0x87868584, 0x0347), 0x80838487),
        ((0x83828180, 0x87868584, 0xFFFF8BCF), 0x80838487),  # PTX's prmt would copy signs
    ],
    "__funnelshift_r(a, b, c)": [((0x76543210, 0xFEDCBA98, 8), 0x98765432), ((1, 2, 32), 1)],
    "pick_bytes(a, b, c)": [((0x83828180, 0x87868584, 0xFFFF0347), 0x80838487)],
    "floats_to_halves(x, y)": [((bits(1 + 3 * 2**-11), bits(-2), 0), 0xC0003C02)],
    "floats_to_bf16s(x, y)": [
        ((bits(1 + 2**-8), bits(-1 - 3 * 2**-8), 0), 0xBF823F80),
        ((0x7F7FFFFF, 0xFFFFFFFF, 0), 0x7FFF7F80),
    ],
    "__float_as_uint(__fdividef(x, y))": [
        ((bits(3), bits(-4), 0), bits(-0.75)),
        ((bits(2.0**127), bits(2.0**127), 0), 0),
    ],
    "__float2int_rn(1000 * __expf(x) + exp2f(y))": [((bits(1), bits(3), 0), 2726)],
    "__float_as_uint(__frcp_rn(x))": [((bits(3), 0, 0), bits(1 / 3))],
    "atomicAdd(&a, b) * 100 + (__threadfence(), 0)": [((3, 4, 0), 300)],
    "(atomicAdd(&a, b), __ldcg(&a))": [((3, -1, 0), 2)],
    "(c = atomicInc(&a, b), 100 * c + a)": [((3, 4, 0), 304), ((4, 4, 0), 400), ((9, 4, 0), 900)],
    "__popc(a)": [((0x80000103, 0, 0), 4)],
    "min((int)a, (int)b)": [((-1, 1, 0), -1)],
    "min(a, (int)b)": [((1, -1, 0), 1)],
    "max((i64)a << 8, (i64)b) >> 8": [((1 << 24, 5, 0), 1 << 24)],
    "__float2int_rn(x)": [
        ((bits(value), 0, 0), want)
        for value, want in [(2.5, 2), (-3.5, -4), (np.nan, 0), (2**31, 2**31 - 1), (-np.inf, -(2**31))]
    ],
    "float_to_half(x)": [
        ((bits(value), 0, 0), want)
        for value, want in [(1 + 2**-11, 0x3C00), (1 + 3 * 2**-11, 0x3C02), (65520, 0x7C00), (2**-24, 1)]
    ],
    "__float_as_uint(half_to_float(a))": [((0x8001, 0, 0), bits(-(2**-24))), ((0x7BFF, 0, 0), bits(65504))],
    "subtract_half_pairs(a, b)": [((0x64056400, 0x64006402, 0), 0x4500C000)],  # (1029, 1024) - (1024, 1026)
    "__float_as_uint(x * x + y)": [((NEAR_ONE, bits(-1), 0), bits(2**-11 + 2**-24))],
    "__float_as_uint(__fmul_rn(x, x) + y)": [((NEAR_ONE, bits(-1), 0), bits(2**-11))],
    "__float_as_uint(__fadd_rn(y * y, x))": [((bits(-1), NEAR_ONE, 0), bits(2**-11))],
    "__float_as_uint(fmaxf(x, y) + fminf(y, x))": [((bits(np.nan), bits(2), 0), bits(4))],
    "__float_as_uint(fmaf(rsqrtf(fabsf(x)), expf(y), tanhf(y)))": [((bits(-4), 0, 0), bits(0.5))],
    "__shfl_sync(~0u, threadIdx.x, a)": [((35, 0, 0), 35), ((4, 0, 0), 36)],
    "__shfl_sync(~0u, threadIdx.x, a, 8)": [((9, 0, 0), 57)],
    "__shfl_xor_sync(~0u, (i64)threadIdx.x << 32, a) >> 32": [((5, 0, 0), 58)],
}


def test_intrinsics_give_values_worked_by_hand(prepare):
    cases = "\n".join(f"if (what == {i}) result = {text};" for i, text in enumerate(WORKED_BY_HAND))
    gpu, kernel = prepare(f"""(u32* out, int what, u32 a, u32 b, u32 c) {{
      const float x = __uint_as_float(a), y = __uint_as_float(b);
      u32 result = 0;
      {cases}
      out[threadIdx.x] = result;
    }}""")
    for what, (text, examples) in enumerate(WORKED_BY_HAND.items()):
        for arguments, want in examples:
            got = run(gpu, kernel, 1, np.zeros(64, np.uint32), what, *(value % 2**32 for value in arguments))
            assert got[63] == want % 2**32, (text, arguments)


@pytest.mark.parametrize(
    ("capability", "names"),
    [
        (70, "load_fragments load_fragments_transposed"),
        (75, "floats_to_halves floats_to_bf16s"),
        (89, "barrier_init barrier_arrive barrier_wait arrive_and_copy publish_shared"),
        (100, "wgmma_begin wgmma_commit wgmma_wait wgmma_bf16 wgmma_f16 wgmma_f16_transposed"),
    ],
)
def test_what_a_capability_lacks_does_not_build(prepare, capability, names):
    gpu, kernel = prepare(f"() {{ {'; '.join(names.split())}; }}", capability=capability)
    with pytest.raises(BuildError) as caught:
        gpu.load(kernel)
    assert all(f"{name}_needs" in str(caught.value) for name in names.split())


def test_dynamic_shared_memory_is_nan_in_every_block_and_aligned_only_to_16(prepare):
    code = """(u32* out) {
      u32* words = (u32*)dynamic_shared();
      out[2 * blockIdx.x] = words[9], words[9] = 0;
      out[2 * blockIdx.x + 1] = shared_address(words + 9);
    }"""
    gpu, kernel = prepare(code, 1, dynamic_shared=40)
    for word, address in run(gpu, kernel, 2, np.zeros((2, 2), np.uint32)):
        assert (word, address % 32, address >> 18) == (0xFFFFFFFF, (16 + 36) % 32, 0)


def test_static_shared_memory_counts_against_the_limit(prepare):
    room = (227 << 10) - 256
    gpu, kernel = prepare(ACCESS, dynamic_shared=room, capability=90)
    arguments = np.zeros(1, np.int32), np.uint8([7]), 0, 0
    assert run(gpu, kernel, 1, *arguments) == [7]
    gpu, kernel = prepare(ACCESS, dynamic_shared=room + 1, capability=90)
    assert f"{room:,} dynamic shared bytes" in report_of(gpu, kernel, 1, *arguments)


def test_a_launch_may_have_fewer_threads_than_the_kernel_but_not_more(prepare):
    gpu, kernel = prepare(WAITS)
    out = gpu.upload(np.zeros(64, np.int32))
    gpu.run([Launch(kernel, 1, out, 5, threads=32)])
    assert gpu.download(out, [64], np.int32).tolist() == [t ^ 1 for t in range(32)] + [0] * 32
    for threads in (48, 96):
        with pytest.raises(DeviceError, match="INVALID_VALUE"):
            gpu.run([Launch(kernel, 1, out, 5, threads=threads)])


def test_capabilities_share_a_library_only_if_their_code_is_the_same(prepare, tmp_path):
    _, kernel = prepare("(int* out) { *out = __CUDA_ARCH__ > 0; }")
    assert toolchain.kernel_library(kernel, 61, tmp_path) != toolchain.kernel_library(kernel, 90, tmp_path)
    prepare(PARAMETERS)
    assert toolchain.kernel_library(kernel, 61, tmp_path) == toolchain.kernel_library(kernel, 90, tmp_path)


def test_builds_at_the_same_time_leave_one_working_library(prepare, monkeypatch, tmp_path):
    gpu, kernel = prepare("(int* out) { *out = 7; }")
    monkeypatch.setattr(toolchain, "BUILD", tmp_path / "new folder")
    with ThreadPoolExecutor(3) as pool:
        libraries = set(pool.map(lambda arch: toolchain.kernel_library(kernel, arch, tmp_path), (61, 70, 80)))
    assert list(libraries) == list(toolchain.BUILD.glob("**/*.so"))
    assert run(gpu, kernel, 1, np.zeros(1, np.int32)) == [7]


def test_without_gxx_the_reason_is_given(prepare, monkeypatch, tmp_path):
    prepare(PARAMETERS)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(EmulatorMissingError, match=r"needs g\+\+"):
        toolchain.device_program.__wrapped__()
