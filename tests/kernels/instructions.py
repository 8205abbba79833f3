"""What AVX2 lacks of the kernels' instructions, written from the pseudocode in Intel's manual."""

import re

_BYTES, _WORDS, _FLOATS = "<64 x i8>", "<16 x i32>", "<16 x float>"


def _numbers(kind, numbers):
    return "<" + ", ".join(f"{kind} {number}" for number in numbers) + ">"


def _picked(kind, lanes, tables, index, mask, starts=None):
    """%picked[i] is entry `starts[i] + (index[i] & mask)` of the tables, laid end to end."""
    vector = f"<{lanes} x {kind}>"
    stores = "\n".join(
        f"%part{n} = getelementptr {vector}, ptr %table, i32 {n}\nstore {vector} {table}, ptr %part{n}"
        for n, table in enumerate(tables)
    )
    return f"""%table = alloca {vector}, i32 {len(tables)}
        {stores}
        %low = and {vector} {index}, splat ({kind} {mask})
        %at = add {vector} %low, {_numbers(kind, starts or [0] * lanes)}
        %places = getelementptr {kind}, ptr %table, {vector} %at
        %picked = call {vector} @llvm.masked.gather.v{lanes}{kind}.v{lanes}p0(
            <{lanes} x ptr> %places, <{lanes} x i1> splat (i1 true), {vector} poison)
        """


def _byte_dot(lanes):
    vector = f"<{lanes} x i32>"
    steps = (
        f"""%top{n} = shl {vector} %b, splat (i32 {24 - 8 * n})
        %unsigned{n} = lshr {vector} %top{n}, splat (i32 24)
        %other{n} = shl {vector} %c, splat (i32 {24 - 8 * n})
        %signed{n} = ashr {vector} %other{n}, splat (i32 24)
        %product{n} = mul {vector} %unsigned{n}, %signed{n}
        %sum{n} = add {vector} {f"%sum{n - 1}" if n else "%a"}, %product{n}
        """
        for n in range(4)
    )
    return "".join(steps) + f"ret {vector} %sum3"


def _byte_products():
    shorts = "<32 x i16>"
    return f"""%left = bitcast {_BYTES} %a to {shorts}
        %right = bitcast {_BYTES} %b to {shorts}
        %unsigned0 = and {shorts} %left, splat (i16 255)
        %unsigned1 = lshr {shorts} %left, splat (i16 8)
        %top = shl {shorts} %right, splat (i16 8)
        %signed0 = ashr {shorts} %top, splat (i16 8)
        %signed1 = ashr {shorts} %right, splat (i16 8)
        %product0 = mul {shorts} %unsigned0, %signed0
        %product1 = mul {shorts} %unsigned1, %signed1
        %result = call {shorts} @llvm.sadd.sat.v32i16({shorts} %product0, {shorts} %product1)
        ret {shorts} %result"""


def _bits_from(quads, starts):
    """%bits[i] is the low byte of its quadword, rotated right by `starts[i]`."""
    return f"""%quads = bitcast {_BYTES} {quads} to <8 x i64>
        %own = shufflevector <8 x i64> %quads, <8 x i64> poison,
            <64 x i32> {_numbers("i32", (lane // 8 for lane in range(64)))}
        %by = zext {_BYTES} {starts} to <64 x i64>
        %turned = call <64 x i64> @llvm.fshr.v64i64(<64 x i64> %own, <64 x i64> %own, <64 x i64> %by)
        %bits = trunc <64 x i64> %turned to {_BYTES}
        """


def _flushed(name, floats, lanes=16):
    """The bf16 instructions take subnormal numbers as zero, whatever MXCSR says."""
    words, vector = f"<{lanes} x i32>", f"<{lanes} x float>"
    return f"""{name}.bits = bitcast {vector} {floats} to {words}
        {name}.exponent = and {words} {name}.bits, splat (i32 {0x7F800000})
        {name}.tiny = icmp eq {words} {name}.exponent, zeroinitializer
        {name}.sign = and {words} {name}.bits, splat (i32 {-(2**31)})
        {name}.kept = select <{lanes} x i1> {name}.tiny, {words} {name}.sign, {words} {name}.bits
        {name} = bitcast {words} {name}.kept to {vector}
        """


def _pair_dot():
    text = _flushed("%sum2", "%a")
    for half in (1, 0):
        for name in (f"%b{half}", f"%c{half}"):
            order = _numbers("i32", (lane + half - 1 if lane % 2 else 32 for lane in range(32)))
            text += f"""{name}.wide = shufflevector <32 x i16> {name[:2]}, <32 x i16> zeroinitializer,
                    <32 x i32> {order}
                {name}.raw = bitcast <32 x i16> {name}.wide to {_FLOATS}
                {_flushed(name, f"{name}.raw")}"""
        text += f"""%raw{half} = call {_FLOATS} @llvm.fma.v16f32(
                {_FLOATS} %b{half}, {_FLOATS} %c{half}, {_FLOATS} %sum{half + 1})
            {_flushed(f"%sum{half}", f"%raw{half}")}"""
    return text + f"ret {_FLOATS} %sum0"


# The operands are %a, %b and so on, in the order of LLVM's intrinsic.
_BODIES = {
    "avx512.vpdpbusd.256": _byte_dot(8),
    "avx512.vpdpbusd.512": _byte_dot(16),
    "avx512.pmaddubs.w.512": _byte_products(),
    "avx512.permvar.si.512": _picked("i32", 16, ["%a"], "%b", 15) + f"ret {_WORDS} %picked",
    "avx512.permvar.qi.512": _picked("i8", 64, ["%a"], "%b", 63) + f"ret {_BYTES} %picked",
    "avx512.vpermi2var.qi.512": _picked("i8", 64, ["%a", "%c"], "%b", 127) + f"ret {_BYTES} %picked",
    "avx512.pshuf.b.512": _picked("i8", 64, ["%a"], "%b", 15, [lane & 48 for lane in range(64)])
    + f"""%cleared = icmp slt {_BYTES} %b, zeroinitializer
        %result = select <64 x i1> %cleared, {_BYTES} zeroinitializer, {_BYTES} %picked
        ret {_BYTES} %result""",
    "avx512.pmultishift.qb.512": _bits_from("%b", "%a") + f"ret {_BYTES} %bits",
    "avx512.vpshufbitqmb.512": _bits_from("%a", "%b")
    + f"%result = trunc {_BYTES} %bits to <64 x i1>\nret <64 x i1> %result",
    "avx512.mask.gather.dpi.512": f"""%scale = zext i32 %e to i64
        %one = insertelement <16 x i64> poison, i64 %scale, i32 0
        %scales = shufflevector <16 x i64> %one, <16 x i64> poison, {_WORDS} zeroinitializer
        %indices = sext {_WORDS} %c to <16 x i64>
        %offsets = mul <16 x i64> %indices, %scales
        %places = getelementptr i8, ptr %b, <16 x i64> %offsets
        %result = call {_WORDS} @llvm.masked.gather.v16i32.v16p0(
            <16 x ptr> %places, <16 x i1> %d, {_WORDS} %a)
        ret {_WORDS} %result""",
    "avx512bf16.dpbf16ps.512": _pair_dot(),
    "avx512bf16.cvtne2ps2bf16.512": f"""%both = shufflevector {_FLOATS} %b, {_FLOATS} %a,
            <32 x i32> {_numbers("i32", range(32))}
        {_flushed("%x", "%both", 32)}
        %top = lshr <32 x i32> %x.kept, splat (i32 16)
        %odd = and <32 x i32> %top, splat (i32 1)
        %bias = add <32 x i32> %odd, splat (i32 {0x7FFF})
        %biased = add <32 x i32> %x.kept, %bias
        %rounded = lshr <32 x i32> %biased, splat (i32 16)
        %quiet = or <32 x i32> %top, splat (i32 64)
        %nan = fcmp uno <32 x float> %x, %x
        %wide = select <32 x i1> %nan, <32 x i32> %quiet, <32 x i32> %rounded
        %result = trunc <32 x i32> %wide to <32 x i16>
        ret <32 x i16> %result""",
}


def defined(source):
    """That LLVM IR, with a function in place of each instruction of AVX-512 or VNNI."""

    def define(match):
        returns, name, parameters = match.groups()
        kinds = [parameter.rsplit(" %", 1)[0] for parameter in parameters.split(", ")]
        named = ", ".join(f"{kind} %{letter}" for kind, letter in zip(kinds, "abcde", strict=False))
        return f'define internal {returns} @"model.{name}"({named}) noinline nounwind {{\n{_BODIES[name]}\n}}'

    source = source.replace("x bfloat>", "x i16>").replace('@"llvm.x86.avx512', '@"model.avx512')
    # Empty assembly only orders instructions, but needs a register of the vector's width.
    source = re.sub(r'call <[^>]*> asm sideeffect "", "=v,0,~\{memory\}"\s*\((.*)\)', r"freeze \1", source)
    return re.sub(r'declare (.*) @"model\.(.*)"\((.*)\)', define, source)
