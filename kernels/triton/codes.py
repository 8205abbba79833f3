"""Turns codes into values. Codes travel four to a word, as unsigned bytes, so one instruction serves four."""

import triton
import triton.language as tl
from quantkit.kernels.triton.fields import flat, inner, outer, upto


@triton.jit
def choose_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Each of the selector's four lowest nibbles, from 0 to 7, picks one of eight bytes. All are uint32."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.uint32, is_pure=True, pack=1
    )


@triton.jit
def word(VALUE: tl.constexpr) -> tl.tensor:
    return tl.full([], VALUE, tl.uint32)


@triton.jit
def split(words: tl.tensor, BITS: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """The COUNT lowest fields of each word: [n, threads] to [n * COUNT, threads]."""
    return flat(inner(words) >> BITS * upto(COUNT)[None] & (1 << BITS) - 1)


@triton.jit
def nibbles(words: tl.tensor) -> tl.tensor:
    """The low nibbles of all bytes, then the high ones."""
    return flat(outer(words) >> 4 * upto(2)[:, :, None] & 0x0F0F0F0F)


@triton.jit
def bits_as_bytes(words: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """A byte of 0 or 1 for each of a word's COUNT lowest bits. The product moves bit i to bit 8i."""
    return split(words, 4, COUNT // 4) * 0x00204081 & 0x01010101


@triton.jit
def levels(codes: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Look 4-bit codes up in the type's 16 levels, which are held in registers and raised by 128."""
    selector = choose_bytes(codes | codes >> 4, word(0), word(0x4420))
    lower = choose_bytes(word(T.levels_0), word(T.levels_4), selector & 0x7777)
    upper = choose_bytes(word(T.levels_8), word(T.levels_12), selector & 0x7777)
    return choose_bytes(lower, upper, selector >> 1 & 0x4444 | 0x3210)


@triton.jit
def per_value(per_group: tl.tensor) -> tl.tensor:
    """[groups, threads] to [32, threads]"""
    GROUPS: tl.constexpr = per_group.shape[0]
    return flat(tl.broadcast_to(inner(per_group), [GROUPS, 32 // GROUPS, per_group.shape[1]]))


@triton.jit
def scaled(scales: tl.tensor, codes: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    """scale * (code - ZERO). A byte placed in the last bits of 2**23 is a float without being converted."""
    selector = (0x3214 + upto(4)[None]).to(tl.uint32)
    raised = flat(choose_bytes(word(0x4B000000), inner(codes), selector)).to(tl.float32, bitcast=True)
    return per_value(scales) * (raised - (8388608.0 + ZERO))
