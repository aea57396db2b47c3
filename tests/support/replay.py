"""Compares the PTX of a few hundred graphs, for an H100, between a commit and the working tree.

`python -m support.replay COMMIT` needs no GPU. Each side compiles the graphs in a process of its
own, with its own copy of this file, and leaves their PTX under build/replay for `diff` to show.
"""

import filecmp
import functools
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build" / "replay"
_SMALL = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 2}
_SMALL |= {"num_attention_heads": 8, "vocab_size": 8000}


def _graphs():
    """Each gives the PTX of its kernels."""
    import torch
    import transformers

    from ptxgym.compiler import Policy, Search
    from ptxgym.envs.compiling import tasks

    from . import h100, heads, layers, placements
    from .agents import Plausible

    def agent(seed):
        return ["search", "rule", "ppo", Plausible(seed)][seed % 4]

    def placed(seed):
        function, inputs, _, trains = placements.case(seed)
        for x in inputs[:2]:
            x.requires_grad_(trains and x.is_floating_point())
        return h100.kernels_of(function, inputs, trains, agent=agent(seed), graphs=bool(seed % 2))

    def layer(seed):
        return h100.kernels_of(*layers.case(seed)[:2], agent=agent(seed))

    def head(seed):
        function, (*inputs, _, mask), _ = heads.case(seed)
        return h100.kernels_of(function, [*(x.requires_grad_() for x in inputs), mask], True)

    def network(name, trains, shape, **settings):
        kind = getattr(transformers, name)
        model = kind(kind.config_class(**settings)).train(trains).bfloat16()
        x = torch.empty(shape, dtype=torch.bfloat16 if shape[2:] else torch.int64)
        return h100.kernels_of(lambda x: model(x)[0], [x], trains)

    def task(name, agent):
        return tasks.planned(name, agent, h100.H100).executable.kernels

    images, partial = (16, 3, 224, 224), functools.partial
    yield from h100.PLANS.items()
    yield from ((f"placement-{n}", partial(placed, n)) for n in range(0, placements.PAIRS, 4))
    yield from ((f"layer-{n}", partial(layer, n)) for n in range(48))
    yield from ((f"attention-{n}", partial(head, n)) for n in range(12))
    yield "llama-training", partial(network, "LlamaForCausalLM", True, (4, 512), **_SMALL)
    yield "bert", partial(network, "BertModel", False, (1, 128), **_SMALL)
    yield "resnet-training", partial(network, "ResNetModel", True, images, depths=[1, 1, 1, 1])
    yield "convnext", partial(network, "ConvNextModel", False, images, depths=[1, 1, 1, 1])
    for n, name in enumerate(tasks.SPLITS["validation"]):
        yield f"task-{name}", partial(task, name, (Search, Policy)[n % 2]())


def write_all(folder):
    (partial := folder.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
    start = time.process_time()
    for name, kernels in _graphs():
        (partial / f"{name}.ptx").write_text("\n".join(x.ptx for x in kernels()))
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)
    print(f"{folder.name} compiled them in {time.process_time() - start:.0f} s")


def _started(tree, scratch, name):
    """`tree` is a folder named ptxgym, which takes the place of the installed package."""
    settings = {"PYTHONPATH": str(tree.parent), "PTXGYM_CACHE": str(scratch / f"cache-{name}")}
    command = [sys.executable, "-m", "support.replay", "--write", FOLDER / name]
    return subprocess.Popen(command, cwd=tree / "tests", env=os.environ | settings)


def main(revision):
    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()

    commit = git("rev-parse", "--short", "--verify", f"{revision}^{{commit}}")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "ptxgym").symlink_to(ROOT)
        runs = [_started(scratch / "ptxgym", scratch, "working-tree")]
        if not (FOLDER / commit).exists():
            git("archive", "--output", scratch / "commit.tar", commit)
            with tarfile.open(scratch / "commit.tar") as archive:
                archive.extractall(scratch / commit / "ptxgym", filter="data")
            runs.append(_started(scratch / commit / "ptxgym", scratch, commit))
        if [x for x in runs if x.wait()]:
            return 2
    before, after = FOLDER / commit, FOLDER / "working-tree"
    names = sorted({x.name for folder in (before, after) for x in folder.iterdir()})
    same, different, missing = filecmp.cmpfiles(before, after, names, shallow=False)
    print(f"{len(same)} of {len(names)} graphs have the same PTX in {before} and {after}")
    print(*different, *missing, sep="\n", end="\n" * bool(different + missing))
    return int(len(same) < len(names))


if __name__ == "__main__":
    sys.exit(write_all(Path(sys.argv[2])) if sys.argv[1] == "--write" else main(sys.argv[1]))
