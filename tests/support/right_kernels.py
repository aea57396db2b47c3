"""Kernels that are right, as people would write them, each with its task."""

import numpy as np

from ptxgym.envs import KERNELS, KernelTask

SIZES = {"m": 9, "k": 33}


def rows(reference, result="m k", **options):
    return KernelTask(reference, {"x": "m k"}, {"y": result}, SIZES, **options)


def each(reference, **options):
    return KernelTask(reference, {"x": "n"}, {"y": "n"}, {"n": 300}, **options)


def on_rows(text):
    return f"FOR.GRID I0, m {{ {text} }}"


def on_each(text):
    return f"FOR.GRID I0, n {{ LDG R0, x[I0]; {text} STG y[I0], R0; }}"


def over_row(text):
    return f"FOR I1, k {{ LDG R1, x[I0, I1]; {text} }}"


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


EXP = "FMUL R1, R1, 1.442695041; MUFU.EX2 R1, R1;"
PEAK = "MOV R0, -INF;" + over_row("FMAX R0, R0, R1;")
SUM_OF_POWERS = "MOV R2, 0.0;" + over_row(f"FSUB R1, R1, R0; {EXP} FADD R2, R2, R1;")
SOFTMAX = on_rows(
    f"{PEAK} {SUM_OF_POWERS} MUFU.RCP R2, R2;"
    + over_row(f"FSUB R1, R1, R0; {EXP} FMUL R1, R1, R2; STG y[I0, I1], R1;")
)
MEAN = "MOV R0, 0.0; MOV R3, 0.0;" + over_row("FADD R0, R0, R1; FADD R3, R3, 1.0;")
MEAN += "MUFU.RCP R3, R3; FMUL R0, R0, R3;"
SCALE = "FFMA R2, R2, R3, 1e-5; MUFU.RSQ R2, R2;"
RMS_NORM = on_rows(
    "MOV R2, 0.0; MOV R3, 0.0;"
    + over_row("FFMA R2, R1, R1, R2; FADD R3, R3, 1.0;")
    + f"MUFU.RCP R3, R3; {SCALE}"
    + over_row("FMUL R1, R1, R2; STG y[I0, I1], R1;")
)
LOG = "MUFU.LG2 R0, R0; FMUL R0, R0, 0.6931471806;"
SIGMOID = "FMUL R1, R1, -1.442695041; MUFU.EX2 R1, R1; FADD R1, R1, 1.0; MUFU.RCP R1, R1;"

RIGHT = {
    "max": (rows(lambda x: x.max(-1), "m"), on_rows(f"{PEAK} STG y[I0], R0;")),
    "softmax": (rows(softmax), SOFTMAX),
    "plain softmax": (rows(lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True)), SOFTMAX),
    "log-sum-exp": (
        rows(lambda x: np.logaddexp.reduce(x, -1), "m"),
        on_rows(
            f"{PEAK} {SUM_OF_POWERS} MUFU.LG2 R2, R2; FFMA R0, R2, 0.6931471806, R0; STG y[I0], R0;"
        ),
    ),
    "rms norm": (rows(lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)), RMS_NORM),
    "layer norm": (
        rows(lambda x: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)),
        on_rows(
            f"{MEAN} MOV R2, 0.0;"
            + over_row("FSUB R1, R1, R0; FFMA R2, R1, R1, R2;")
            + SCALE
            + over_row("FSUB R1, R1, R0; FMUL R1, R1, R2; STG y[I0, I1], R1;")
        ),
    ),
    "clip": (each(lambda x: np.clip(x, -50, 50)), on_each("FMAX R0, R0, -50; FMIN R0, R0, 50;")),
    "log": (each(np.log), on_each(LOG)),
    "exp": (each(np.exp), on_each(f"MOV R1, R0; {EXP} MOV R0, R1;")),
    "silu": (
        each(lambda x: x / (1 + np.exp(-x))),
        on_each(f"MOV R1, R0; {SIGMOID} FMUL R0, R0, R1;"),
    ),
    "gelu": (
        each(lambda x: 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))),
        on_each(
            "FMUL R1, R0, R0; FFMA R1, R1, 0.0713548163, 1.595769122; FMUL R1, R1, R0;"
            f"{SIGMOID} FMUL R0, R0, R1;"
        ),
    ),
    "softplus": (
        each(lambda x: np.log(1 + np.exp(x))),
        on_each(
            f"FMAX R2, R0, 0.0; FABS R1, R0; FMUL R1, R1, -1.0; {EXP}"
            f"FADD R0, R1, 1.0; {LOG} FADD R0, R0, R2;"
        ),
    ),
    "masked": (
        rows(lambda x: np.where(np.arange(x.shape[1]) < 2, x, -np.inf)),
        on_rows("FOR I1, k { MOV R0, -INF; @(I1 < 2) LDG R0, x[I0, I1]; STG y[I0, I1], R0; }"),
    ),
    "gate": (
        KernelTask(
            lambda x: np.multiply(*np.split(x, 2, 1)),
            {"x": "m d+d"},
            {"y": "m d"},
            {"m": 5, "d": 6},
        ),
        "FOR.GRID I0, m { FOR.GRID I1, d { LDG R0, x[I0, I1]; LDG R1, x[I0, I1 + d];"
        "FMUL R0, R0, R1; STG y[I0, I1], R0; } }",
    ),
    "matvec": (
        KernelTask(np.matmul, {"x": "m k", "v": "k"}, {"y": "m"}, SIZES),
        on_rows(
            "MOV R0, 0.0;" + over_row("LDG R2, v[I1]; FFMA R0, R1, R2, R0;") + "STG y[I0], R0;"
        ),
    ),
    "dense-relu": (
        KERNELS["dense-relu"],
        "FOR.GRID I0, m { FOR.GRID I1, n { LDG R0, bias[I1]; FOR I2, k { LDG R1, A[I0, I2];"
        "LDG R2, B[I2, I1]; FFMA R0, R1, R2, R0; } FMAX R0, R0, 0.0; STG Y[I0, I1], R0; } }",
    ),
}
