import shutil
import subprocess

import pytest

from ptxgym.cli import main


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("sw", "sweep"),
        ("train floor", "floor-average"),
        ("train abs --agent mc", "mcmc"),
        ("train murmur", "murmur-finaliser"),
        ("sweep --tasks func", "functions"),
        ("compile --agent se", "search"),
        ("mnist train --ep", "--epochs"),
    ],
)
def test_bash_completes_commands_tasks_and_options(capsys, tmp_path, line, offered):
    assert main(["completion", "bash"]) == 0
    script = capsys.readouterr().out + f"COMP_WORDS=(ptxgym {line}); COMP_CWORD={len(line.split())}"
    script += (
        '\n_shtab_ptxgym ptxgym "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}"'
    )
    done = subprocess.run(["bash"], input=script, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == [offered]


def test_the_shell_is_found_or_asked_for(capsys, monkeypatch):
    monkeypatch.setenv("SHELL", "/bin/zsh")
    assert main(["completion"]) == 0 and capsys.readouterr().out.startswith("#compdef ptxgym")
    monkeypatch.delenv("SHELL")
    assert main(["completion"]) == 2
