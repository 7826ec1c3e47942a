"""Which episodes `evaluate` scores."""

import shutil

from dreamer_tf.engine.collector import Trajectory
from softlearning_tf.mlagents.behavior import Behavior
from softlearning_tf.mlagents.command import read_run
from softlearning_tf.mlagents.playback import Playback
from tests.support import ROOT


def test_the_first_episodes_to_begin_are_awaited_though_short_ones_end_sooner(tmp_path):
    shutil.copytree(ROOT / "tests/data/release/mlagents", tmp_path / "run")
    run = read_run({"results_dir": tmp_path, "run_id": "run", "resume": True}, [])
    behavior = Behavior.from_stored((state := run.results.files("Pole").newest(print))["behavior"])
    playback = Playback(run, state, behavior, wanted=2)
    for episode in (1, 2, 3):
        playback.take(Trajectory(None, episode, []))
    assert not playback.is_done(open_episodes=[0, 4])
    playback.take(Trajectory(None, 0, []))
    assert playback.is_done(open_episodes=[4, 5])
    assert [trajectory.episode for trajectory in playback.episodes] == [0, 1]
