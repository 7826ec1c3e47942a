"""The observation normaliser of `--agent sac` and `sql`, and the advice where there is none."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Discrete

from dreamer_tf.engine.loop import agents, command
from dreamer_tf.engine.loop.stored_run import AgentRun
from dreamer_tf.guard.monitor.checkup import Checkup
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.guard.update.watched import weights_of
from dreamer_tf.numerics import runtime
from dreamer_tf.replay.episodes import EpisodeStore
from dreamer_tf.runs import checkpoints, migrations
from dreamer_tf.runs.migrations import SETTINGS
from softlearning_tf.experiments.variant import flag_name
from tests.own_envs import floats
from tests.softlearning.support import make_agent, make_batch
from tests.softlearning.test_agents import settings, spaces_of
from tests.support import open_store

ROWS = 400
_rng, _row = np.random.default_rng(0), np.arange(ROWS)
NEAR, FORCE = _rng.uniform(1, 4, ROWS), _rng.uniform(0.01, 0.5, ROWS)
# Each feature's prefill, and those of its readings that are ordinary.
FEATURES = {
    "millimetres": (1000 * NEAR, _row >= 0),
    "kilometres": (NEAR / 1000, _row >= 0),
    "lidar": (np.where(_row % 2, NEAR, 65535), _row % 2 > 0),
    "open_field": (np.where(_row % 10, 65535, NEAR), _row % 10 == 0),
    "bumper": (np.where(_row % 33, FORCE, _rng.uniform(2e4, 3e4, ROWS)), _row % 33 > 0),
    "glitch": (np.where(_row == 7, 1e30, NEAR), _row != 7),
    "mostly_at_rest": (np.where(_row % 20, 1e-9 * NEAR, FORCE), _row >= 0),
    "flag": (_row % 4 == 0, _row >= 0),
}
CONSTANTS = {
    "constant": np.full(ROWS, 0.25),
    "constant_but_once": np.where(_row == 7, 1e6, 0.25),
    "constant_but_for_crashes": np.where(_row % 33, 0.25, 25_000),
}
GOALS = {"achieved_goal": 1000 * NEAR, "desired_goal": np.full(ROWS, 3000)}


def symlog(value):
    return np.sign(value) * np.log1p(np.abs(value))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """What the networks of a float16 agent get for readings of one feature, after its prefill."""
    columns = {name: rows for name, (rows, _) in FEATURES.items()} | CONSTANTS | GOALS
    columns = {name: np.float32(rows)[:, None] for name, rows in columns.items()}
    spaces = spaces_of(gear=Discrete(3), **dict.fromkeys(columns, floats(1)))
    columns["gear"] = np.float32(_row % 3)
    files = open_store(tmp_path_factory.mktemp("run") / "episodes").files
    store = EpisodeStore(files, list(columns), capacity=ROWS, seed=0, newest=True)
    for part in np.split(_row, [30, 200]):
        blank = dict.fromkeys(("action", "reward", "discount"), np.ones(len(part), np.float32))
        store.add({name: rows[part] for name, rows in columns.items()} | blank)
    with runtime.settings_restored():
        runtime.set_precision("16")
        method = agents.build(settings(num_units=2, mlp_layers=1, critics=1), spaces)
    method.replay(store)
    method.calibrate(store)
    assert not any(weight.trainable for weight in weights_of([method.agent.scaler]).values())

    def of(name, readings):
        observation = {k: np.repeat(rows[:1], len(readings), 0) for k, rows in columns.items()}
        observation[name] = np.float32(readings).reshape(observation[name].shape)
        given = method.agent.inputs({k: tf.constant(rows) for k, rows in observation.items()})
        return given[name].numpy().squeeze()

    return of


@pytest.mark.parametrize("name", FEATURES)
def test_ordinary_readings_are_standardised_and_the_others_bounded(inputs, name):
    readings, is_ordinary = FEATURES[name]
    usual = np.float64(readings[is_ordinary])
    expected = symlog((readings - usual.mean()) / usual.std()).clip(-20, 20)
    np.testing.assert_allclose(inputs(name, readings), expected, atol=1e-4)


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_constant_entry_shows_its_later_changes(inputs, name):
    changes = np.array([0, 0.1, -2, 3000])
    np.testing.assert_allclose(inputs(name, 0.25 + changes), symlog(changes), atol=1e-5)
    assert inputs(name, [-3e38, 3e38]).tolist() == [-20, 20]


def test_a_goal_is_the_same_input_whether_achieved_or_desired(inputs):
    achieved, desired = (inputs(name, GOALS["achieved_goal"]) for name in GOALS)
    np.testing.assert_array_equal(achieved, desired)
    assert 0.5 < desired.std() < 1.5


def test_categories_stay_one_hot(inputs):
    np.testing.assert_allclose(inputs("gear", [0, 1, 2]), np.log(2) * np.eye(3), atol=1e-6)


@pytest.mark.parametrize("agent", ["sac", "sql"])
def test_only_a_run_that_began_with_the_normaliser_resumes_with_it(agent):
    stored = settings(agent).stored()
    assert command.resumed_config(stored, {}).normalize_observations
    del stored["normalize_observations"]  # As in a run from before the normaliser.
    document = migrations.upgraded({"agent": agent, "settings": stored}, 1, SETTINGS)
    assert not command.resumed_config(document["settings"], {}).normalize_observations


@pytest.mark.parametrize("has_scaler", [False, True])
def test_a_new_run_and_an_incident_follow_the_run_that_they_come_from(has_scaler, tmp_path):
    stored = settings(num_units=2, normalize_observations=has_scaler).stored()
    state = {"system": "dreamer", "settings": stored, "step": 0, "spaces": None}
    checkpoints.write(source := tmp_path / "source.npz", state)
    flags = {"agent": "sac", "logdir": tmp_path / "new", "init_from": source}
    assert command.training_config(flags).normalize_observations == has_scaler
    recipe = {"settings": stored, "spaces": spaces_of(x=floats(1)).to_json()}
    learner = AgentRun.rebuild({"recipe": recipe, "step": 0, "inputs": {}})[0]
    assert ("scaler/features/mean" in learner.weights) == has_scaler


def advice_for(learner, speller, batches):
    """That for a saturated actor, after two checkups on each batch."""
    bias = learner.weights["policy/hout/bias"]
    bias.assign(np.full(bias.shape, 1e5) * np.repeat([1, -1], bias.shape[0] // 2))
    for batch in batches:
        checkup = Checkup(learner, speller)
        for _ in range(200):
            checkup.after_update(batch, 1)
        advice = checkup.symptoms["saturated_actor"].advice
        assert checkup.symptoms["collapsed_entropy"].advice == advice
        yield advice


def test_advice_names_the_scale_of_large_observations_and_otherwise_the_rate():
    config = settings(num_units=4, mlp_layers=1, critics=1, normalize_observations=False)
    method = agents.build(config, spaces_of(x=floats(1)))

    def batch(size):
        shapes = {"x": (8, 1), "action": (8, 2), "reward": (8,)}
        rows = {key: np.ones(shape, np.float32) for key, shape in shapes.items()}
        observations = dict.fromkeys(
            ("observations/x", "next_observations/x"), size * rows.pop("x")
        )
        return rows | observations | {"is_terminal": np.zeros(8, bool), "discounts": rows["reward"]}

    large, small = advice_for(Learner(method.agent, 0), config.flag_name, map(batch, (-2000, 2)))
    assert "scale is too large: an entry averages 2000 " in large
    assert "--normalize_observations" in large
    assert small.endswith("with a lower --policy_lr.")


def test_a_variant_is_advised_to_use_its_own_rescaling():
    batch = make_batch()
    batch["observations/speed"] *= 1000
    [advice] = advice_for(make_agent("SQL", critics=1).learner, flag_name, [batch])
    assert "kwargs.rescale_observation_range" in advice
