"""Cards, toolkits and hosts that the tests do not have, by stand-ins that act as documented."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from ptxgym import agents
from ptxgym.agents.common.folder import task_hash
from ptxgym.agents.sweep.jobs import difference, task_conditions
from ptxgym.cli import main
from ptxgym.envs import F32, KERNELS, Task
from ptxgym.envs.tasks.loading import find_task
from ptxgym.files import FileError, write_text
from ptxgym.grammar import TABLE, Language, lower
from ptxgym.nn_ptx.weights import load_weights
from ptxgym.runtime import DeviceError, PtxError, open_device, toolchain
from ptxgym.runtime.cards import newest_ptx
from support import driver
from support.kernels import module

needs_nvcc = pytest.mark.skipif(not toolchain.find_tool("nvcc"), reason="needs nvcc")


@pytest.mark.parametrize(("arches", "location"), [([70], "cpu"), ([61, 86], "cuda:1")])
def test_auto_passes_over_a_card_that_is_too_old(monkeypatch, capsys, arches, location):
    driver.install(monkeypatch, arches)
    assert open_device("auto").location == location
    assert ("is sm_70, and ptxgym needs sm_75" in capsys.readouterr().err) == (location == "cpu")
    with pytest.raises(PtxError, match=f"the card is sm_{arches[0]}"):
        open_device("cuda:0").load(module(""))


def test_doctor_and_check_work_in_exclusive_mode(monkeypatch, capsys, tmp_path):
    driver.install(monkeypatch, [80])
    assert main(["doctor", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["cuda"]
    assert found["works"] and "exclusive-process mode" in found["detail"]
    for text, status in [("IABS R1, R0;", 0), ("INEG R1, R0;", 1)]:
        (path := tmp_path / "a.sass").write_text(text)
        assert main(["check", "abs", str(path), "--device", "cuda"]) == status


def test_a_forked_environment_is_told_to_use_spawn(monkeypatch):
    driver.install(monkeypatch, [80])
    card = open_device("cuda")
    monkeypatch.setattr(os, "getpid", lambda: 1)
    for use in (lambda: card.zeros(1), lambda: gymnasium.make("Synthesis-v1", device="cuda")):
        with pytest.raises(DeviceError, match='context="spawn"'):
            use()


def test_the_drivers_ptx_versions():
    versions = [newest_ptx(x) for x in (11080, 12020, 12050, 12060, 12080, 13000)]
    assert versions == [(7, 8), (8, 2), (8, 5), (8, 5), (8, 7), (9, 0)]


@needs_nvcc
def test_a_newer_nvccs_ptx_runs_under_an_older_driver(monkeypatch):
    driver.install(monkeypatch, [75], version=12020, newest_ptx="8.2")
    ptx = toolchain.compile_cuda('extern "C" __global__ void k(int* x) { *x = 7; }', 75)
    x = (card := open_device("cuda")).zeros(1, np.int32)
    card.load(ptx).kernel("k")(x, grid=1, block=1)
    assert x.numpy() == 7


@needs_nvcc
def test_an_old_nvcc_on_windows_serves_a_new_card(monkeypatch, tmp_path):
    (nvcc := tmp_path / "nvcc").write_text(f"""#!/bin/sh
        case "$*" in
            --list-gpu-code) printf 'sm_75\\r\\nsm_86\\r\\n'; exit;;
            *sm_120*) echo "Unsupported gpu architecture"; exit 1;;
        esac
        {toolchain.find_tool("nvcc")} "$@" || exit
        case "$*" in *-ptx*) sed -i 's/$/\\r/' output;; esac
    """)
    nvcc.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    (source := tmp_path / "f.cu").write_text("__device__ int f(int x) { return x * 3; }")
    (card := open_device("cpu")).arch = 120
    assert ".target sm_86\n" in find_task(f"{source}:f", device=card).origin.body.header


@pytest.mark.long
def test_a_run_from_the_cpu_goes_on_with_an_older_card(monkeypatch, tmp_path):
    options = {"out": tmp_path, "first": True, "agent": "random"}
    assert agents.train("abs", 60, device="cpu", **options).settings.arch == 90
    newer = next(x for x in TABLE if x.arch == 90 and len(x.sources) == 2 and x.from_scratch)
    (tmp_path / "best.sass").write_text(f"{newer.name} R1, R0, R0;")
    driver.install(monkeypatch, [80])
    report = agents.train("abs", 1, device="cuda", resume=True, **options)
    assert (report.settings.arch, report.solved, report.device) == (80, True, "Stand-in 0")
    assert newer.name in (tmp_path / "best_sm_90.sass").read_text()


@pytest.mark.parametrize("arch", [86, 87, 89, 100, 120])
def test_a_users_instruction_gets_the_target_that_it_needs(arch):
    row = replace(next(x for x in TABLE if x.name == "IABS"), name="MINE", arch=arch)
    ptx = lower(Language(instructions=[row]).parse("MINE R1, R0;"), 1, 1)
    assert f".target sm_{arch}\n" in ptx
    assert not toolchain.find_tool("ptxas") or toolchain.assemble(ptx, arch)


def test_a_write_outlasts_a_scanner(monkeypatch, tmp_path):
    refusals, move = [PermissionError(13, "held")] * 2, os.replace

    def held(*paths):
        if refusals:
            raise refusals.pop()
        move(*paths)

    monkeypatch.setattr(os, "replace", held)
    write_text(tmp_path / "a", "new")
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("a", "new")]
    refusals += [PermissionError(13, "held")] * 99
    monkeypatch.setattr("time.sleep", lambda _: None)
    with pytest.raises(PermissionError):
        write_text(tmp_path / "a", "newer")
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("a", "new")]


def test_a_code_page_without_the_micro_sign():
    script = "import ptxgym.cli as c, ptxgym.cli.tasks as t; "
    script += "t.run = lambda _: t.Result('3 \\u00b5s \\u00e9 \\u901f', {}); c.main(['tasks'])"
    environment = os.environ | {"PYTHONIOENCODING": "cp932"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment)
    assert printed.decode("cp932").strip() == "3 us \\xe9 \u901f"


def as_on_another_processor(values):
    """With another last bit, and another NaN."""
    return np.where(np.isnan(values), -values, np.nextafter(values, np.float32(np.inf)))


def test_a_hash_ignores_the_processor_and_not_the_function():
    def exponential(x):
        return np.exp(x.astype(np.float32)) - 1 + np.sqrt(x.astype(np.float32) + 2)

    ways = exponential, lambda x: as_on_another_processor(exponential(x)), np.exp
    here, there, other = (Task(x, [F32(-4, 4)], [F32()], atol=1e-3) for x in ways)
    assert task_hash(here) == task_hash(there) != task_hash(other)
    assert here.first_identity() != there.first_identity()
    for earlier in (task_conditions(here), here.first_identity()):
        assert not difference(earlier, task_conditions(here))
        assert difference(earlier, task_conditions(other))
    assert not difference(task_conditions(here), task_conditions(there))
    assert "values" in KERNELS["matmul"].identity()


def test_a_run_that_stored_every_bit_of_its_answers_goes_on(tmp_path):
    task = Task(np.negative, [F32(-4, 4)], [F32()], atol=1e-3)
    options = {"out": tmp_path, "device": "cpu", "first": True, "agent": "random"}
    agents.train(task, 60, **options)
    run = json.loads((path := tmp_path / "run.json").read_text())
    del run["task"]["values"]
    path.write_text(json.dumps(run | {"task": run["task"] | {"answers": "0985f386a7aa56a4"}}))
    with pytest.raises(FileError, match="answers differ"):
        agents.train(replace(task, reference=np.abs), 1, resume=True, **options)
    assert agents.train(task, 1, resume=True, **options).solved


def test_weights_that_numpy_2_1_wrote_load(tmp_path):
    fixture = Path(__file__).parent / "fixtures" / "weights_v1.npz"
    np.save(tmp_path / "flag.npy", False)
    with zipfile.ZipFile(path := shutil.copy(fixture, tmp_path), "a") as archive:
        archive.write(tmp_path / "flag.npy", "allow_pickle.npy")
    assert load_weights(Path(path)).keys() == load_weights(fixture).keys()
