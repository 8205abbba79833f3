"""Random matrices in each quantized layout, packed here and by the libraries that define the layouts.

packers.json has a digest of what their code gives, to which our packing is held. To record it again, with
torch, compressed-tensors, auto-gptq and autoawq on the path (the last two need not import):

    python -m tests.convert.packers
"""

import hashlib
import json
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import numpy as np

from quantkit.reference.plain import E4M3_VALUES

RECORD = Path(__file__).with_suffix(".json")
SHAPE = (96, 128)
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
_DTYPES = {"int32": "I32", "int64": "I64", "int8": "I8", "uint8": "U8", "float16": "F16", "float32": "F32"}


class Fp8(np.ndarray):
    """Bytes that are saved as F8_E4M3."""


def save_tensors(path, tensors):
    entries, start = {}, 0
    for name, array in tensors.items():
        dtype = "F8_E4M3" if isinstance(array, Fp8) else _DTYPES[array.dtype.name]
        entries[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [start, start + array.nbytes]}
        start += array.nbytes
    header = json.dumps(entries).encode()
    path.write_bytes(
        len(header).to_bytes(8, "little") + header + b"".join(a.tobytes() for a in tensors.values())
    )


def _packed(fields, bits):
    """Along the rows, as int32."""
    stream = (fields[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(len(fields), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view("<i4")


@dataclass(frozen=True)
class Layout:
    method: str
    bits: int = 4
    block: tuple[int, int] = (1, 32)
    """0 for the whole axis."""
    symmetric: bool = True
    reordered: bool = False
    form: str = "pack-quantized"

    @property
    def config(self):
        if self.method != "compressed-tensors":
            own = {"version": "GEMM"} if self.method == "awq" else {"checkpoint_format": self.form}
            return {"quant_method": self.method, "bits": self.bits, "group_size": self.block[1] or -1, **own}
        match self.block:
            case (rows, 0):
                strategy = {"strategy": "channel" if rows else "tensor"}
            case (1, size):
                strategy = {
                    "strategy": "tensor_group" if "nvfp4" in self.form else "group",
                    "group_size": size,
                }
            case _:
                strategy = {"strategy": "block", "block_structure": list(self.block)}
        kind = "int" if self.form in ("pack-quantized", "int-quantized") else "float"
        weights = {"num_bits": self.bits, "type": kind, "symmetric": self.symmetric, **strategy}
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        return {"quant_method": self.method, "format": self.form, "config_groups": groups}

    def make(self, shape, seed=0):
        """The values, their tensors by suffix, and the scales, zero points and groups that they came from."""
        rng, (rows, columns), middle = np.random.RandomState(seed), shape, 1 << self.bits - 1
        height, width = self.block[0] or rows, self.block[1] or columns
        grid, groups = (-(-rows // height), -(-columns // width)), np.arange(columns) // width
        groups = rng.permutation(groups) if self.reordered else groups
        codes = rng.randint(2 * middle, size=shape)
        zeros = np.full(grid, middle) if self.symmetric else rng.randint(1, 2 * middle, size=grid)
        scales = (rng.randint(8, 16, size=grid) * 2.0 ** -(6 + self.bits)).astype(np.float32)

        def spread(factors):
            return factors[np.arange(rows) // height][:, groups]

        if self.form == "float-quantized":
            codes[np.isin(codes, (127, 128, 255))] = 0  # NaN and minus zero
            levels, tensors = E4M3_VALUES[codes], {"weight": codes.astype(np.uint8).view(Fp8)}
        elif "fp4" in self.form:
            codes[codes == 8] = 0
            scales = 2.0 ** np.floor(np.log2(scales)) if "mxfp4" in self.form else scales
            levels, tensors = _FP4[codes], {"weight_packed": _packed(codes, 4).view(np.uint8)}
        else:
            levels, tensors = codes - spread(zeros), self._integers(codes, zeros, groups)
        return (
            (levels * spread(scales)).astype(np.float32),
            tensors | self._scales(scales),
            (scales, zeros, groups),
        )

    def _integers(self, codes, zeros, groups):
        bits, middle = self.bits, 1 << self.bits - 1
        if self.method == "gptq":
            stored = _packed(zeros.T - (self.form == "gptq"), bits)
            return {"qweight": _packed(codes, bits).T, "qzeros": stored, "g_idx": groups.astype(np.int32)}
        if self.method == "awq":
            order = np.arange(len(codes)).reshape(-1, 4, 2).swapaxes(1, 2).ravel()
            return {"qweight": _packed(codes.T[:, order], 4), "qzeros": _packed(zeros.T[:, order], 4)}
        if self.form == "int-quantized":
            tensors, points = {"weight": (codes - middle).astype(np.int8)}, (zeros - middle).astype(np.int8)
        else:
            tensors = {"weight_packed": _packed(codes, bits), "weight_shape": np.array(codes.shape, np.int64)}
            points = _packed(zeros.T, bits).T
        tensors |= {"weight_g_idx": groups.astype(np.int32)} if self.reordered else {}
        return tensors if self.symmetric else tensors | {"weight_zero_point": points}

    def _scales(self, scales):
        if self.method != "compressed-tensors":
            return {"scales": scales.T.astype(np.float16)}
        if "mxfp4" in self.form:
            return {"weight_scale": (np.log2(scales) + 127).astype(np.uint8)}
        if "nvfp4" in self.form:
            codes = np.searchsorted(E4M3_VALUES[:127], 1024 * scales).astype(np.uint8)
            return {"weight_scale": codes.view(Fp8), "weight_global_scale": np.float32([1024])}
        return {"weight_scale": scales if self.block[0] else scales.ravel()}


_COMPRESSED = "compressed-tensors"
LAYOUTS = {
    **{f"gptq-{bits}": Layout("gptq", bits, (1, 32), False, bits != 8, "gptq") for bits in (2, 3, 4, 8)},
    "gptq-whole-rows": Layout("gptq", block=(1, 0), form="gptq"),
    "awq": Layout("awq", symmetric=False),
    "fp8-tensor": Layout(_COMPRESSED, 8, (0, 0), form="float-quantized"),
    "fp8-channel": Layout(_COMPRESSED, 8, (1, 0), form="float-quantized"),
    "fp8-block": Layout(_COMPRESSED, 8, (32, 64), form="float-quantized"),
    "int8-channel": Layout(_COMPRESSED, 8, (1, 0), False, form="int-quantized"),
    "packed-4": Layout(_COMPRESSED),
    "packed-4-asymmetric": Layout(_COMPRESSED, symmetric=False),
    "packed-3-asymmetric": Layout(_COMPRESSED, 3, symmetric=False),
    "packed-8-channel": Layout(_COMPRESSED, 8, (1, 0)),
    "nvfp4": Layout(_COMPRESSED, block=(1, 16), form="nvfp4-pack-quantized"),
    "mxfp4": Layout(_COMPRESSED, form="mxfp4-pack-quantized"),
}
UNRECORDED = {
    "gptq-v2": Layout("gptq", symmetric=False, form="gptq_v2"),
    "packed-4-reordered": Layout(_COMPRESSED, reordered=True),
}
"""These libraries' releases do not write them."""


def digest(tensors):
    parts = [(name, list(array.shape), array.tobytes().hex()) for name, array in sorted(tensors.items())]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _theirs(layout, torch):
    values, _, (scales, zeros, groups) = layout.make(SHAPE)
    values, scales, zeros = (torch.tensor(each, dtype=torch.float32) for each in (values, scales, zeros))
    linear = torch.nn.Linear(*SHAPE[::-1], bias=False)
    linear.weight.data = values
    if layout.method == "gptq":
        from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

        made = QuantLinear(layout.bits, layout.config["group_size"], *SHAPE[::-1], False)
        made.pack(linear, scales, zeros, torch.tensor(groups, dtype=torch.int32))
        return made.state_dict() | {"scales": made.scales.half()}
    if layout.method == "awq":
        from awq.modules.linear.gemm import WQLinear_GEMM

        return WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T).state_dict()
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    group = layout.config["config_groups"]["group_0"]
    group["weights"] |= {"scale_dtype": torch.uint8} if "mxfp4" in layout.form else {}
    state = {"weight": values, "weight_scale": scales if layout.block[0] else scales.ravel()}
    if not layout.symmetric:
        state["weight_zero_point"] = (zeros - (1 << layout.bits - 1)).to(torch.int8)
    if "nvfp4" in layout.form:
        state |= {"weight_scale": 1024 * scales, "weight_global_scale": torch.tensor([1024.0])}
    compressor, scheme = BaseCompressor.get_value_from_registry(layout.form), QuantizationScheme(**group)
    compressed = compressor.compress(state, scheme)
    assert torch.equal(compressor.decompress(compressed, scheme)["weight"].float(), values)
    return compressed


def _record():
    import torch

    for package in ("auto_gptq", "awq", "awq.modules.linear"):  # their own imports need a GPU's libraries
        root, *inner = package.split(".")
        folder = Path(sys.modules[root].__path__[0] if inner else Path(find_spec(root).origin).parent, *inner)
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(folder)]
    digests = {}
    for name, layout in LAYOUTS.items():
        tensors = _theirs(layout, torch).items()
        digests[name] = digest(
            {n: (t.view(torch.uint8) if t.itemsize == 1 else t).numpy() for n, t in tensors}
        )
    RECORD.write_text(json.dumps(digests, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    _record()
