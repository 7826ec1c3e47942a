"""Imagination's bound, loops of updates, and faults."""

import gc
import math

import numpy as np
import pytest
import tensorflow as tf

from dreamer_tf.engine.driver import finished
from dreamer_tf.errors import Unrecoverable
from dreamer_tf.guard.diagnose import incidents
from dreamer_tf.guard.recover.recovery import reproduce
from dreamer_tf.guard.update.program import Compiled, Refused
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder
from softlearning_tf.exploration.buffer import state_spec
from softlearning_tf.exploration.imagination import DeviceReplay
from softlearning_tf.exploration.planner import Plan
from softlearning_tf.exploration.report import MaxLogger
from softlearning_tf.exploration.system import MaxRun
from tests.exploration.support import SPEC, batches_of, make_buffer, make_config, make_planner
from tests.exploration.test_maths import sac_batch
from tests.faults import Injector, check_matrix
from tests.support import flat, noise, read_metrics

START, KEY = np.full(2, -1, np.float32), np.zeros(2, np.int64)


@pytest.fixture(scope="module")
def planner(tmp_path_factory):
    return make_planner(tmp_path_factory.mktemp("incidents"), imagination_bound=8)


def drifting(planner, buffer, drift):
    """Makes every member add `drift` to the position, exactly."""
    finished(planner.fit(buffer, 1, 0))
    planner.imagination.stay_near(buffer)
    planner.load_weights(
        {"normalizer/deltas/mean": [drift, 0], "normalizer/deltas/deviation": [1e-12, 1e-12]}
    )


def test_a_rollout_ends_at_the_bound_but_not_at_the_edge_of_the_data(planner):
    buffer = make_buffer()
    drifting(planner, buffer, 0.25)
    scored, cut = planner.imagination.episode(planner.exploring, 20, START, True, KEY)
    states, deltas = (buffer.transitions()[field][:, 0] for field in ("states", "deltas"))
    edge = max(states.max(), (states + deltas).max())
    steps = math.floor((edge + 8 * states.std() + 1) / 0.25)
    assert steps > (edge + 1) / 0.25 + 3
    assert ((np.arange(20) < steps) == scored.valid.numpy().T).all()
    assert cut == 1
    assert not scored.rows.numpy()[scored.valid.numpy()][:, -1].any()  # All bootstrap.

    drifting(planner, buffer, np.nan)
    scored, cut = planner.imagination.episode(planner.exploring, 20, START, True, KEY)
    assert (cut, np.any(scored.valid), np.any(scored.rewards)) == (1, False, False)


def test_the_flag_pays_once_and_is_terminal(planner):
    drifting(planner, make_buffer(), 0.25)
    scored, cut = planner.imagination.episode(planner.tasks[0], 20, START, True, KEY)
    assert scored.rewards.numpy()[:, 0].tolist() == [0] * 5 + [100] + [0] * 14
    assert scored.rows.numpy()[:, 0, -1][scored.valid.numpy()[:, 0]].tolist() == [0] * 5 + [1]
    assert cut == 0


def test_the_best_episodes_policy_is_kept(planner, monkeypatch):
    monkeypatch.setattr(
        planner, "_config", planner._config.model_copy(update={"use_best_policy": True})
    )
    imagine, policies, bonuses = planner._imagine, [], iter([0, 1e3, 0])

    def rigged(*arguments):
        policies.append(flat(planner.weights("policy")))
        scored, cut = imagine(*arguments)
        return scored._replace(rewards=scored.rewards + next(bonuses)), cut

    monkeypatch.setattr(planner, "_imagine", rigged)
    finished(planner.fit(make_buffer(), 1, 0))
    finished(planner.plan(planner.exploring, make_buffer(), START, 0))
    assert policies[1] != policies[2] == flat(planner.weights("policy"))


def test_an_ensemble_that_fails_on_real_steps_is_fitted_again(planner):
    finished(planner.fit(make_buffer(), 1, 0))
    planner.load_weights({"ensemble/h0/bias": np.full((3, 1, 8), np.nan)})
    plan = finished(planner.plan(planner.exploring, make_buffer(), START, 0))
    assert (np.isfinite(plan.returns).all(), planner.guards["agent"].faults) == (True, 0)


def test_a_large_share_of_cut_rollouts_is_explained_once(tmp_path, capsys):
    report = MaxLogger(make_config(), RunFolder(tmp_path), Console())
    for step, share in enumerate([0.2, 0.8, 0.9]):
        report.exploring_plan(step, step, Plan([1.0], share))
    [warning] = capsys.readouterr().err.splitlines()
    assert "At step 1, 80% of the imagined rollouts" in warning
    assert [line["explore_ended_early"] for line in read_metrics(tmp_path)] == [0.2, 0.8, 0.9]


def test_verbosity_shows_details_up_to_its_level(tmp_path, capsys):
    report = MaxLogger(make_config(verbosity=2), RunFolder(tmp_path), Console())
    for level in range(4):
        report.say("plan", str(level), level)
    shown = [line.split(" | ")[1::2] for line in capsys.readouterr().out.splitlines()]
    assert shown == [["INFO", "0"], ["DEBUG", "1"], ["DEBUG", "2"]]


def test_replay_draws_only_what_was_added_and_is_still_there():
    replay = DeviceReplay(5, state_spec(1, SPEC.actions), 200)
    for values, expected in [([1, 2, np.nan], {1, 2}), (range(3, 11), {6, 7, 8, 9, 10})]:
        rows = np.repeat(np.float32(values)[:, None], 5, axis=1)
        replay.add(rows, np.isfinite(rows[:, 0]))
        assert set(replay.draw(noise())["rewards"].numpy()) == expected


def test_new_models_and_agents_reuse_all_and_remember_nothing(planner):
    def run(count, seed):
        buffer = make_buffer(count)
        finished(planner.fit(buffer, 2, seed))
        finished(planner.plan(planner.exploring, buffer, START, seed))
        return flat(planner.weights())

    def census():
        gc.collect()
        things = gc.get_objects()
        graphs = sum(x.traces for x in things if type(x) is Compiled)
        return graphs, sum(issubclass(type(x), tf.Variable) for x in things)

    first, before = run(30, 0), census()
    assert run(9, 1) != first
    assert run(30, 0) == first
    assert census() == before


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, True])
def test_a_loop_of_updates_equals_single_ones_and_ends_at_a_fault(tmp_path, xla):
    planner = make_planner(tmp_path, xla, policy_batch_size=2)
    learner, rows = planner.guards["agent"].learner, np.ones((20, 7), np.float32)
    rows[:, :2] = np.random.default_rng(0).normal(size=(20, 2))
    rows[0, -2] = np.nan
    planner.replay.add(rows, np.ones(20, bool))
    start, outcomes = learner.state(), []
    for learner._one_by_one in (False, True):
        learner.restore(start)
        with pytest.raises(Refused, match="the batch's rewards") as refusal:
            list(learner.repeat(planner.replay, 100))
        assert np.isnan(refusal.value.inputs["batch"]["rewards"]).any()
        outcomes.append(learner.state())
    looped, single = outcomes
    assert 2 < looped["updates"] == single["updates"] < 100
    assert looped["optimizers"]["policy"]["count"] == looped["updates"] - 1
    for name, values in single["weights"].items():
        assert np.allclose(looped["weights"][name], values, atol=1e-5)


@pytest.mark.slow
def test_every_module_is_named(tmp_path):
    model, agent = (guard.learner for guard in make_planner(tmp_path).guards.values())
    batch = batches_of(make_buffer().transitions(), 3, 24, np.random.default_rng(0))[0]
    injector = Injector(model)
    assert check_matrix(injector, batch, ["ensemble"]) == 2 * 6
    assert check_matrix(injector, batch, ["normalizer"], ["forward", "first weight"]) == 2 * 2
    networks = ["policy", "Q_0", "Q_1", "value", "value_target"]
    assert check_matrix(Injector(agent), sac_batch(), networks) == 2 * (4 * 6 + 3)


@pytest.mark.slow
def test_a_rollback_begins_the_fit_again_and_endless_faults_stop_it(tmp_path):
    warnings, ticks = [], []
    planner = make_planner(tmp_path, warn=warnings.append)
    learner = planner.guards["model"].learner

    def fit():
        for activity in planner.fit(make_buffer(), 4, 0):
            ticks.append(activity)
            if len(ticks) == 2 or len(ticks) > 9:
                learner.weights["ensemble/h0/bias"].assign(np.full((3, 1, 8), np.nan))

    fit()
    assert np.isfinite(learner.weights["ensemble/h0/bias"]).all()
    assert [activity.split()[2] for activity in ticks] == [*"1231234"]
    assert "Rolled back" in warnings[0]
    with pytest.raises(Unrecoverable, match="ensemble/h0/bias"):
        fit()
    incident = incidents.read(tmp_path / "0001-step0")
    assert "Reproduced: the weight ensemble/h0/bias" in reproduce(
        incident, *MaxRun.rebuild(incident)
    )
