"""Hand-written programs for the built-in tasks, to set beside what the search finds.

They are this project's renderings of known methods: the identities of sigmoid and tanh, Cody and
Waite's range reduction as FlashAttention uses it, and the conversions through a fixed exponent of
Marlin, FasterTransformer and CUTLASS. No search reads them.
"""


def _nibbles_to_halves(word: str, first: int) -> str:
    return (
        f"LOP3 R{first}, {word}, 0x000f000f, 0x64006400, 0xea; HSUB2 R{first}, R{first}, 1032;"
        f"LOP3 R{first + 1}, {word}, 0x00f000f0, 0x64006400, 0xea;"
        f"HFMA2 R{first + 1}, R{first + 1}, 0.0625, -72;"
    )


EXPERTS = {
    "sigmoid": "FMUL R1, R0, 0.5; MUFU.TANH R2, R1; FFMA R3, R2, 0.5, 0.5;",
    "silu": "FMUL R1, R0, 0.5; MUFU.TANH R2, R1; FFMA R3, R1, R2, R1;",
    "gelu": "FMUL R1, R0, R0; FFMA R2, R1, 0.0356774, 0.7978846; FMUL R3, R2, R0;"
    "MUFU.TANH R4, R3; FMUL R5, R0, 0.5; FFMA R6, R5, R4, R5;",
    "softplus": "FMUL R1, R0, 1.442695; MUFU.EX2 R2, R1; FADD R3, R2, 1; MUFU.LG2 R4, R3;"
    "FMUL R5, R4, 0.6931472;",
    "exp2-without-sfu": "FADD R1, R0, 12582912; FSUB R2, R1, 12582912; FSUB R3, R0, R2;"
    "FFMA R4, R3, 0.05517165, 0.24261112; FFMA R5, R4, R3, 0.69326099;"
    "FFMA R6, R5, R3, 0.99992807; IMAD R7, R1, 0x800000, R6;",
    "u4-pair-to-f16": "LOP3 R1, R0, 0x000f000f, 0x64006400, 0xea; HSUB2 R2, R1, 1032;",
    "u4x8-to-f16": "SHR.U32 R9, R0, 8;" + _nibbles_to_halves("R0", 1) + _nibbles_to_halves("R9", 3),
    "u4x8-to-bf16": "".join(
        f"SHR.U32 R{k + 1}, R0, {4 * k}; LOP3 R{k + 1}, R{k + 1}, 0x000f000f, 0x43004300, 0xea;"
        f"HFMA2.BF16 R{k + 1}, R{k + 1}, 1, -136;"
        for k in range(4)
    ).replace("SHR.U32 R1, R0, 0; LOP3 R1, R1", "LOP3 R1, R0"),
    "u8x4-to-f16": "PRMT R1, R0, 0x4240, 0x64; HSUB2 R1, R1, 1152;"
    "PRMT R2, R0, 0x4341, 0x64; HSUB2 R2, R2, 1152;",
    "u8x4-to-bf16": "".join(
        f"PRMT R{k + 1}, R0, {0x7650 + k}, 0x4b000000; FSUB R{k + 1}, R{k + 1}, 8388736;"
        for k in range(4)
    )
    + "PRMT R5, R1, 0x7632, R3; PRMT R6, R2, 0x7632, R4;",
    "s4x8-to-f16": "".join(
        f"PRMT R{k + 1}, R0, {0x4040 + 0x101 * k}, RZ;"
        f"LOP3 R{k + 1}, R{k + 1}, 0x00f0000f, 0x64806408, 0x6a;"
        f"HFMA2 R{k + 1}, R{k + 1}, 0x2c003c00, 0xd480e408;"
        for k in range(4)
    ),
    "e5m2x4-to-f16": "PRMT R1, R0, 0x1404, RZ; PRMT R2, R0, 0x3424, RZ;",
    "small-int-to-f32": "IADD R1, R0, 0x4b400000; FSUB R2, R1, 12582912;",
}
