"""Groups, and self-play."""

import json
import re

import numpy as np
import pytest
import yaml

from dreamer_tf.engine.options import EvaluationOptions
from dreamer_tf.envs.arena import AgentId
from dreamer_tf.guard.update.program import Refused
from dreamer_tf.runs import checkpoints
from softlearning_tf.mlagents import coordinator, export, system
from softlearning_tf.mlagents.behavior import Behavior, Entry, Mate, ObservationSpec
from softlearning_tf.mlagents.groups import Groups
from tests.mlagents.support import command, played, trainer_for, write_config
from tests.support import flat, read_metrics

PLAIN = Behavior((ObservationSpec((2,)),), 1, ())


def seat(who, game=0, team=0):
    return AgentId(game, "A", (f"A?team={team}", who))


def entry(seen, reward=0.0, done=False, group=1):
    return Entry(0, [seen], reward + 100, done, False, np.zeros(0), 100.0, group=group)


def test_each_reward_of_a_mate_counts_once_whatever_its_pace():
    groups = Groups()
    for other in (seat("x", game=1), seat("x", team=1)):
        groups.note(other, entry("x"), "x")
    groups.note(seat("y"), entry("y", group=2), "y")
    groups.note(seat("slow"), entry("s0"), "sa0")
    heard = []
    for tick, slow in enumerate([None, entry("s1", 5), None, entry("s2", 7, done=True), None]):
        groups.note(seat("quick"), entry(f"q{tick}"), f"qa{tick}")
        reports = [(seat("quick"), entry(f"q{tick + 1}", 1)), *[(seat("slow"), slow)] * bool(slow)]
        heard.append([report for _, report in groups.with_mates(reports)])
        if slow and not slow.done:
            groups.note(seat("slow"), slow, "sa1")
    assert [[x.mates_reward for x in step] for step in heard] == [[0], [5, 2], [0], [7, 2], [0]]
    assert [step[0].mates for step in heard] == [
        (Mate(["s0"], "sa0", ["s0"], False),),
        (Mate(["s0"], "sa0", ["s1"], False),),
        (Mate(["s1"], "sa1", ["s1"], False),),
        (Mate(["s1"], "sa1", ["s2"], True),),
        (),
    ]


def test_a_reset_or_a_new_episode_inherits_no_mate():
    groups = Groups()
    for who in "abc":
        groups.note(seat(who), entry(who), who)
    reports = [(seat("a"), None), (seat("b"), entry("b1", done=True))]
    reports += [(seat(who), entry("new", 9)) for who in "ab"]
    lost, ended, *fresh = (report for _, report in groups.with_mates(reports))
    assert (lost, [mate.action for mate in ended.mates], ended.mates_reward) == (None, ["c"], 0)
    assert [report.mates for report in fresh] == [(), ()]


def rivals(folder, **settings):
    own = {"trainer_type": "ppo", "max_steps": 999, "hyperparameters": {"buffer_size": 999}}
    config = write_config(folder, settings=own | {"self_play": settings})
    return trainer_for(config, "Follow", PLAIN, teams=(7, 3))


def test_turns_snapshots_and_ratings(tmp_path):
    settings = {"save_steps": 5, "team_change": 20, "window": 2, "swap_steps": 4}
    trainer = rivals(tmp_path, play_against_latest_model_ratio=0, **settings)
    trainer.start()
    play, league = trainer.self_play, trainer._shared.league
    trainer.take(played(trainer, 3, 0, team=7))
    [first] = play.snapshots
    assert (league.learning, trainer.counters.step, play.opponents) == (3, 0, {7: first})

    first.rating.elo = 1600  # The learner is then expected to win one match in 11.
    for episode, last in enumerate(
        [{"interrupted": True}, {"mates": (Mate([], 0, [], False),)}, {}]
    ):
        trainer.take(played(trainer, 2, episode + 1, team=3, done=True, **last))
    assert (play.rating.elo, first.rating.elo) == pytest.approx((1200 + 10 / 11, 1600 - 10 / 11))

    trainer.learner.weights["policy/mean/bias"].assign([50])
    assert not league.advance()
    assert played(trainer, 1, 5, team=3).actions[0] == 1 > played(trainer, 1, 6, team=7).actions[0]
    match = played(trainer, 15, 7, team=3, done=True, reward=-1.0)
    play._field(7, play.snapshots[1])  # Too late to be credited.
    before = first.rating.elo
    trainer.take(match)
    assert first.rating.elo > before
    assert league.advance()
    assert (league.learning, list(play.opponents), first in play.snapshots) == (7, [3], False)
    assert played(trainer, 1, 8, team=3).actions[0] == 1

    checkpoints.write(tmp_path / "state.npz", trainer.state())
    resumed = rivals(tmp_path, play_against_latest_model_ratio=0, **settings)
    resumed.restore(state := checkpoints.read(tmp_path / "state.npz"))
    resumed._shared.league.restore(state["run"]["league"])
    resumed.start()
    assert not resumed._shared.league.advance()
    assert flat(resumed.state()) == flat(trainer.state())
    assert played(resumed, 1, 9, team=3).actions[0] == 1


def test_the_latest_policy_is_no_measure_and_a_broken_snapshot_is_dropped(tmp_path):
    trainer = rivals(tmp_path, play_against_latest_model_ratio=1)
    trainer.start()
    play = trainer.self_play
    played(trainer, 1, 0, team=7)
    trainer.take(played(trainer, 2, 1, team=3, done=True))
    assert play.rating.elo == 1200

    [broken] = play.snapshots
    broken.weights["policy/mean/bias"] = np.float32([np.inf])
    play._field(7, broken)
    with pytest.raises(Refused):
        played(trainer, 1, 2, team=7)
    trainer._shared.league.advance()
    assert broken not in play.snapshots
    assert np.isfinite(played(trainer, 1, 3, team=7).actions).all()


@pytest.mark.slow
def test_groups_and_two_behaviours_in_self_play_through_the_bridge(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(coordinator, "uses_xla", lambda *_: False)
    monkeypatch.setattr(export, "has_onnx", lambda: False)
    settings = {"trainer_type": "poca", "max_steps": 150, "summary_freq": 150}
    document = yaml.safe_load(
        write_config(tmp_path, ["Crew", "Left", "Right"], settings).read_text()
    )
    for name in ("Left", "Right"):
        own = {"trainer_type": "ppo", "self_play": {"team_change": 80, "save_steps": 30}}
        document["behaviors"][name] |= own
    (config := tmp_path / "a.yaml").write_text(yaml.safe_dump(document))
    assert (
        command(tmp_path, config, "--seed=0", player=["--games", "Rivals", "Crew", "--agents=6"])
        == 0
    )
    shown, run = capsys.readouterr(), tmp_path / "ppo"
    assert "Fault" not in shown.err
    assert re.search(r"Crew\. Step: 150\..* Mean Reward: 0\.000\. Mean Group Reward: \d", shown.out)
    assert re.search(r"Right\. Step: 150\..* Training\. ELO: 1\d{3}\.\d{3}\.\n", shown.out)
    crew = read_metrics(run / "Crew")[0]
    assert {"Losses/Baseline Loss", "Policy/Extrinsic Baseline Estimate", "Policy/Beta"} < {*crew}
    states = {
        name: checkpoints.read(run / name / "checkpoint.npz") for name in document["behaviors"]
    }
    assert states["Crew"]["learner"]["weights"]["value/largest_group/value"] == 3
    status = json.loads((run / "run_logs/training_status.json").read_text())
    assert status["Left"]["elo"] == states["Left"]["self_play"]["elo"] != 1200
    assert (run / "run_logs/Player-0.log").read_text().count('"reset": true') >= 2
    scored = system.evaluate({"logdir": run}, EvaluationOptions(episodes=2))
    assert sorted(each.name for each in scored) == ["Crew", "Left", "Right"]
