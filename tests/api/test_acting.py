"""`predict` and the world model, against exports and the training policy."""

import functools
import json
import subprocess
import sys

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
import tensorflow as tf

from dreamer_tf import Agent, RunError
from dreamer_tf.agents.features import Fields
from dreamer_tf.engine.loop import agents, command
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.watched import weights_of
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.replay.episode_files import field
from dreamer_tf.runs import checkpoints
from tests.deploy.support import dreamer
from tests.own_envs import KINDS
from tests.support import ROOT
from tests.test_release import STORED, TRIAL

pytestmark = [pytest.mark.slow, pytest.mark.no_xla]
CASES = [("v1", "Nested"), ("v3", "Arm")]
PEERS = ROOT / ".venv/sac/lib" / f"python3.{sys.version_info.minor}/site-packages"


def flat_spaces(kind):
    space = KINDS[kind][0]
    return {"0/x": space[0]["x"], "1": space[1]} if kind == "Nested" else dict(space)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A checkpoint with random weights, which needs no training."""

    @functools.cache
    def path_of(agent, kind):
        values = {"agent": agent, "configs": "debug", "task": f"gym_tests.own_envs:{kind}-v0"}
        config = agents.config_from(command.with_presets(values))
        config = config.model_copy(update={"observation": "both"})
        spaces = Spec.from_gym(flat_spaces(kind), Actions.from_gym(KINDS[kind][1]))
        config = config.fitted_to(spaces)
        rng, modules = np.random.default_rng(0), agents.build(config, spaces).agent.modules
        weights = {
            name: np.float32(w.numpy() + rng.normal(0, 0.2, w.shape))
            for name, w in weights_of(modules).items()
        }
        state = {"settings": config.stored(), "spaces": spaces.to_json(), "step": 1}
        state |= {"system": "dreamer", "loaded": False}
        bounds, numbers = (
            OutlierBounds(1e4),
            (x for x in spaces.observations.items() if x[1].kind == "numbers"),
        )
        bounds.add({field(key): np.ones((9, *sensor.shape)) for key, sensor in numbers})
        state["bounds"] = bounds.state()
        path = tmp_path_factory.mktemp(agent) / "weights.npz"
        checkpoints.write(path, state | {"learner": {"updates": 1, "weights": weights}})
        return path

    return path_of


def drawn(kind, *rows):
    """Observations with these leading axes, nested as the environment's, and actions."""
    for space in KINDS[kind][:2]:
        space.seed(0)
        samples = [space.sample() for _ in range(np.prod(rows))]
        yield tf.nest.map_structure(lambda *x: np.reshape(x, (*rows, *np.shape(x[0]))), *samples)


def at(tree, *index):
    return tf.nest.map_structure(lambda x: x[index], tree)


@pytest.mark.exports
@pytest.mark.parametrize(("name", "kind"), CASES)
def test_the_policy_and_the_world_model_agree_with_each_other_and_the_export(
    name, kind, stored, tmp_path
):
    agent, every = Agent.load(stored(name, kind), allow_code=True), slice(None)
    agent.export(tmp_path, world_model=True)
    export, model = tf.saved_model.load(str(tmp_path)), agent.world_model
    observations, _ = drawn(kind, 2, 4)
    state, served, taken = None, {"state": export.initial_state(2)}, []
    for t in range(4):
        action, state = agent.predict(at(observations, every, t), state, deterministic=True)
        served = export.serving_default(
            *tf.nest.flatten(at(observations, every, t)), served["state"]
        )
        np.testing.assert_allclose(action, served["env_action"], atol=1e-6)
        assert action[0] in KINDS[kind][1]
        taken.append(action)
    first = agent.predict(at(observations, 1, 0), None, deterministic=True)[0]
    np.testing.assert_allclose(first, taken[0][1], atol=1e-5)
    again, following = agent.predict(at(observations, every, 0), state, [False, True], True)
    np.testing.assert_allclose(again[1], first, atol=1e-5)
    assert not np.allclose(following[0], agent.predict(at(observations, 0, 0), None, None, True)[1])
    samples = [agent.predict(at(observations, 0, 0), None)[1] for _ in range(2)]
    assert not np.array_equal(*samples)

    actions = np.stack([taken[-1], *taken[:-1]], axis=1)  # The first is not read.
    latent = model.observe(observations, actions)
    deter = {"v1": slice(4, 20), "v3": slice(8)}[name]
    np.testing.assert_allclose(latent[:, deter], state[:, deter], atol=1e-5)
    half = model.observe(at(observations, every, slice(2)), actions[:, :2])
    rest = model.observe(at(observations, every, slice(2, 4)), actions[:, 2:], half)
    np.testing.assert_allclose(rest, latent, atol=1e-5)
    exported = export.observe(*tf.nest.flatten(observations), actions)
    np.testing.assert_allclose(exported["latent"], latent, atol=1e-5)

    dream = model.imagine(latent, horizon=3, decode=True)
    np.testing.assert_allclose(dream["action"][:, 0], taken[-1], atol=1e-5)
    assert {dream[key].shape for key in ("reward", "continue", "value")} == {(2, 3)}
    assert ((dream["continue"] >= 0) & (dream["continue"] <= 1)).all()
    replayed = model.imagine(latent, dream["action"][:, :2], 3, decode=True)
    exported = export.imagine(latent, dream["action"][:, :0], 3)
    for key in ("reward", "continue", "value", "latent"):
        for other in (replayed, exported):
            np.testing.assert_allclose(other[key], dream[key], rtol=1e-3, atol=1e-4)
    assert dream["observation"].keys() == flat_spaces(kind).keys()
    for key, description in json.loads((tmp_path / "policy.json").read_text())["inputs"].items():
        np.testing.assert_allclose(exported[key], dream["observation"][description["key"]], 1e-3, 1)
    seeded = [model.imagine(latent[:1], actions, seed=seed)["latent"] for seed in (0, 0, 1)]
    assert (np.array_equal(*seeded[:2]), np.array_equal(*seeded[1:])) == (True, False)
    assert not export.imagine(latent * np.nan, actions, 2)["valid"].numpy().any()


def test_decoding_undoes_what_the_networks_are_given():
    spaces = {"a": gym.spaces.MultiDiscrete([2, 3], start=[5, -1]), "b": KINDS["Arm"][0]["joints"]}
    spaces |= {
        key: gym.spaces.Box(0, 255, (64, 64, n), np.uint8) for key, n in (("c", 1), ("d", 3))
    }
    fields = Fields(Spec.from_gym(spaces, Actions.from_gym(gym.spaces.Discrete(2))))
    given = {key: np.stack([space.sample() for _ in range(3)]) for key, space in spaces.items()}
    prepared = {key: tf.constant(x if x.ndim == 4 else np.float32(x)) for key, x in given.items()}
    for key, values in fields.split(fields.joined(prepared)).items():
        np.testing.assert_allclose(values, given[key], rtol=1e-6)


def test_bad_arguments_are_named_and_give_no_result(stored):
    agent = Agent.load(stored("v3", "Arm"), allow_code=True)
    sequences, actions = drawn("Arm", 2, 3)
    seen, model = at(sequences, 0, 0), agent.world_model
    latent = model.observe(sequences, actions)
    for call, message in [
        (
            lambda: agent.predict(seen | {"joints": seen["joints"] * np.nan}, None),
            "joints is not finite",
        ),
        (
            lambda: agent.predict(seen | {"joints": seen["joints"] * 1e300}, None),
            "joints is not finite",
        ),
        (lambda: agent.predict(seen | {"eye": seen["eye"] / 255}), "uint8 cannot hold"),
        (lambda: agent.predict(seen | {"joints": [1, 2]}), r"\[2\], but should have \[2, 3\] or"),
        (lambda: agent.predict(seen | {"eye": seen["eye"][None]}), "leading axes"),
        (lambda: agent.predict(seen["eye"]), "lacks eye. Give a dictionary with eye, joints"),
        (lambda: agent.predict(seen, np.zeros(3)), r"state has the shape \[3\]"),
        (lambda: agent.predict(seen, agent.predict(seen, None)[1] * np.inf), "state is not finite"),
        (lambda: model.observe(sequences, actions[:, 1:]), r"\[2, 3\] in batch and time"),
        (lambda: model.observe(sequences, actions * np.inf), "an action is not finite"),
        (lambda: model.imagine(latent, actions * np.inf), "an action is not finite"),
        (lambda: model.imagine(latent, actions[0]), r"\[batch, time, 2\]"),
        (lambda: model.imagine(latent[:0]), "start has no rows"),
        (lambda: model.imagine(latent, horizon=0), "horizon cannot be 0"),
    ]:
        with pytest.raises(RunError, match=message):
            call()
    (bias := agent.models["actor"].weights[-1]).assign(bias + np.inf)  # A tanh would hide it.
    (bias := agent.models["decoder"].weights[-1]).assign(bias * np.nan)  # So would a byte.
    for call in (
        lambda: agent.predict(seen, None),
        lambda: model.imagine(latent),
        lambda: model.imagine(latent, actions, decode=True),
    ):
        with pytest.raises(RunError, match="network's output is not finite"):
            call()


def test_imagine_films_images(stored, tmp_path, capsys):
    flags = {"checkpoint": stored("v3", "Arm"), "video": tmp_path / "arm.mp4", "context": 4}
    assert dreamer("imagine", tmp_path, "--allow_code", **flags) == 0
    assert "Horizon  eye " in capsys.readouterr().out
    assert len(imageio.mimread(flags["video"])) == 3
    assert dreamer("imagine", tmp_path, **flags | {"context": 7}) == 2
    assert dreamer("imagine", STORED / "max") == 2
    assert dreamer("export", STORED / "max", "--world_model", export_dir=tmp_path / "out") == 2
    assert capsys.readouterr().err.splitlines()[-1].startswith("This agent has no world model")


@pytest.mark.parametrize(("run", "size"), [(TRIAL, 3), ("max", 2), ("mlagents", 4)])
def test_any_systems_run_acts_as_its_export_does(run, size, tmp_path):
    agent, seen = Agent.load(STORED / run), np.linspace(-0.5, 0.5, size, dtype=np.float32)
    agent.export(tmp_path)
    [description] = tmp_path.glob("**/policy.json")
    inputs = json.loads(description.read_text())["inputs"].items()
    given = {name: np.ones([1, *form["shape"]], form["dtype"]) for name, form in inputs}
    given[next(iter(given))][0] = seen
    export = tf.saved_model.load(str(description.parent))
    served = export.serving_default(**given)
    action, state = agent.predict(seen, deterministic=True)
    assert (state, agent.action_repeat) == (None, 1)
    np.testing.assert_allclose(action, served["env_action"][0], atol=1e-6)
    with pytest.raises(RunError, match="but not train"):
        agent.train()
    with pytest.raises(RunError, match="load it with behavior="):
        Agent.load(STORED / run, behavior="other").predict(seen)


@pytest.mark.skipif(not PEERS.exists(), reason="`scripts/benchmark sac` installs the peers")
def test_stable_baselines_evaluates_our_agents(stored):
    program = f"""
import sys
sys.path.append({str(PEERS)!r})
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv
from dreamer_tf import Agent
from tests.own_envs import Drawn
for path in sys.argv[1:]:
    agent, envs = Agent.load(path, allow_code=True), DummyVecEnv(2 * [lambda: Drawn("Arm")])
    theirs, _ = evaluate_policy(agent, envs, 4, return_episode_rewards=True, warn=False)
    print("Scores", agent.evaluate(1, policy="deterministic")[0], *theirs)
"""
    paths = [stored(agent, "Arm") for agent in ("v3", "sac")]  # With a state, and without.
    shown = subprocess.check_output([sys.executable, "-c", program, *paths], cwd=ROOT, text=True)
    rows = [line.split()[1:] for line in shown.splitlines() if line.startswith("Scores")]
    scores = np.array(rows, float)
    np.testing.assert_allclose(scores[:, 1:], scores[:, :1].repeat(4, 1), rtol=1e-4, atol=1e-4)
    assert scores.shape == (2, 5)
