"""Which episodes `evaluate` scores."""

import shutil

import numpy as np

from softlearning_tf.mlagents.command import read_run
from softlearning_tf.mlagents.system import Playback, UnityRun
from tests.mlagents.support import row
from tests.support import ROOT


def test_the_first_episodes_to_begin_are_awaited_though_short_ones_end_sooner(tmp_path):
    shutil.copytree(ROOT / "tests/data/release/mlagents", tmp_path / "run")
    run = read_run({"results_dir": tmp_path, "run_id": "run", "resume": True}, [])
    checkpoint = UnityRun({"logdir": run.results.path}).checkpoints["Pole"]
    playback = Playback(run, checkpoint, spec := checkpoint.spec, wanted=2)

    def report(id, **fields):
        for trajectory in playback.collector.add(row(spec, [np.zeros(4)], id, **fields))[1]:
            playback.take(trajectory)

    for id in range(5):
        report(id, is_first=True)
    for id in (1, 2, 3):
        report(id, is_last=True)
    assert not playback.is_done
    report(0, is_last=True)
    assert playback.is_done
    assert [trajectory.episode for trajectory in playback.episodes] == [0, 1]
