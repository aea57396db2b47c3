"""Runs nvcc's preprocessor on a user's file, and keeps the part that is the user's own."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ....runtime.toolchain import ToolError, preprocess_cuda
from ..types import TaskError

MAIN = "input.cu"  # what nvcc calls the file
_MOST_MISSING = 64
_MARKER = re.compile(r'# (\d+) "(.*)"((?: \d)*)')


class Preprocessed(NamedTuple):
    text: str  # of the file and the headers of its own, with macros expanded
    places: list[tuple[str, int]]  # the file and the line that each line came from
    includes: list[str]  # the lines that include the system's and the toolkit's headers
    missing: list[str]  # headers that were not found, and were taken to be empty


def definitions(macros: Sequence[str]) -> str:
    """They go in the source, because nvcc hands its own arguments to a shell."""
    lines = []
    for macro in macros:
        found = re.fullmatch(r"([A-Za-z_]\w*(?:\([\w, ]*\))?)(?:=(.*[^\\\n]|))?", macro, re.ASCII)
        if not found:
            raise TaskError(f"-D takes NAME or NAME=VALUE, not {macro[:60]!r}")
        lines.append(f"#define {found[1]} {1 if found[2] is None else found[2]}\n")
    return "".join(lines)


def whole_source(text: str, macros: Sequence[str]) -> str:
    return f'{definitions(macros)}#line 1\n{text}\n#line 1 "ptxgym"\n'


def is_plain(folder: Path) -> bool:
    """Whether nvcc reads its name as it stands."""
    return not re.search(r'[$`",\\\n]', folder.resolve().as_posix())


def search_path(folders: Sequence[Path]) -> tuple[str, ...]:
    """The first is the file's own folder, which is left out if nvcc would misread its name."""
    options = []
    for index, folder in enumerate(folders):
        if not folder.is_dir():
            raise TaskError(f"-I {folder} is not a folder")
        name = folder.resolve().as_posix()
        if is_plain(folder):
            options.append(f"-I{name}")
        elif index:
            raise TaskError(f"nvcc would misread the folder {name!r}: rename it, or link to it")
    return tuple(options)


def preprocess(source: str, arch: int, options: Sequence[str]) -> Preprocessed:
    missing: list[str] = []
    with tempfile.TemporaryDirectory() as root:
        stubs = Path(root, *"abcdefgh")  # deep enough for a name that starts with ../..
        stubs.mkdir(parents=True)
        while True:
            try:
                return _own_part(preprocess_cuda(source, arch, *options, f"-I{stubs}"), missing)
            except ToolError as error:
                found = re.search(r"fatal error: (.+): No such file", str(error))
                if not found or found[1] in missing or len(missing) == _MOST_MISSING:
                    raise
                if not (stub := (stubs / found[1]).resolve()).is_relative_to(Path(root).resolve()):
                    raise
                stub.parent.mkdir(parents=True, exist_ok=True)
                stub.touch()
                missing.append(found[1])


def _own_part(output: str, missing: list[str]) -> Preprocessed:
    toolkit = re.search(r'"([^"\n]*)cuda_runtime\.h" 1', output)
    lines, places, includes, directive = [], [], [], ""
    own, file, number = [True], MAIN, 1
    for line in output.split("\n"):
        if marker := _MARKER.fullmatch(line):
            number, file, flags = int(marker[1]), marker[2], marker[3].split()
            if "1" in flags:
                foreign = "3" in flags or bool(toolkit and file.startswith(toolkit[1]))
                includes += [directive] * (own[-1] and foreign and bool(directive))
                own.append(own[-1] and not foreign)
            elif "2" in flags:
                own.pop()
            continue
        if line.startswith("#include"):
            directive = line * own[-1]
        elif own[-1]:
            lines.append(line)
            places.append((file, number))
        number += 1
    return Preprocessed("\n".join(lines), places, list(dict.fromkeys(includes)), missing)
