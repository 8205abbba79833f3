"""The emulator's tensor cores against CuTe and Triton. test_emulator_hopper.py has wgmma's fragments."""

import re

import numpy as np
import pytest
from tensor_layouts import atoms_nv

from quantkit.kernels.cuda.attention_kernels import Heads, wgmma_kernel
from quantkit.kernels.gpu import nvrtc
from tests.gpu.emulator import BuildError
from tests.gpu.emulator.layouts import encoded, held, table
from tests.gpu.emulator.probes import BOTH_ORDERS, prepare, report_of, run

__all__ = ["prepare"]

ATOMS = {
    "m8n8k4_f16": atoms_nv.SM70_8x8x4_F32F16F16F32_TN,
    "m8n8k4_f16_transposed": atoms_nv.SM70_8x8x4_F32F16F16F32_TT,
    "m8n8k16_s8": atoms_nv.SM75_8x8x16_S32S8S8S32_TN,
    "m16n8k8_f16": atoms_nv.SM75_16x8x8_F32F16F16F32_TN,
    "m16n8k16_s8": atoms_nv.SM80_16x8x16_S32S8S8S32_TN,
    "m16n8k32_s8": atoms_nv.SM80_16x8x32_S32S8S8S32_TN,
    "m16n8k8_tf32": atoms_nv.SM80_16x8x8_F32TF32TF32F32_TN,
    "m16n8k16_f16": atoms_nv.SM80_16x8x16_F32F16F16F32_TN,
    "m16n8k16_bf16": atoms_nv.SM80_16x8x16_F32BF16BF16F32_TN,
}


def fragments(matrices, layout, atom):
    """[products, rows, columns] to [32 lanes, values]. Volta's four products start 4 lanes apart."""
    values = np.concatenate([held(matrix, layout) for matrix in matrices])
    if atom.thr_id is None:
        return values
    return values[np.argsort([4 * product + atom.thr_id(i) for product in range(4) for i in range(8)])]


@pytest.mark.parametrize("name", ATOMS)
def test_mma_multiplies_fragments_laid_out_as_in_cute(prepare, name):
    atom, kind, rng = ATOMS[name], name.split("_")[1], np.random.default_rng(0)
    (m, n, k), capability = atom.shape_mnk, int(atom.name[2:4])
    products = 1 if atom.thr_id is None else 4
    a, b, c = (rng.integers(-128, 128, (products, *shape)) for shape in ((m, k), (n, k), (m, n)))
    both = fragments(a, atom.a_layout, atom), fragments(b, atom.b_layout, atom)
    words = encoded(np.hstack(both), kind).view(np.uint32)
    sums = fragments(c, atom.c_layout, atom).astype(np.int32 if kind == "s8" else np.float32)
    operands = ", ".join(f"in[threadIdx.x][{i}]" for i in range(words.shape[1]))
    accumulator = "c[threadIdx.x][0], c[threadIdx.x][1]" if name == "m8n8k16_s8" else "c[threadIdx.x]"
    number = "int" if kind == "s8" else "float"
    code = f"""({number} (*c)[{sums.shape[1]}], const u32 (*in)[{words.shape[1]}]) {{
      mma_{name}({accumulator}, {operands});
    }}"""
    want = np.vstack([fragments(a @ b.transpose(0, 2, 1) + c, atom.c_layout, atom)] * 2)
    for reverse in (False, True):
        gpu, kernel = prepare(code, capability=capability, reverse=reverse)
        np.testing.assert_array_equal(
            run(gpu, kernel, 1, np.vstack([sums] * 2), np.vstack([words] * 2)), want
        )

    gpu, kernel = prepare(code, capability={70: 75, 75: 70, 80: 75}[capability])
    with pytest.raises(BuildError, match=f"mma_{name}_needs"):
        gpu.load(kernel)


FRAGMENTS = """(u32 (*out)[4], const uint4* in, int transposed, int offset) {
  __shared__ uint4 rows[32];
  rows[threadIdx.x * 5 % 32] = in[threadIdx.x];
  __syncwarp();
  const u8* row = offset < 0 ? (const u8*)in : (u8*)(rows + threadIdx.x * 5 % 32) + offset;
  if (transposed) load_fragments_transposed(out[threadIdx.x], row);
  else load_fragments(out[threadIdx.x], row);
}"""


@BOTH_ORDERS
@pytest.mark.parametrize(
    "atom", [atoms_nv.SM75_U32x4_LDSM_N, atoms_nv.SM75_U16x8_LDSM_T], ids=["plain", "transposed"]
)
def test_fragments_are_loaded_as_in_cute(prepare, reverse, atom):
    gpu, kernel = prepare(FRAGMENTS, 32, capability=75, reverse=reverse)
    given, want = (table(bits)[:, ::16] // 16 for bits in (atom.src_layout_bits, atom.dst_layout_bits))
    given = np.ascontiguousarray(given, np.uint16)
    got = run(gpu, kernel, 1, np.zeros((32, 8), np.uint16), given, ".trans" in atom.ptx, 0)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("offset", "report"), [(8, "16 byte alignment"), (16, "buffer-overflow"), (-1, "not shared memory")]
)
def test_a_bad_row_of_fragments_is_reported(prepare, offset, report):
    gpu, kernel = prepare(FRAGMENTS, 32)
    assert report in report_of(gpu, kernel, 1, np.zeros(512, np.uint8), np.zeros(512, np.uint8), 0, offset)


def triton_attention():
    """The PTX of (Q K^T) V, for squares of 64 x 64 halves."""
    triton = pytest.importorskip("triton")
    import triton.language as tl
    from triton.backends.compiler import GPUTarget

    @triton.jit
    def attend(q, k, v, out):
        square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        scores = tl.dot(tl.load(q + square), tl.trans(tl.load(k + square)))
        tl.store(out + square, tl.dot(scores.to(tl.float16), tl.load(v + square)))

    signature = {**dict.fromkeys("qkv", "*fp16"), "out": "*fp32"}
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(4)}
    source = triton.compiler.ASTSource(attend, signature, {}, aligned)
    return triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"]


def wgmma_forms(ptx):
    """Each instruction with its last operands, which scale and transpose A and B."""
    return set(re.findall(r"(wgmma\.mma_async\S+) .*%rd\d+, [%\w]+, ([\d, ]+);", ptx))


def test_descriptors_and_flags_of_wgmma_are_those_that_triton_writes(prepare, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    if not nvrtc.installed():
        pytest.skip(f"needs NVRTC: {nvrtc.INSTALL}")
    theirs = triton_attention()
    ours = nvrtc.cubin_compiler(90).nvrtc.compile(wgmma_kernel(Heads(1, 1, 64, 64, 64), 1), 90).ptx.decode()
    assert wgmma_forms(ours) == wgmma_forms(theirs)
    assert len(wgmma_forms(ours)) == 2

    code = """(u64* out, const int* halves) {
      const u16* tile = (u16*)aligned_dynamic_shared();
      out[threadIdx.x] = descriptor(tile + halves[threadIdx.x]) - shared_address(tile) / 16;
    }"""
    gpu, kernel = prepare(code, 8, 8192 + 1008, capability=90)
    steps = np.int32(
        [*range(0, 64, 16), *range(0, 64 * 64, 16 * 64)]
    )  # along keys' rows, and down the values
    unused = 1 << 16  # the leading offset, which CUTLASS sets and Triton does not
    got = {value - unused for value in run(gpu, kernel, 1, np.zeros(8, np.uint64), steps).tolist()}
    assert got == set(map(int, re.findall(r"\b\d{19}\b", theirs)))
