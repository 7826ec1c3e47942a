"""Groups, and self-play."""

import json
import re

import numpy as np
import pytest
import yaml

from dreamer_tf.engine.options import EvaluationOptions
from dreamer_tf.envs.steps import Steps
from dreamer_tf.runs import checkpoints
from softlearning_tf.mlagents import export, system
from softlearning_tf.mlagents.games import GAME, sensor
from softlearning_tf.mlagents.groups import GROUP, GROUP_REWARD, MATES, MATES_REWARD, Groups, Mate
from tests.mlagents.support import (
    WON,
    command,
    described,
    played,
    resume,
    row,
    trainer_for,
    write_config,
)
from tests.support import flat, read_metrics

PLAIN = described((sensor((2,)),), 1, ())


def member(id, seen, reward=0.0, group=1, game=0, **fields):
    extras = {GAME: game, GROUP: group, GROUP_REWARD: 100.0}
    return row(PLAIN, [f"{seen:3}"], id, extras=extras, reward=reward + 100, **fields)


def mates_in(steps, row=0):
    """Each mate's observation, action, newest observation and end."""
    mates = steps.extras[MATES][row]
    return [(m.observation["0"].strip(), m.action, m.following["0"].strip(), m.done) for m in mates]


def test_each_reward_of_a_mate_counts_once_whatever_its_pace():
    groups, heard, quick, slow = Groups(), [], 0, 1
    for id, other in enumerate(("game", "team", "group"), start=2):
        groups.note(member(id, "x", **{other: 2}), ["x"])
    groups.note(member(slow, "s0"), ["sa0"])
    reports = [None, member(slow, "s1", 5), None, member(slow, "s2", 7, is_last=True), None]
    for tick, report in enumerate(reports):
        groups.note(member(quick, f"q{tick}"), [f"qa{tick}"])
        message = [member(quick, f"q{tick + 1}", 1), *filter(None, [report])]
        heard.append(groups.with_mates(Steps.concatenate(message)))
        if report and not report.is_last[0]:
            groups.note(report, ["sa1"])
    assert [x.extras[MATES_REWARD].tolist() for x in heard] == [[0], [5, 2], [0], [7, 2], [0]]
    assert list(map(mates_in, heard)) == [
        [("s0", "sa0", "s0", False)],
        [("s0", "sa0", "s1", False)],
        [("s1", "sa1", "s1", False)],
        [("s1", "sa1", "s2", True)],
        [],
    ]


def test_a_lost_or_a_new_episode_inherits_no_mate():
    groups = Groups()
    for id, who in enumerate("abc"):
        groups.note(member(id, who), [who])
    message = [member(0, "a1", 9, is_lost=True), member(1, "b1", is_last=True), member(3, "new", 9)]
    steps = groups.with_mates(Steps.concatenate(message))
    assert [mates_in(steps, row) for row in range(3)] == [[], [("c", "c", "c", False)], []]
    assert not steps.extras[MATES_REWARD].any()


def acted(trainer, id, team):
    return played(trainer, 1, id, team).steps.action[1]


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
    for last in ({"is_last": True}, WON | {"mates": (Mate({}, 0, {}, False),)}, WON):
        trainer.take(played(trainer, 2, 1, team=3, **last))
    assert (play.rating.elo, first.rating.elo) == pytest.approx((1200 + 10 / 11, 1600 - 10 / 11))

    trainer.learner.weights["policy/mean/bias"].assign([50])
    assert not league.advance()
    assert acted(trainer, 5, team=3) == 1 > acted(trainer, 6, team=7)
    match = played(trainer, 15, 7, team=3, reward=-1.0, **WON)
    play._field(7, play.snapshots[1])  # Too late to be credited.
    before = first.rating.elo
    trainer.take(match)
    assert first.rating.elo > before
    assert league.advance()
    assert (league.learning, list(play.opponents), first in play.snapshots) == (7, [3], False)
    assert acted(trainer, 8, team=3) == 1

    checkpoints.write(tmp_path / "state.npz", trainer.state() | trainer.experience(False))
    resumed = rivals(tmp_path, play_against_latest_model_ratio=0, **settings)
    resumed._shared.league._queue = resume(resumed, tmp_path / "state.npz")["run"]["league"][
        "teams"
    ]
    resumed.start()
    assert not resumed._shared.league.advance()
    assert flat(resumed.state()) == flat(trainer.state())
    assert acted(resumed, 9, team=3) == 1


def test_the_latest_policy_is_no_measure_and_a_broken_snapshot_is_dropped(tmp_path):
    trainer = rivals(tmp_path, play_against_latest_model_ratio=1)
    trainer.start()
    play = trainer.self_play
    played(trainer, 1, 0, team=7)
    trainer.take(played(trainer, 2, 1, team=3, **WON))
    assert play.rating.elo == 1200

    [broken] = play.snapshots
    broken.weights["policy/mean/bias"] = np.float32([np.inf])
    play._field(7, broken)
    trainer.collector.add(row(PLAIN, [np.zeros(2, "f")], 2, team=7, is_first=True))
    assert (trainer.collector.decide(), trainer.guard.faults) == (None, 1)
    trainer._shared.league.advance()
    assert broken not in play.snapshots
    assert np.isfinite(acted(trainer, 3, team=7)).all()


@pytest.mark.slow
@pytest.mark.no_xla
def test_groups_and_two_behaviours_in_self_play_through_the_bridge(tmp_path, monkeypatch, capsys):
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
    scored = system.UnityRun({"logdir": run}).evaluate(EvaluationOptions(episodes=2))
    assert sorted(each.name for each in scored) == ["Crew", "Left", "Right"]
