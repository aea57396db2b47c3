"""The disk cache, and code for hosts that CI does not have."""

import re

import pytest

from ptxgym.runtime.cpu import image, jit
from ptxgym.runtime.cpu.native import support_library
from support.conformance import kernel_for, recorded
from support.kernels import run

TARGETS = {
    "apple-silicon": jit.Target("arm64-apple-darwin", "apple-m1"),
    "windows": jit.Target("x86_64-pc-windows-msvc-elf", "x86-64-v3"),
    "windows-without-avx": jit.Target("x86_64-pc-windows-msvc-elf", "x86-64"),
    "linux-arm": jit.Target("aarch64-unknown-linux-gnu", "neoverse-n1"),
}


def test_a_module_is_compiled_once_and_a_damaged_entry_again(cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("PTXGYM_CACHE", str(tmp_path))
    compiled, original = [], image.machine_code
    monkeypatch.setattr(image, "machine_code", lambda *x: compiled.append(1) or original(*x))

    def works():
        return run(cpu, "st.global.u32 [%mine], 41;", block=1) == [41]

    assert works() and works()
    assert len(compiled) == 1
    for damage in (
        lambda data: data[: len(data) // 2],
        lambda data: data[:-1] + b"?",
        lambda _: b"",
    ):
        for entry in (tmp_path / "cpu").iterdir():
            entry.write_bytes(damage(entry.read_bytes()))
        assert works() and works()
    assert len(compiled) == 4


def external_symbols(unit, target, fully=False):
    """What the code refers to and does not define, read from its assembly."""
    machine = jit.machine_for(target)
    module = jit.optimise(str(unit), machine, target, fully)
    assembly = machine.emit_assembly(module)
    pattern = r"^\s+(?:bl|b|callq|jmp)\s+([A-Za-z_][\w.]*)|\$([A-Za-z_][\w.]*)"
    pattern += r"|^\s+adrp\s+\w+, (?::got:)?([\w.]+)"
    used = {"".join(found) for found in re.findall(pattern, assembly, re.MULTILINE)}
    used |= set(re.findall(r"#:abs_g0_nc:([\w.]+)", assembly))
    used -= set(re.findall(r"^([\w.]+):", assembly, re.MULTILINE))
    return {name.removeprefix("_") if "apple" in target.triple else name for name in used}


@pytest.fixture(scope="module")
def sampler():
    """One form of each instruction for each floating-point type, and the rounding modes."""
    kinds = {}
    for form in recorded():
        words = form.split()[0].split(".")
        if {"rm", "rni", "rzi", "rmi", "rpi"} & set(words) and words[-1] in ("f32", "f64"):
            kinds[words[0], words[1], words[-1]] = form
        kinds.setdefault(
            (*re.findall(r"(?:^|; )(\w+)", form), "f" in words[-1] and words[-1]), form
        )
    forms = [form for form in kinds.values() if "x2" not in form and form[0] != "v"]
    forms += [
        "cvt.rn.f16.f32 =f16, $f32",
        "cvt.rn.f16.f64 =f16, $f64",
        "mul.hi.u64 =u64, $u64, $u64",
    ]
    return image.translate(kernel_for(forms)[0])[1]["forms"]


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.long
def test_code_for_other_hosts_needs_only_what_we_supply(sampler, name):
    support = support_library()
    supplied = {*jit.C_FUNCTIONS, *support.functions, *[jit.STACK_PROBE] * ("windows" in name)}
    needed = external_symbols(sampler, TARGETS[name])
    assert "ptxgym_resolve" in needed
    assert needed | external_symbols(support, TARGETS[name], fully=True) <= supplied
