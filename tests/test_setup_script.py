"""scripts/run on machines that lack things, played by stand-in commands that log their use."""

import shutil
import subprocess

import pytest

from tests.support import ROOT

# Answers the version check with its own name's version, and makes a venv by copying itself.
PYTHON = """
case "$*" in
  *version_info*) exit {unsupported} ;;
  "-m venv"*) rm -rf "$4"; mkdir -p "$4/bin"; cp "$0" "$4/bin/python"; cp "$0" "$4/bin/pip" ;;
  *"pip install --quiet uv") cp "$HOME/uv" "$(dirname "$0")" ;;
esac
"""


@pytest.fixture
def machine(tmp_path):
    """Runs scripts/run with only the given stand-ins, and returns its result and their log."""
    shutil.copytree(ROOT / "scripts", tmp_path / "a clone/scripts")
    shutil.copy(ROOT / "setup.py", tmp_path / "a clone")
    (tmp_path / "bin").mkdir()
    for tool in ["bash", "sh", "cat", "cksum", "cp", "dirname", "mkdir", "readlink", "rm"]:
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))

    path = f"{tmp_path}/.pyenv/shims:{tmp_path}/bin"

    def run(**commands):
        defaults = {"uname": "echo Linux", "id": "echo 1000", "ldconfig": "echo libOSMesa.so.8"}
        files = {f"bin/{name}": body for name, body in (defaults | commands).items()}
        files |= {"uv": '[ $2 = install ] || echo "$HOME/fetched"', "bin/apt-get": ""}
        files["fetched"] = PYTHON.format(unsupported=0)
        for name, body in files.items():
            (tmp_path / name).write_text(f'#!/bin/sh\necho "{name} $*" >>"$HOME/log"\n{body}\n')
            (tmp_path / name).chmod(0o755)
        (tmp_path / "log").write_text("")
        result = subprocess.run(
            [tmp_path / "a clone/scripts/run", "--seed", "1"],
            env={"PATH": path, "HOME": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        return result, (tmp_path / "log").read_text()

    return run


def test_installs_once_and_adds_cuda_when_there_is_a_card(machine):
    python = PYTHON.format(unsupported=0)
    logs = [machine(python3=python)[1], machine()[1], machine(**{"nvidia-smi": ""})[1]]
    assert all(log.endswith("dreamer.py --seed 1\n") for log in logs)
    assert "-c scripts/requirements.lock -e ." in logs[0]
    assert "pip install" not in logs[1]
    assert "-e .[gpu]" in "".join(logs)


def test_missing_libraries_are_installed_by_root_and_wait_for_others(machine):
    result, log = machine(python3=PYTHON.format(unsupported=0), ldconfig="")
    assert (result.returncode, "apt-get" in log) == (0, False)
    result, log = machine(ldconfig="", id="echo 0")
    assert (result.returncode, "apt-get install -y libegl1" in log) == (0, True)


@pytest.mark.parametrize(("has_venv", "chosen"), [(True, "bin/python3"), (False, "pyenv")])
def test_pyenvs_python_yields_to_one_that_can_make_an_environment(
    machine, tmp_path, has_venv, chosen
):
    python = PYTHON.format(unsupported=0)
    (shim := tmp_path / ".pyenv/shims/python3.11").parent.mkdir(parents=True)
    shim.write_text(f'#!/bin/sh\necho "pyenv $*" >>"$HOME/log"\n{python}')
    shim.chmod(0o755)
    lacking = "" if has_venv else '[ "$2" != "import ensurepip" ] || exit 1'
    result, log = machine(python3=lacking + python)
    assert result.returncode == 0, result.stderr
    assert log.splitlines()[-1].startswith(f"{chosen} ")


def test_a_linked_python_makes_its_environment_from_where_it_lies(machine, tmp_path):
    (real := tmp_path / "uv's python").write_text(
        f'#!/bin/sh\necho "$0 $*" >>"$HOME/log"\n{PYTHON.format(unsupported=0)}'
    )
    real.chmod(0o755)
    (tmp_path / "bin/python3.11").symlink_to(real)
    result, log = machine()
    assert (result.returncode, f"{real} -m venv" in log) == (0, True)


def test_an_intel_mac_is_refused_in_one_line_before_anything_is_installed(machine):
    uname = 'case "$*" in -sm) echo Darwin {} ;; *) echo Darwin ;; esac'
    result, log = machine(python3=PYTHON.format(unsupported=0), uname=uname.format("x86_64"))
    [line] = result.stderr.splitlines()
    assert (result.returncode, "needs Apple silicon" in line, "python" in log) == (1, True, False)
    assert machine(uname=uname.format("arm64"))[0].returncode == 0


def test_an_unsupported_python_fetches_a_supported_one(machine):
    result, log = machine(python3=PYTHON.format(unsupported=1))
    assert result.returncode == 0, result.stderr
    assert "uv python install 3.11" in log
    assert log.splitlines()[-1].startswith("fetched ")
