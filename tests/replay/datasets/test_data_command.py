"""The command `dreamer data`."""

import subprocess
import sys

import pytest

from tests.replay.datasets.support import KEYS, log
from tests.support import ROOT


@pytest.mark.slow
def test_data_lists_roles_ranges_returns_and_every_flaw_without_tensorflow(tmp_path):
    header = "run_id,joint_1,joint_2,cmd_1,reward,note"
    log(tmp_path, header, "1,1,-5,3,1,a", "1,nan,6,0.5,2,b", "2,3,7,0,10,c", "2,inf,?,1,20,d")
    (tmp_path / "more.csv").write_text(f"{header}\n1,1,1,1,,e\n1,1,1,1,1,f")
    (tmp_path / "odd.csv").write_text("x,y\n1,2")
    program = (
        "import sys; from dreamer_tf import cli; status = cli.main(sys.argv[1:]); "
        "sys.exit(9 if 'tensorflow' in sys.modules else status)"
    )
    words = "data", tmp_path, f"--dataset_keys={KEYS}", "--action_bounds=[-1,1]"
    done = subprocess.run(
        [sys.executable, "-c", program, *words], capture_output=True, text=True, cwd=ROOT
    )
    shown = " ".join(done.stdout.replace(f"{tmp_path}/", "").split())
    for part in (
        "| state | observation | joint_2 | (2,) | -5 | 7 |",
        "| episode | episode | run_id |",
        "| note | not read |",
        "from 1.0 to 30.0 in 3 episodes",
        "In log.csv, joint_1 has nan or nothing in line 3 which is not a finite number. See also "
        "line 5.",
        "In log.csv, cmd_1 has 3 in line 2 which is outside the bounds",
        "In more.csv, reward has nan or nothing in line 2",
        "odd.csv has no column joint_*",
    ):
        assert part in shown
    assert (done.returncode, done.stderr) == (2, "The data has 4 flaws, listed above.\n")
