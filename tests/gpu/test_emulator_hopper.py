"""What capability 9.0 adds to the emulator: overlapping launches, barriers, bulk copies and wgmma."""

import numpy as np
import pytest

from quantkit.errors import DeviceError
from quantkit.kernels.gpu.launch import Launch
from tests.gpu.emulator import emulation_of
from tests.gpu.emulator.layouts import K_MAJOR, MN_MAJOR, encoded, held_by_warpgroups, swizzled
from tests.gpu.emulator.probes import BOTH_ORDERS, prepare, report_of, run

__all__ = ["prepare"]


def with_mistakes(code, mistakes):
    """In `code`, each name of `mistakes` is true when the argument `mistake` is its number, from 1."""
    flags = "".join(f"const bool {name} = mistake == {i};" for i, name in enumerate(mistakes, 1))
    return code.replace("{", "{" + flags, 1)


def each_of(mistakes):
    cases = list(enumerate(mistakes.values(), 1))
    return pytest.mark.parametrize(("mistake", "report"), cases, ids=list(mistakes))


OVERLAP_MISTAKES = {
    "one_never_waits": "ended without wait_for_earlier_kernels",
    "writes_early": "out[0] = 0",
    "reads_early": "sum += in[0]",
    "last_block_reads_early": "No thread is past wait_for_earlier_kernels",
}
OVERLAP = with_mistakes(
    """(int* out, const int* in, const int* weights, int mistake) {
  __shared__ int weight;
  let_next_kernel_start();
  if (threadIdx.x == 5) weight = *weights;
  __syncthreads();
  int sum = weight;
  if (one_never_waits && threadIdx.x == 37) return;
  if (writes_early && threadIdx.x == 37) out[0] = 0;
  if ((reads_early || (last_block_reads_early && blockIdx.x == 2)) && threadIdx.x == 37) sum += in[0];
  wait_for_earlier_kernels();
  *out = sum + *in;
}""",
    OVERLAP_MISTAKES,
)


def chain(gpu, kernel, mistake):
    """The last launch reads what the first has written."""
    one, first, second, third = (gpu.upload(np.int32([1])) for _ in range(4))
    steps = [(first, one, 0), (second, one, 0), (third, first, mistake)]
    return [Launch(kernel, 3, out, source, one, wrong) for out, source, wrong in steps], third


@pytest.mark.parametrize("captured", [False, True], ids=["direct", "graph"])
def test_overlapping_launches_may_read_weights_before_they_wait(prepare, captured):
    gpu, kernel = prepare(OVERLAP, capability=90)
    launches, out = chain(gpu, kernel, 0)
    gpu.replay(gpu.capture(launches)) if captured else gpu.run(launches)
    assert gpu.download(out, [1], np.int32) == [3]
    assert [launch.overlaps for launch in emulation_of(gpu).launches] == [False, True, True]


@each_of(OVERLAP_MISTAKES)
def test_mistakes_in_overlapping_launches_are_reported(prepare, mistake, report):
    gpu, kernel = prepare(OVERLAP, capability=90)
    gpu.replay(gpu.capture(chain(gpu, kernel, mistake)[0]))
    with pytest.raises(DeviceError):
        gpu.synchronize()
    assert report in emulation_of(gpu).report


def test_a_launch_that_does_not_overlap_settles_all_before_it(prepare):
    gpu, kernel = prepare(OVERLAP, capability=90)
    launches, out = chain(gpu, kernel, 1 + list(OVERLAP_MISTAKES).index("reads_early"))
    gpu.run(launches[:1])
    gpu.run(launches[1:])
    assert gpu.download(out, [1], np.int32) == [3]


BARRIER_MISTAKES = {
    "no_init": "not initialised",
    "init_twice": "initialised twice",
    "no_arrivals": "cannot count 0",
    "not_published": "publish_shared() after barrier_init()",
    "overwritten": "has been overwritten",
    "arrival_missing": "deadlock",
    "arrival_extra": "too many arrivals",
    "not_a_parity": "must be 0 or 1",
    "odd_size": "no multiple of 16",
    "misaligned_source": "16 byte alignment",
    "long_source": "offset 16 of an allocation of 256",
    "long_target": "target of a bulk copy is out of bounds",
    "target_written": "written while the copy was under way",
    "no_wait": "nobody has waited for the copy",
}
BARRIERS = with_mistakes(
    """(u32 (*out)[64], const u8* in, int mistake) {
  __shared__ Barrier barrier;
  u8* target = dynamic_shared();
  const int t = threadIdx.x;
  if (t == 0 && !no_init) barrier_init(&barrier, no_arrivals ? 0 : arrival_missing ? 3 : 2);
  if (t == 0 && init_twice) barrier_init(&barrier, 2);
  if (t == 0 && overwritten) barrier = 0;
  if (t == 0 && !not_published) publish_shared();
  ((u32*)target)[t] = 0;
  __syncthreads();
  barrier_wait(&barrier, 1);
  in += 16 * long_source + misaligned_source;
  if (t == 7) arrive_and_copy(&barrier, target + 16 * long_target, in, 256 - odd_size);
  if (t == 40 || (t == 41 && arrival_extra)) barrier_arrive(&barrier);
  __syncthreads();
  out[0][t] = ((u32*)target)[t];
  if (target_written) target[9] = 0;
  if (!no_wait) barrier_wait(&barrier, not_a_parity ? 2 : 0);
  out[1][t] = ((u32*)target)[t];
}""",
    BARRIER_MISTAKES,
)


@BOTH_ORDERS
def test_the_target_of_a_bulk_copy_is_nan_until_the_phase_ends(prepare, reverse):
    gpu, kernel = prepare(BARRIERS, dynamic_shared=256, capability=90, reverse=reverse)
    values = np.arange(64, dtype=np.float32)
    got = run(gpu, kernel, 2, np.zeros((2, 64), np.float32), values, 0)
    np.testing.assert_array_equal(got, [values * np.nan, values])


@pytest.mark.slow
@each_of(BARRIER_MISTAKES)
def test_mistakes_with_barriers_are_reported(prepare, mistake, report):
    gpu, kernel = prepare(BARRIERS, dynamic_shared=256, capability=90)
    assert report in report_of(gpu, kernel, 1, np.zeros(128, np.uint32), np.zeros(256, np.uint8), mistake)


PRODUCT_MISTAKES = {
    "released_early": "has changed while the wgmma",
    "too_few_readers": "has changed while the wgmma",
    "copy_not_awaited": "has changed while the wgmma",
    "arrives_before_other_lanes": "has changed while the wgmma",
    "not_published": "no publish_shared() has followed",
    "published_too_soon": "no publish_shared() has followed",
    "parity_flipped": "deadlock",
    "no_begin": "needs wgmma_begin()",
    "no_commit": "not committed",
    "sum_written": "written before the wait",
    "no_last_wait": "no wgmma_wait<0>",
    "not_aligned": "aligned to 1024",
    "other_swizzle": "only the 128-byte swizzle",
    "long_stride": "a matrix of wgmma is out of bounds",
    "own_descriptor": "divergent warpgroup",
}
# A ring of two stages. The last warp stores A and copies B, and each warpgroup multiplies 64 rows of A.
PRODUCT = with_mistakes(
    """(float (*out)[COUNT], const uint4* a, const u8* b, int steps, int mistake) {
  constexpr int kGroups = THREADS / 128, kA = kGroups * 64 * 128, kB = 2 * COUNT * 128;
  __shared__ Barrier stored[2], copied[2], empty[2];
  u8* stages = dynamic_shared() + ((128 * not_aligned - shared_address(dynamic_shared())) % 1024);
  const int t = threadIdx.x, lane = t % 32;
  if (t < 2) {
    barrier_init(stored + t, arrives_before_other_lanes ? 1 : 32), barrier_init(copied + t, 1);
    barrier_init(empty + t, too_few_readers ? 4 : 4 * kGroups), publish_shared();
  }
  __syncthreads();
  if (t >= 128 * kGroups) {
    for (int step = 0; step < steps; step++) {
      const int s = step % 2;
      u8* stage = stages + s * (kA + kB);
      barrier_wait(empty + s, step / 2 % 2 ^ !parity_flipped);
      if (lane == 0) arrive_and_copy(copied + s, stage + kA, b + step * kB, kB);
      if (published_too_soon) publish_shared(), __syncwarp();
      if (arrives_before_other_lanes && lane == 0) barrier_wait(copied + s, step / 2 % 2);
      if (arrives_before_other_lanes) __syncwarp();
      for (int i = lane; i < kA / 16; i += 32) ((uint4*)stage)[i] = a[step * kA / 16 + i];
      if (!not_published && !published_too_soon) publish_shared();
      if (!arrives_before_other_lanes || lane == 0) barrier_arrive(stored + s);
    }
    return;
  }
  float c[COUNT];
  for (int i = 0; i < COUNT; i++) c[i] = out[t][i];
  const u64 mode = (u64)(other_swizzle ? 2 : 1) << 62 | (u64)(long_stride ? 4096 : 64) << 32 | 1 << 16;
  for (int step = 0; step < steps; step++) {
    const int s = step % 2, at = shared_address(stages + s * (kA + kB));
    barrier_wait(stored + s, step / 2 % 2);
    if (!copy_not_awaited || step) barrier_wait(copied + s, step / 2 % 2);
    if (!no_begin) wgmma_begin(c);
    const int own = at + (own_descriptor ? t / 32 % 2 : t / 128) * 8192;
    for (int k = 0; k < 128; k += 32) wgmma_bf16(c, mode | (own + k) >> 4, mode | (at + kA + k) >> 4);
    if (copy_not_awaited) barrier_wait(copied + s, step / 2 % 2);
    if (!no_commit) wgmma_commit();
    if (sum_written) c[3] = 0;
    if (!released_early) wgmma_wait<1>(c);
    if (step && lane == 0) barrier_arrive(empty + (s ^ 1));
  }
  if (!no_last_wait) wgmma_wait<0>(c);
  for (int i = 0; i < COUNT; i++) out[t][i] = c[i];
}""",
    PRODUCT_MISTAKES,
)
STEPS = 5


def stages_of(matrix):
    return swizzled(encoded(matrix, "bf16").reshape(len(matrix), STEPS, 64).transpose(1, 0, 2), K_MAJOR)


def product(prepare, groups, n, **options):
    """The GPU, the arguments of `run` but the mistake, and the right result."""
    rng, m = np.random.default_rng(0), 64 * groups
    a, b, c = (rng.integers(-128, 128, shape) for shape in ((m, 64 * STEPS), (n, 64 * STEPS), (m, n)))
    code, shared = PRODUCT.replace("COUNT", str(n // 2)), 2 * (m + n) * 128 + 1008
    gpu, kernel = prepare(code, 128 * groups + 32, shared, capability=90, **options)
    arguments = kernel, 1, held_by_warpgroups(c).astype(np.float32), stages_of(a), stages_of(b), STEPS
    return gpu, arguments, held_by_warpgroups(a @ b.T + c)


@BOTH_ORDERS
@pytest.mark.parametrize(("groups", "n"), [(2, 128), (2, 256), (7, 64)])
def test_a_pipeline_of_wgmma_multiplies_matrices_laid_out_as_in_cute(prepare, reverse, groups, n):
    gpu, arguments, want = product(prepare, groups, n, reverse=reverse)
    for _ in range(2):
        np.testing.assert_array_equal(run(gpu, *arguments, 0), want)


@pytest.mark.slow
@each_of(PRODUCT_MISTAKES)
def test_mistakes_in_a_pipeline_of_wgmma_are_reported(prepare, mistake, report):
    gpu, arguments, _ = product(prepare, 2, 128)
    assert report in report_of(gpu, *arguments, mistake)


HALF_MISTAKES = {
    "published_before_copied": "no publish_shared() has followed",
    "sum_written_after_begin": "was written after wgmma_begin()",
    "operand_written_after_begin": "was written after wgmma_begin()",
    "operand_not_named": "needs wgmma_begin() of its registers",
    "begun_before_the_wait": "needs wgmma_begin() of its registers",
    "operand_reused_early": "a register has changed while the wgmma",
    "sum_written_early": "written before the wait",
    "tile_reused_early": "shared memory has changed while the wgmma",
}
# Two products in flight, as in attention: Q K^T, and P V with P in registers.
HALVES = with_mistakes(
    """(float (*out)[128][32], const uint4* tiles, const u32 (*p)[128][4], int mistake) {
  uint4* shared = (uint4*)aligned_dynamic_shared();
  const int t = threadIdx.x;
  for (int i = t; i < 3 * 512; i += 128) copy_async(shared + i, tiles + i);
  if (!published_before_copied) wait_for_copies();
  publish_shared(), wait_for_copies(), __syncthreads();
  const u64 q = descriptor(shared), k = descriptor(shared + 512), v = descriptor(shared + 1024);
  float scores[32] = {}, sums[32] = {};
  u32 a[4][4];
  for (int i = 0; i < 16; i++) a[i / 4][i % 4] = p[i / 4][t][i % 4];
  wgmma_begin(scores);
  for (int n = 0; n < 4; n++) wgmma_f16(scores, q + 2 * n, k + 2 * n);
  wgmma_commit();
  if (operand_not_named) wgmma_begin(sums);
  else wgmma_begin(sums, a);
  if (sum_written_after_begin && t == 77) sums[31] = 1;
  if (operand_written_after_begin && t == 77) a[3][3]++;
  for (int n = 0; n < 4; n++) wgmma_f16_transposed(sums, a[n], v + 128 * n);
  wgmma_commit();
  wgmma_wait<1>(scores), wgmma_wait<1>(sums);
  for (int i = 0; i < 32; i++) out[0][t][i] = scores[i], out[1][t][i] = sums[i];
  if (operand_reused_early && t == 77) a[0][0]++;
  if (sum_written_early && t == 77) sums[0] = 0;
  if (tile_reused_early && t == 77) shared[1535].x++;
  wgmma_wait<0>(sums, a);
  for (int i = 0; i < 32; i++) out[2][t][i] = sums[i];
  if (begun_before_the_wait) wgmma_f16(sums, q, k);
}""",
    HALF_MISTAKES,
)


def halves(prepare, **options):
    q, k, v, p = np.random.default_rng(0).integers(-128, 128, (4, 64, 64))
    tiles = encoded(np.vstack([swizzled(np.stack([q, k]), K_MAJOR), swizzled(v.T, MN_MAJOR)]), "f16")
    weights = encoded(np.stack([held_by_warpgroups(part) for part in np.hsplit(p, 4)]), "f16")
    gpu, kernel = prepare(HALVES, 128, 3 * 8192 + 1008, capability=90, **options)
    want = [held_by_warpgroups(matrix) for matrix in (q @ k.T, np.full((64, 64), np.nan), p @ v)]
    return gpu, (kernel, 1, np.zeros((3, 128, 32), np.float32), tiles, weights), want


@BOTH_ORDERS
def test_wgmma_multiplies_halves_laid_out_as_in_cute_and_ends_in_order(prepare, reverse):
    gpu, arguments, want = halves(prepare, reverse=reverse)
    np.testing.assert_array_equal(run(gpu, *arguments, 0), want)


@each_of(HALF_MISTAKES)
def test_mistakes_with_the_registers_of_wgmma_are_reported(prepare, mistake, report):
    gpu, arguments, _ = halves(prepare)
    assert report in report_of(gpu, *arguments, mistake)


SUMS = """(float* out, int warps) {
  u32* ones = (u32*)(dynamic_shared() + -shared_address(dynamic_shared()) % 1024);
  ones[threadIdx.x % 256] = 0x3F803F80;
  publish_shared();
  __syncthreads();
  if (threadIdx.x >= 32 * warps) return;
  const u64 matrix = 1ull << 62 | shared_address(ones) >> 4;
  float c[2][32] = {};
  wgmma_begin(c);
  wgmma_bf16(c[0], matrix, matrix), wgmma_bf16(c[1], matrix, matrix), wgmma_bf16(c[1], matrix, matrix);
  wgmma_commit();
  out[0] = c[0][0];
  wgmma_wait<0>(c[0]);
  out[1] = c[0][0], out[2] = c[1][0];
  wgmma_wait<0>(c[1]);
  out[3] = c[1][0];
}"""


def test_sums_are_nan_until_their_own_wait_and_need_four_warps(prepare):
    gpu, kernel = prepare(SUMS, 1024, 2048, capability=90)
    np.testing.assert_array_equal(run(gpu, kernel, 2, np.zeros(4, np.float32), 32), [np.nan, 16, np.nan, 32])
    assert "Thread 896 waits for the other warps" in report_of(gpu, kernel, 1, np.zeros(4, np.float32), 31)
