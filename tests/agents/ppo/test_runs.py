"""Whole runs of PPO, against what their environments wrote down."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from dreamer_tf import Agent, RunError, events
from dreamer_tf.agents.ppo.rollout import Rollout
from dreamer_tf.runs import checkpoints
from tests import ledger, toy
from tests.agents.ppo.test_maths import forward
from tests.deploy.support import dreamer
from tests.support import flat, read_metrics

DEBUG = {"agent": "ppo", "configs": "debug"}


@pytest.fixture
def transitions(monkeypatch):
    """What each rollout has been made into."""
    found, finish = [], Rollout.finish

    def noting(self, source):
        if count := finish(self, source):
            found.append(self._transitions)
        return count

    monkeypatch.setattr(Rollout, "finish", noting)
    return found


def newest(run):
    return checkpoints.Checkpoints(run / "checkpoints").newest(pytest.fail)


@pytest.mark.slow
@pytest.mark.eager
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_returns_and_scores_follow_from_the_ledger(mode, transitions):
    def make():
        def one():
            return ledger.make(tail=3, no_hit=9, penalty=-20, crash=0.1, longest=6)

        return SyncVectorEnv([one] * 3, autoreset_mode=mode) if mode else one()

    ledger.new_book()
    flags = {"envs": 3, "steps": 110, "rollout": 600, "batch_size": 128, "epochs": 1}
    flags |= {"discount": 0.9, "gae_lambda": 0.7, "learning_rate": 0, "outlier_factor": 0}
    agent, told = Agent(DEBUG | flags | {"eval_episodes": 0}, make), []
    lines = agent.train(callbacks=told.append)
    weights, [batch] = newest(agent.logdir)["learner"]["weights"], transitions
    pages = [page for page in ledger.BOOK if page.rewards]
    assert {page.is_terminal for page in ledger.finished()} == {True, False}

    sums = [np.polyval(p.rewards[: t + 1], 0.9) for p in pages for t in range(len(p.rewards))]
    scale, expected = np.sqrt(np.mean(np.square(sums))), {}
    for page in pages:
        values = forward(weights, "critic", np.clip(page.observations, -10, 10))[:, 0]
        values[-1] *= not page.is_terminal
        errors = np.divide(page.rewards, scale) + 0.9 * values[1:] - values[:-1]
        for t, seen in enumerate(page.observations[:-1]):
            advantage = sum(error * (0.9 * 0.7) ** k for k, error in enumerate(errors[t:]))
            expected[seen.tobytes()] = advantage + values[t], advantage, page.actions[t][0]
    assert len(batch["return"]) == len(expected) == lines[-1]["step"]
    returns, gains, sent = np.transpose([expected[x.tobytes()] for x in batch["observation/state"]])
    np.testing.assert_allclose(batch["return"], returns, atol=1e-4)
    np.testing.assert_allclose(batch["advantage"], (gains - gains.mean()) / gains.std(), atol=1e-4)
    assert np.abs(batch["action"]).max() > 1  # It learns from what it drew, not from the clip.
    np.testing.assert_array_equal(batch["action"][:, 0].clip(-1, 1), sent)

    scores = [page.score for page in ledger.finished()]
    [line] = (line for line in lines if "train/return" in line)
    assert line["train/return"] == pytest.approx(np.mean(scores))
    assert line["train/episodes"] == line["episodes"] == len(scores)
    heard = [event.score for event in told if isinstance(event, events.Episode)]
    assert sorted(heard) == pytest.approx(sorted(scores))


@pytest.mark.slow
@pytest.mark.eager
@pytest.mark.parametrize(("fault", "kept"), [("physics", 4), ("observation", 6)])
def test_a_broken_episode_is_dropped_and_a_cut_one_kept(fault, kept, transitions):
    """The fault comes at the third step of the second episode. No third may be complete."""
    flags = {"envs": 1, "steps": 8, "epochs": 1, "eval_episodes": 0, "observation": "state"}
    Agent(DEBUG | flags, lambda: toy.Lamp(length=4, fault=fault, fault_at=7)).train()
    times = transitions[0]["observation/sensor"][:, 0]
    assert times.tolist() == [*[0, 1, 2, 3, 0, 1][:kept], 0, 1]


class Flicker(toy.Lamp):
    def step(self, action):
        self.observation["image"][:] = self.np_random.integers(256, size=(64, 64, 3))
        return super().step(action)


@pytest.mark.slow
@pytest.mark.eager
def test_updates_see_the_stacks_that_the_policy_saw(transitions):
    flags = {"steps": 24, "rollout": 8, "epochs": 1, "batch_size": 8, "learning_rate": 0}
    flags |= {"observation": "image", "eval_episodes": 0, "time_limit": 5, "log_every": 1}
    lines = Agent(DEBUG | flags, Flicker).train()
    images = np.concatenate([batch["observation/image"] for batch in transitions])
    stacks = images[::2].reshape(12, 64, 64, 3, 3)  # Of the first environment.
    earlier = [[max(t - back, t - t % 5) for back in (2, 1, 0)] for t in range(12)]
    np.testing.assert_array_equal(np.moveaxis(stacks, 3, 1), stacks[earlier, :, :, -1])
    assert [line["approx_kl"] for line in lines if "approx_kl" in line] == pytest.approx([0] * 3)


class Workshop(gym.Env):
    """Pays for the tool that the state names, a push towards the state, and the second switch."""

    observation_space = gym.spaces.Box(-1000, 1000, (1,))
    action_space = gym.spaces.Dict(
        push=gym.spaces.Box(0, 4, (1,)),
        switches=gym.spaces.MultiBinary(2),
        tool=gym.spaces.Discrete(3),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted, self.mask = self.np_random.integers(2), np.ones(7, bool)
        self.mask[6] = self.np_random.random() < 0.5
        return np.float32([500 + self.wanted]), {"action_mask": self.mask}

    def step(self, action):
        assert self.action_space.contains(action)
        assert self.mask[4 + action["tool"]]
        reward = 2.0 if action["tool"] == 2 else float(action["tool"] == self.wanted)
        reward += action["switches"] @ [-1, 1] - abs(action["push"][0] - 1 - 2 * self.wanted)
        return np.float32([0]), reward, True, False, {"action_mask": self.mask}


@pytest.mark.slow
@pytest.mark.exports
def test_it_solves_a_masked_hybrid_task_and_exports(tmp_path):
    flags = {"agent": "ppo", "logdir": tmp_path, "steps": 6000, "rollout": 512, "batch_size": 64}
    Agent(flags, Workshop).train()
    agent = Agent.load(tmp_path, Workshop)
    for wanted in (0, 1):
        for is_free in (0, 1):
            mask = [1] * 6 + [is_free]
            action, _ = agent.predict([500 + wanted], deterministic=True, action_masks=mask)
            assert action["tool"] == (2 if is_free else wanted)
            assert action["switches"].tolist() == [0, 1]
            assert action["push"] == pytest.approx(1 + 2 * wanted, abs=0.4)
    assert (tmp_path / "export/saved_model.pb").exists()
    assert not (tmp_path / "episodes").exists()
    assert not any(json.loads((tmp_path / "status.json").read_text())["counts"].values())


@pytest.mark.slow
@pytest.mark.no_xla
def test_a_run_repeats_and_resumes_with_all_its_state(tmp_path, capsys):
    flags = DEBUG | {"task": "py_tests.toy:Aim", "epochs": 1, "batch_size": 50}
    agent = Agent(flags | {"logdir": tmp_path / "memory"})
    agent.train(200), agent.train(400)
    for steps in (200, 400, 400):
        assert dreamer(logdir=tmp_path / "disk", steps=steps, **flags) == 0
    assert "Load checkpoint after 4 updates" in capsys.readouterr().out
    first, second = (newest(tmp_path / name) for name in ("memory", "disk"))
    assert flat(first["learner"]) == flat(second["learner"])
    assert second["learner"]["weights"]["normalizer/count"] == 400
    assert read_metrics(tmp_path / "memory") == read_metrics(tmp_path / "disk")
    assert dreamer("evaluate", tmp_path / "disk", episodes=1) == 0


@pytest.mark.slow
@pytest.mark.no_xla
def test_a_weight_that_turns_nan_is_rolled_back_and_the_run_goes_on(capsys):
    agent, spoilt = Agent(DEBUG | {"epochs": 1, "eval_episodes": 0}, toy.Aim), []

    def spoil(event):
        if isinstance(event, events.Episode) and event.step > 100 and not spoilt:
            spoilt.append(bias := agent.models["critic"].weights[-1])
            bias.assign([np.nan])

    lines = agent.train(callbacks=spoil)
    assert (lines[-1]["rollbacks"], lines[-1]["step"] >= 400) == (1, True)
    [incident] = agent.logdir.glob("incidents/0*")
    assert dreamer("diagnose", incident) == 0
    assert "Reproduced: " in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.eager
def test_an_early_stop_logs_every_episode_and_a_frozen_normalizer_stays():
    flags = {"epochs": 1, "batch_size": 100, "log_every": 1000, "eval_every": 100, "steps": 100}
    (agent := Agent(DEBUG | flags, toy.Aim)).train()
    again = Agent.load(
        agent.logdir / "checkpoints/best.npz", toy.Aim, config={"stop_at_return": -99}
    )
    again.models["normalizer"].trainable = False
    assert [line["train/episodes"] for line in again.train(900) if "train/return" in line] == [4]
    np.testing.assert_equal(*(each.models["normalizer"].get_weights() for each in (agent, again)))
    with pytest.raises(RunError, match="--initial_std only applies to new weights"):
        Agent({"init_from": agent.logdir, "initial_std": 2}, toy.Aim).train()


@pytest.mark.parametrize(
    "flag", [{"offline": True}, {"prefill": 10}, {"dataset": "log"}, {"updates_when": "due"}]
)
def test_flags_of_a_replay_are_refused(flag):
    with pytest.raises(RunError, match=f"--{next(iter(flag))} is a flag .* ppo does not use"):
        Agent(DEBUG | flag)
