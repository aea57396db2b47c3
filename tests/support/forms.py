"""Every form of every instruction whose answers are recorded from a GPU.

`$type` stands for an operand that is loaded, and `=type` for a result that is stored. `<a|b>` gives
a form for each choice, and `T` repeats the choice marked `<T:...>`. The lists are generous:
the recording script keeps the forms that `ptxas` accepts.
"""

import itertools
import re

INTS = "u16|u32|u64|s16|s32|s64"
ALL_INTS = f"u8|s8|{INTS}"
BITS = "b16|b32|b64"
WORDS = "u32|s32|u64|s64"
HALVES = "f16|f16x2|bf16|bf16x2"
FLOATS = f"f32|f64|{HALVES}"
ROUND = "|.rn|.rz|.rm|.rp"
RELATIONS = "eq|ne|lt|le|gt|ge"
FLOAT_RELATIONS = f"{RELATIONS}|equ|neu|ltu|leu|gtu|geu|num|nan"
CARRY_IN = "add.cc.T =T, $T, $T"
CARRY_OUT = "addc.T =T, 0, 0"
HALF_WARPS = "%half"

_PATTERNS = [
    # Integers
    f"<add|sub|min|max|div|rem>.<T:{INTS}|u16x2|s16x2> =T, $T, $T",
    f"<div|rem>.<T:{INTS}> =T, $T, <7|-3>",
    "<add|sub>.sat.s32 =s32, $s32, $s32",
    "<min|max>.relu.<T:s32|s16x2> =T, $T, $T",
    f"mul.<lo|hi>.<T:{INTS}> =T, $T, $T",
    f"mad.<lo|hi>.<T:{INTS}> =T, $T, $T, $T",
    "mad.hi.sat.s32 =s32, $s32, $s32, $s32",
    "mul.wide.<T:u16|s16> =u32, $T, $T",
    "mul.wide.<T:u32|s32> =u64, $T, $T",
    "mad.wide.<T:u16|s16> =u32, $T, $T, $u32",
    "mad.wide.<T:u32|s32> =u64, $T, $T, $u64",
    "mul24.<lo|hi>.<T:u32|s32> =T, $T, $T",
    "mad24.<lo|hi|hi.sat>.<T:u32|s32> =T, $T, $T, $T",
    f"sad.<T:{INTS}> =T, $T, $T, $T",
    "<abs|neg>.<T:s16|s32|s64> =T, $T",
    "dp4a.<u32|s32>.<u32|s32> =b32, $b32, $b32, $b32",
    "dp2a.<lo|hi>.<u32|s32>.<u32|s32> =b32, $b32, $b32, $b32",
    f"<add|sub>.cc.<T:{WORDS}> =T, $T, $T; <addc|subc>.cc.T =T, $T, $T; {CARRY_OUT}",
    f"mad.<lo|hi>.cc.<T:{WORDS}> =T, $T, $T, $T; {CARRY_OUT}",
    f"{CARRY_IN}; madc.<lo|hi><|.cc>.<T:{WORDS}> =T, $T, $T, $T; {CARRY_OUT}",
    "<vadd|vsub|vavrg|vabsdiff|vmin|vmax><2|4>.<T:u32|s32>.T.T<|.sat|.add> =b32, $b32, $b32, $b32",
    f"vset<2|4>.<T:u32|s32>.T.<{RELATIONS}> =b32, $b32, $b32, $b32",
    # Bits
    f"<and|or|xor>.<T:pred|{BITS}> =T, $T, $T",
    f"<not|cnot>.<T:pred|{BITS}> =T, $T",
    "lop3.b32 =b32, $b32, $b32, $b32, <0x00|0x1e|0x96|0xb4|0xca|0xe8|0xff>",
    f"<shl|shr>.<T:{BITS}|{INTS}> =T, $T, <$count|3|40>",
    "shf.<l|r>.<wrap|clamp>.b32 =b32, $b32, $b32, $count",
    "<popc|clz>.<T:b32|b64> =u32, $T",
    "brev.<T:b32|b64> =T, $T",
    f"bfind<|.shiftamt>.<T:{WORDS}> =u32, $T",
    f"bfe.<T:{WORDS}> =T, $T, <$count, $count|4, 4|28, 8>",
    "bfi.<T:b32|b64> =T, $T, $T, <$count, $count|4, 4|28, 8>",
    "bmsk.<wrap|clamp>.b32 =b32, $count, $count",
    "szext.<wrap|clamp>.<T:u32|s32> =T, $T, $count",
    "fns.b32 =b32, $b32, $lane, <$lane|-1|-5>",
    "prmt.b32<|.f4e|.b4e|.rc8|.ecl|.ecr|.rc16> =b32, $b32, $b32, $b32",
    "prmt.b32 =b32, $b32, $b32, <0x0a08|0x7531|0xfedc>",
    "mov.b64 {=b32, =b32}, $b64",
    "mov.b64 {=b16, =b16, =b16, =b16}, $b64",
    "mov.b64 =b64, {$b32, $b32}",
    "mov.b32 =b32, {$b16, $b16}",
    # Comparison and selection
    f"setp.<{RELATIONS}|lo|ls|hi|hs>.<T:{INTS}|{BITS}> =pred|=pred, $T, $T",
    f"setp.<{FLOAT_RELATIONS}><|.ftz>.<T:f32|f64|f16x2|bf16x2> =pred|=pred, $T, $T",
    f"setp.<{FLOAT_RELATIONS}><|.ftz>.<T:f16|bf16> =pred, $T, $T",
    "setp.lt.<and|or|xor>.<T:s32|f32|f16x2> =pred|=pred, $T, $T, <|!>$pred",
    *(
        f"set.<lt|neu|eq.xor><|.ftz>.{result}.<T:s32|u64|{FLOATS}> ={result}, $T, $T<|, $pred>"
        for result in ("u16", "s32", "f32", *HALVES.split("|"))
    ),
    f"selp.<T:{BITS}|f32|f64> =T, $T, $T, $pred",
    "slct.<T:u16|b32|f32|f64>.s32 =T, $T, $T, $s32",
    "slct<|.ftz>.<T:u16|b32|f32|f64>.f32 =T, $T, $T, $f32",
    "testp.<finite|infinite|number|notanumber|normal|subnormal>.<T:f32|f64> =pred, $T",
    # Floating point
    f"<add|sub|mul><{ROUND}><|.ftz><|.sat>.<T:{FLOATS}> =T, $T, $T",
    f"<fma|mad><{ROUND}><|.ftz><|.sat>.<T:f32|f64> =T, $T, $T, $T",
    f"fma.rn<|.ftz><|.sat|.relu>.<T:{HALVES}> =T, $T, $T, $T",
    f"div<{ROUND}|.approx|.full><|.ftz>.<T:f32|f64> =T, $T, $T",
    f"<rcp|sqrt><{ROUND}><|.ftz>.<T:f32|f64> =T, $T",
    f"<rcp|sqrt|rsqrt|ex2|lg2|sin|cos|tanh>.approx<|.ftz>.<T:{FLOATS}> =T, $T",
    f"<abs|neg><|.ftz>.<T:{FLOATS}> =T, $T",
    f"<min|max><|.ftz><|.NaN><|.xorsign.abs>.<T:{FLOATS}> =T, $T, $T",
    "copysign.<T:f32|f64> =T, $T, $T",
    # Conversions
    *(f"cvt<|.sat>.{to}.<T:{ALL_INTS}> ={to}, $T" for to in ALL_INTS.split("|")),
    *(
        f"cvt.<rni|rzi|rmi|rpi><|.ftz>.{to}.<T:f16|bf16|f32|f64> ={to}, $T"
        for to in ALL_INTS.split("|")
    ),
    "cvt.rzi.sat.s32.<T:f16|f32|f64> =s32, $T",
    *(
        f"cvt<{ROUND}|.rni|.rzi|.rmi|.rpi><|.ftz><|.sat>.{to}.<T:f16|bf16|f32|f64> ={to}, $T"
        for to in ("f16", "bf16", "f32", "f64")
    ),
    *(
        f"cvt<{ROUND}|.rn.ftz|.rn.sat>.{to}.<T:{ALL_INTS}> ={to}, $T"
        for to in ("f16", "bf16", "f32", "f64")
    ),
    "cvt.<rn|rz><.relu|.satfinite|.relu.satfinite>.<T:f16|bf16>.f32 =T, $f32",
    "cvt.<rn|rz><|.relu><|.satfinite>.<T:f16x2|bf16x2>.f32 =T, $f32, $f32",
    "cvt.<rna|rn|rz><|.relu>.tf32.f32 =b32, $f32",
    "cvt.rn.satfinite<|.relu>.<e4m3x2|e5m2x2>.f32 =b16, $f32, $f32",
    "cvt.rn.satfinite<|.relu>.<e4m3x2|e5m2x2>.f16x2 =b16, $f16x2",
    "cvt.rn<|.relu>.f16x2.<e4m3x2|e5m2x2> =f16x2, $f16",
    "cvt.<s8|u8|s16|u16>.s32 =b32, $s32",
    "cvt.pack.sat.<u16|s16>.s32 =b32, $s32, $s32",
    "cvt.pack.sat.<u8|s8|u4|s4|u2|s2>.s32.b32 =b32, $count, $s32, $b32",
    # Warps
    "shfl.sync.<up|down|bfly|idx>.b32 =b32|=pred, $b32, <$count|1|5>, <$b32|31|0|0x181f>, -1",
    f"vote.sync.<all|any|uni>.pred =pred, <|!>$mostly, <-1|{HALF_WARPS}>",
    f"vote.sync.ballot.b32 =b32, $pred, <-1|{HALF_WARPS}>",
    f"match.any.sync.<T:b32|b64> =b32, $T, <-1|{HALF_WARPS}>",
    "match.all.sync.b32 =b32|=pred, <$lane|%ctaid.x>, -1",
    f"redux.sync.<add|min|max|and|or|xor>.<T:u32|s32|b32> =T, $T, <-1|{HALF_WARPS}>",
    # Memory
    *(
        pattern.replace("SPACE", space).replace("CELL", f"[%{space}]")
        for space in ("global", "shared")
        for pattern in (
            "st.SPACE.b64 CELL, $b64; ld.SPACE.<u8|s8|u16|s16|u32|s32> =b64, CELL",
            "st.SPACE.v4.b16 CELL, {$b16, $b16, $b16, $b16}; ld.SPACE.v2.s8 {=b16, =b32}, CELL",
            "st.SPACE.v2.b32 CELL, {$b32, $b32}; ld.SPACE.v4.b16 {=b16, =b16, =b16, =b16}, CELL",
            f"st.SPACE.B CELL, $T; atom.SPACE.<and|or|xor|exch|inc|dec|min|max|add|add.noftz>"
            f".<T:{BITS}|{WORDS}|{FLOATS}> =T, CELL, $T; ld.SPACE.B =T, CELL",
            f"st.SPACE.B CELL, $T; atom.SPACE.cas.<T:{BITS}> =T, CELL, $T, $T; ld.SPACE.B =T, CELL",
            "st.SPACE.B CELL, $T; red.SPACE.add.<T:u32|f32|f64> CELL, $T; ld.SPACE.B =T, CELL",
        )
    ),
]


def bits_of(type_):
    named = {"pred": 1, "mostly": 1, "count": 32, "lane": 32}
    return named.get(type_) or (32 if "x2" in type_ else int(re.sub(r"\D", "", type_)))


def _expand(pattern):
    parts = re.split(r"<([^>]*)>", pattern)
    choices = [part.removeprefix("T:").split("|") for part in parts[1::2]]
    typed = [part.startswith("T:") for part in parts[1::2]]
    for chosen in itertools.product(*choices):
        form = "".join(itertools.chain(*zip(parts[::2], (*chosen, ""), strict=True)))
        for type_ in itertools.compress(chosen, typed):
            form = re.sub(r"\bB\b", f"b{bits_of(type_)}", re.sub(r"\bT\b", type_, form))
        yield form


def candidate_forms():
    return list(dict.fromkeys(form for pattern in _PATTERNS for form in _expand(pattern)))
