"""The peak memory that the benchmarks report."""

import subprocess
import sys

import pytest

from tests.support import ROOT

SCRIPTS = ROOT / "scripts/parts"
# It fills so many megabytes and frees them, so only a peak remembers them.
CHILD = "from peak_memory import peak_bytes; b'x' * ({} * 10**6); print(peak_bytes())"


@pytest.mark.skipif(sys.platform != "linux", reason="The peers are measured on Linux.")
@pytest.mark.parametrize("megabytes", [0, 100])
def test_a_child_of_a_large_parent_reports_its_own_peak(megabytes):
    ballast = b"x" * (300 * 10**6)
    printed = subprocess.check_output([sys.executable, "-c", CHILD.format(megabytes)], cwd=SCRIPTS)
    del ballast
    assert megabytes < int(printed) / 1e6 < megabytes + 50


def test_no_script_measures_a_peak_in_its_own_way():
    readers = [path.name for path in SCRIPTS.glob("*.py") if "ru_maxrss" in path.read_text()]
    assert readers == ["peak_memory.py"]
