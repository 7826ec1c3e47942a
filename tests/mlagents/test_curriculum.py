"""Lessons: when they end, what is sent, and what a checkpoint keeps."""

import json
import shutil

import pytest

from dreamer_tf.runs import checkpoints
from softlearning_tf.mlagents import export
from softlearning_tf.mlagents.config import Document
from softlearning_tf.mlagents.curriculum import Curriculum
from softlearning_tf.mlagents.trainer import BehaviorTrainer
from tests.mlagents.support import command, write_config
from tests.support import read_metrics


def lessons(*criteria, behavior="A"):
    """The value of each is its number, plus 1."""
    ends = [{"completion_criteria": {"behavior": behavior, **each}} for each in criteria]
    return {
        "curriculum": [
            {"name": f"L{n}", "value": n + 1, **end} for n, end in enumerate([*ends, {}])
        ]
    }


def curriculum_of(stored=None, **parameters):
    settings = {"env_settings": {"seed": 7}, "behaviors": {"A": {}, "B": {}}}
    return Curriculum(Document(environment_parameters=parameters, **settings), stored or {})


def episodes_needed(curriculum, scores):
    for count, score in enumerate(scores, start=1):
        curriculum.note("A", score)
        if any(curriculum.advance({"A": 0}) for _ in range(9)):
            return count
    return None


@pytest.mark.parametrize(
    ("criteria", "scores", "count"),
    [
        ({"threshold": 0.5, "min_lesson_length": 3, "signal_smoothing": False}, [9, 9, 9], 3),
        ({"threshold": 0.5, "min_lesson_length": 2, "signal_smoothing": False}, [0, 0, 1, 1], 4),
        ({"threshold": 0.99}, [0, 1, 1, 1, 1, 1], 5),  # 1 - 0.25⁴, however many game steps pass.
        ({"threshold": -0.8}, [-1] * 9, None),
        ({"measure": "progress", "threshold": 0}, [9], None),
    ],
)
def test_a_reward_criterion_counts_episodes(criteria, scores, count):
    assert episodes_needed(curriculum_of(p=lessons(criteria)), scores) == count


def test_each_parameter_has_its_own_evidence_and_each_lesson_a_seed():
    slow = {"measure": "progress", "threshold": 0.5, "min_lesson_length": 2, "require_reset": True}
    curriculum = curriculum_of(quick=lessons({}, {"threshold": 1}), fixed=3, slow=lessons(slow))
    assert [x.sampler_parameters.seed for x in curriculum.values.values()] == [7, 10, 11]
    curriculum.note("B", 9)
    assert curriculum.advance({"A": 1, "B": 1}) == {}
    curriculum.note("A", 9)
    assert curriculum.advance({"A": 1}) == {"quick": False}
    stored = json.loads(json.dumps(curriculum.state()))
    again = curriculum_of(stored, slow=lessons(slow), quick=lessons({}, {"threshold": 1}))
    again.note("A", 0)
    assert (again.advance({"A": 0.5}), again.advance({"A": 0.6})) == ({}, {"slow": True})
    assert again.numbers == {"slow": 1, "quick": 1}


@pytest.mark.slow
@pytest.mark.no_xla
def test_lessons_reach_the_player_and_survive_a_kill(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(export, "has_onnx", lambda: False)
    first, second = ({"measure": "progress", "threshold": share} for share in (0.2, 0.7))
    parameters = {
        "level": lessons(first | {"require_reset": True}, second, behavior="Follow"),
        "fixed": 5,
    }
    settings = {"trainer_type": "ppo", "max_steps": 200, "checkpoint_interval": 100}
    config = write_config(tmp_path, settings=settings, environment_parameters=parameters)
    save = BehaviorTrainer.save

    def copying(trainer, final, **options):
        """What a kill would leave just after the first checkpoint."""
        save(trainer, final, **options)
        if not (tmp_path / "killed").exists():
            shutil.copytree(tmp_path / "ppo", tmp_path / "killed")

    def sent(run):
        return list(
            map(json.loads, (tmp_path / run / "run_logs/Player-0.log").read_text().splitlines())
        )

    monkeypatch.setattr(BehaviorTrainer, "save", copying)
    assert command(tmp_path, config, player=["--agents", "2"]) == 0
    assert "Parameter level is in the lesson L2: constant, value 3.0." in capsys.readouterr().out
    changes = [(line["parameters"], line["reset"]) for line in sent("ppo")[1:]]
    assert changes == [({"level": 2}, True), ({"level": 3}, False)]
    status = json.loads((tmp_path / "killed/run_logs/training_status.json").read_text())
    assert status["level"] == {"lesson_num": 1}

    assert command(tmp_path, "--run-id=killed", "--resume", player=["--agents", "2"]) == 0
    assert "lesson L0" not in capsys.readouterr().out
    *_, opening, change = sent("killed")
    assert "6c6576656c" + "00000000" + "00000040" in opening["side_channel"]  # level is 2.0.
    assert change["parameters"] == {"level": 3}
    last = read_metrics(tmp_path / "killed/Follow")[-1]
    assert (last["Environment/Lesson Number/level"], last["Game/level"], last["Game/fixed"]) == (
        2,
        3,
        5,
    )
    assert checkpoints.read(tmp_path / "killed/Follow/checkpoint.npz")["counters"]["step"] >= 200
