"""PPO and POCA: returns, rounds, resuming within one, faults, and exports with memory."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf.agents.ppo.losses import lambda_returns
from dreamer_tf.engine.driver import finished
from dreamer_tf.engine.export import Exportable, write
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.guard.update.loops import Stacks
from dreamer_tf.numerics import runtime
from softlearning_tf import cli
from softlearning_tf.mlagents import export
from softlearning_tf.mlagents.games import sensor
from softlearning_tf.mlagents.groups import MATES, Mate
from softlearning_tf.mlagents.rows import DEMO, VALID, cut, without_padding
from tests.faults import Injector, check_matrix
from tests.mlagents.support import (
    SAMPLES,
    described,
    feed,
    flat_action,
    needs_samples,
    noting,
    observations_for,
    played,
    resume,
    trainer_for,
    write_config,
    write_demo,
)
from tests.support import flat

PLAIN = described((sensor((2,)),), 1, (2,))
RICH = described((sensor((3, 2)), sensor((2,), is_goal=True), sensor((0,))), 2, (3, 3))
MEMORY = {"network_settings": {"memory": {"sequence_length": 4, "memory_size": 6}}}


def made(folder, spec=PLAIN, kind="ppo", **settings):
    settings = {"trainer_type": kind, "max_steps": 1000, "summary_freq": 1000} | settings
    return trainer_for(write_config(folder, settings=settings), "Follow", spec)


def with_mates(trajectory, count):
    steps = trajectory.steps
    seen = {key: values[0] for key, values in steps.observation.items()}
    steps.extras[MATES][-1] = (Mate(seen, steps.action[1], seen, False),) * count
    return trajectory


@given(st.integers(1, 9), st.floats(0, 1), st.floats(0, 1), st.integers(0, 99))
def test_returns_are_values_plus_discounted_errors(length, gamma, lambd, seed):
    rewards, values = np.split(
        np.random.default_rng(seed).normal(size=(2 * length + 1, 1)), [length]
    )
    errors = (rewards + gamma * values[1:] - values[:-1])[:, 0]
    advantages = [errors[t:] @ (gamma * lambd) ** np.arange(length - t) for t in range(length)]
    returns = lambda_returns(rewards, values, np.array([gamma]), lambd)
    assert (returns - values[:-1])[:, 0] == pytest.approx(advantages, abs=1e-9)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(1, 5))
def test_sequences_hold_each_row_once_and_never_two_trajectories(lengths, length):
    rows, valid = cut(np.cumsum([0, *lengths[:-1]]), sum(lengths), length)
    assert rows[valid].tolist() == list(range(sum(lengths)))
    owners = np.repeat(range(len(lengths)), lengths)[rows]
    assert (owners == owners[:, :1]).all()
    assert len(rows) == sum(-(-count // length) for count in lengths)
    mixed = without_padding({"rows": np.where(valid, rows, -1).ravel(), VALID: valid.ravel()})
    assert {*mixed["rows"]} == {*range(sum(lengths))}


def test_a_round(tmp_path, monkeypatch):
    write_demo(demo := tmp_path / "a.demo", PLAIN, [(5, False), (2, True)])
    trainer = made(
        tmp_path,
        max_steps=68,
        reward_signals={"extrinsic": {}, "gail": {"demo_path": str(demo)}},
        behavioral_cloning={"demo_path": str(demo), "num_epoch": 1, "batch_size": 12},
        **MEMORY,
    )
    batches = []
    monkeypatch.setattr(trainer, "update", noting(trainer, batches))
    feed(trainer, 7)
    feed(trainer, 9)
    assert batches == []  # With padding, these are the 20 rows that the buffer must exceed.
    feed(trainer, 1)
    *learnt, cloning = batches
    assert (len(learnt), trainer.buffer) == (2 * 3 * 2, [])
    first_pass = {
        key: np.concatenate([x[key] for x in learnt[:6:2]]) for key in ("advantages", VALID)
    }
    advantages = first_pass["advantages"][first_pass[VALID]]
    assert (len(advantages), advantages.mean(), advantages.std()) == pytest.approx(
        (17, 0, 1), abs=1e-6
    )
    scalars = [learnt[0][key] for key in ("rate", "epsilon", "beta")]
    assert scalars == pytest.approx([0.75 * 3e-4, 0.175, 0.75 * 5e-3 + 0.25e-5], rel=1e-5)
    for own, for_modules in zip(learnt[::2], learnt[1::2], strict=True):
        real = own["observations/0"][own[VALID]]
        assert {*map(tuple, for_modules["observations/0"])} == {*map(tuple, real)}
        assert len(for_modules[f"{DEMO}actions"]) == 8
    assert sorted(cloning[VALID].reshape(3, 4).sum(1)) == [1, 2, 4]


def test_each_episode_has_its_own_memories(tmp_path):
    trainer = made(tmp_path, hyperparameters={"buffer_size": 99}, **MEMORY)
    for id, goes_on in ((0, False), (1, False), (0, True), (0, False)):
        trainer.take(played(trainer, 4, id, goes_on=goes_on, is_last=goes_on))
    for key in ("memories", "critic_memories"):
        starts = [part[key][0].any() for part in trainer.buffer]
        assert starts == [False, False, True, False]


@pytest.mark.slow
@pytest.mark.eager
@pytest.mark.parametrize("kind", ["poca", "sac"])
def test_a_trainer_that_is_stopped_among_its_updates_goes_on_alike(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "has_onnx", lambda: False)
    unbroken, resumed = (made(tmp_path, kind=kind, **MEMORY) for _ in range(2))
    unbroken.start()
    for mates in (0, 2, 1, 1, 1):
        unbroken.take(with_mates(played(unbroken, 7, mates), mates))
    work = unbroken.due()
    for _ in range(2):
        next(work)
    unbroken.save_extra()
    state = resume(resumed, unbroken.files.checkpoint)
    finished(work)
    finished(resumed.due())
    assert flat(resumed.state()) == flat(unbroken.state())
    assert (state["learner"]["updates"], resumed.learner.updates) == (
        1,
        {"poca": 10, "sac": 3}[kind],
    )


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "shared"), [("ppo", False), ("ppo", True), ("poca", False)])
def test_a_fault_names_its_module(kind, shared, tmp_path):
    """The separate critic of PPO has the layers that are new, and the others only their own."""
    is_rich = kind == "ppo" and not shared
    settings = MEMORY if is_rich else {"hyperparameters": {"shared_critic": True}} if shared else {}
    trainer = made(tmp_path, RICH if is_rich else PLAIN, kind, **settings)
    trainer.take(with_mates(played(trainer, 8), 2))
    injector = Injector(Learner(trainer.agent, 0))
    batch = trainer.buffer[0] | trainer.scalars()
    assert check_matrix(injector, batch, ["policy", "value"] if is_rich else ["value"]) == 12 * (
        1 + is_rich
    )


def test_updates_that_share_a_call_follow_a_group_that_grows(tmp_path):
    trainer, stacks = made(tmp_path, kind="poca"), Stacks()
    for mates in (1, 3):
        trainer.take(with_mates(played(trainer, 2), mates))
        [stack], _ = stacks.of(trainer.buffer[-1:])
        assert stack["mates/present"][0].tolist() == [[0] * mates, [1] * mates]


@pytest.mark.slow
def test_an_outlier_is_bounded_and_a_broken_critic_rolled_back(tmp_path, capsys):
    trainer = made(tmp_path, reward_signals={"extrinsic": {"strength": 2}})
    trainer.start()
    trainer.take(played(trainer, 24))
    trainer.buffer[0]["observations/0"][5, 1] = 1e30
    finished(trainer.due())
    assert (trainer.guard.faults, trainer.learner.updates) == (0, 6)
    feed(trainer, 1, reward=3e38)
    assert trainer.buffer.pop()["signal_rewards"] < 1000
    assert "reward is 3e+38 in row 1" in capsys.readouterr().err
    trainer.bounds.limits, trainer.bounds.add = {}, lambda *_: None

    for _ in range(5):  # They are not in a row.
        feed(trainer, 1, reward=3e38)
        feed(trainer, 1)
    assert (trainer.guard.rollbacks, len(trainer.buffer)) == (0, 5)
    assert "a reward times its strength is not finite" in capsys.readouterr().err

    trainer.learner.weights["value/h0/bias"].assign(np.full(8, np.nan))
    for _ in range(2):
        feed(trainer, 7)
    assert (trainer.guard.rollbacks, len(trainer.buffer)) == (1, 1)
    assert "value broke first" in capsys.readouterr().err
    assert cli.main(["diagnose", str(max(trainer.files.incidents.glob("0*")))]) == 0
    assert "Reproduced: the weight value/h0/bias" in capsys.readouterr().out


@pytest.mark.eager
@pytest.mark.slow
def test_float16_learns_through_attention_a_goal_and_memory(tmp_path):
    runtime.set_precision("16")
    trainer = made(tmp_path, RICH, "poca", **MEMORY)
    trainer.agent.optimizers[0].loss_scale.scale.assign(16)
    trainer.take(with_mates(played(trainer, 8), 1))
    metrics = trainer.learner.update(trainer.buffer[0] | trainer.scalars())
    assert np.isfinite(list(metrics.values())).all()


@pytest.mark.exports
@pytest.mark.slow
def test_both_exports_remember_as_the_agent_does(tmp_path):
    trainer, rng = made(tmp_path, RICH, **MEMORY), np.random.default_rng(1)
    for weight in trainer.learner.weights.values():
        weight.assign(weight + rng.normal(0, 0.3, weight.shape))
    trainer.learner.weights["policy/mean/bias"].assign([0, 9])
    trainer._acting._deterministic = True
    observed = [observations_for(RICH, rng) for _ in range(5)]
    for seen, count in zip(observed, (3, 1, 0, 2), strict=False):
        seen[0][count:] = 0
    actions = played(trainer, 4, seen=observed).steps.action[1:]

    export.write_onnx(state := trainer.state(), tmp_path / "a.onnx")
    onnx.checker.check_model(model := onnx.load(tmp_path / "a.onnx"))
    splits = [node for node in model.graph.node if node.op_type == "Split"]
    assert {"split" in {each.name for each in node.attribute} for node in splits} == {True}
    assert not any("Pool" in node.op_type for node in model.graph.node)
    assert (model.opset_import[0].version, model.producer_name) == (9, "dreamer-tf")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    write(Exportable("it", True, lambda: export.serving(state)), tmp_path / "saved")
    loaded = tf.saved_model.load(str(tmp_path / "saved"))
    memory, carried, masks = np.zeros((1, 1, 6), "f"), loaded.initial_state(1), np.ones((1, 6), "f")
    names = "deterministic_continuous_actions", "deterministic_discrete_actions", "memory_size"
    for observation, action in zip(observed, actions, strict=False):
        seen = {f"obs_{index}": x[None] for index, x in enumerate(observation)}
        given = seen | {"action_masks": masks, "recurrent_in": memory}
        values, choices, size, memory = session.run([*names, "recurrent_out"], given)
        assert flat_action(RICH, values[0], choices[0]) == pytest.approx(action, abs=1e-5)
        assert (size.tolist(), memory.shape, action[1]) == ([6], (1, 1, 6), 1)
        answer = loaded.serving_default(**seen, obs_action_masks=masks, state=carried)
        assert answer["action"][0].numpy() == pytest.approx(action, abs=1e-5)
        carried = answer["state"]


@pytest.mark.exports
@pytest.mark.slow
def test_sacs_onnx_file_states_the_sizes_of_its_split(tmp_path):
    export.write_onnx(
        made(tmp_path, described((sensor((2,)),), 2, ()), "sac").state(), tmp_path / "a"
    )
    [split] = (node for node in onnx.load(tmp_path / "a").graph.node if node.op_type == "Split")
    assert [list(each.ints) for each in split.attribute if each.name == "split"] == [[2, 2]]


@pytest.mark.slow
@needs_samples
def test_unitys_imitation_sample_trains(tmp_path):
    spec = described((sensor((105,)),) * 2, 0, (7,))
    write_demo(demo := tmp_path / "a.demo", spec, [(130, False)])
    text = (SAMPLES / "imitation_PushBlock.yaml").read_text()
    (config := tmp_path / "a.yaml").write_text(re.sub(r"Project/.*\.demo", str(demo), text))
    trainer = trainer_for(config, "PushBlock", spec)
    trajectory = played(trainer, 64)
    for _ in range(trainer.config.hyperparameters.buffer_size // 64 + 1):
        trainer.take(trajectory)
    finished(trainer.due())
    assert all(state["count"] >= 3 for state in trainer.learner.state()["optimizers"].values())
    assert trainer.guard.faults == 0
