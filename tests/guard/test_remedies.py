"""A fault that returns after a rollback changes the run, within bounds and on record."""

import json

import numpy as np
import pytest

from dreamer_tf.errors import Unrecoverable
from dreamer_tf.guard.diagnose import incidents
from dreamer_tf.guard.recover.recovery import reproduce
from dreamer_tf.guard.update.learner import Learner
from tests.guard import test_recovery
from tests.guard.test_recovery import Regression

pytestmark = pytest.mark.slow  # Each remedy has the update traced again.


@pytest.fixture
def start(tmp_path, monkeypatch):
    """A remedy changes its learner, so each run gets a new one."""
    monkeypatch.setattr(test_recovery, "compiled_once", test_recovery.compiled_once.__wrapped__)
    defaults = {"remedies": True, "max_skips": 0}
    return lambda *precision, **given: test_recovery.Run(tmp_path, *precision, **defaults | given)


def first_step(run):
    """Adam's first step is as long as its learning rate."""
    [weight, *_] = run.learner.weights.values()
    before = weight.numpy()
    run.train()
    return np.abs(weight.numpy() - before).max()


def test_float16_overflow_gets_float32_and_keeps_it_on_resuming(start):
    run = start("16")
    metrics = run.train(3, x=7e4)
    assert (run.actions, run.guard.counts()["remedies"]) == (["rollback", "remedy"], 1)
    assert "float32 in place of float16" in run.warnings[1]
    assert metrics == start("32").train(x=7e4) | {"draw": metrics["draw"]}

    resumed = start("16")
    resumed.guard.restore(json.loads(json.dumps(run.guard.state())))
    assert resumed.train(x=7e4)["loss"] == metrics["loss"]
    assert resumed.warnings == [
        "An earlier remedy still holds: float32 in place of float16 from step 10."
    ]


def test_a_first_fault_of_another_kind_gets_no_remedy(start):
    run = start("16")
    run.train(x=np.nan), run.train(2, x=7e4)
    assert run.actions == ["rollback", "rollback", "remedy"]


def test_a_diverging_optimiser_is_slowed_three_times_at_most(start):
    run = start(max_rollbacks=1)
    run.injector.inject("head", "backward", 1e20)
    with pytest.raises(Unrecoverable):
        run.train(10)
    assert run.actions == ["rollback", "remedy", "remedy", "remedy", "stop"]
    assert run.log[1]["remedy"] == "--model_lr divided by 10"
    run.injector.clear()
    assert first_step(run) == pytest.approx(1e-6, rel=0.1)


@pytest.mark.parametrize(
    ("remedies", "rate", "step"), [(True, 1e-3, 1e-4), (False, 1e-3, 1e-3), (True, 5e-4, 5e-4)]
)
def test_the_users_later_settings_beat_a_remedy_which_stays_on_record(start, remedies, rate, step):
    run = start()
    run.injector.inject("head", "backward", 1e20)
    run.train(2)
    resumed = start(remedies=remedies)
    resumed.learner.agent.optimizers[0].learning_rate = rate
    resumed.guard.restore(run.guard.state())
    assert first_step(resumed) == pytest.approx(step, rel=0.01)
    assert resumed.guard.counts()["remedies"] == 1


@pytest.mark.parametrize(
    ("precision", "settings", "batch"),
    [("16", {"remedies": False}, {"x": 7e4}), ("32", {}, {"x": 1e7}), ("32", {}, {"slack": 0})],
)
def test_without_leave_or_a_cause_that_it_can_cure_it_stops(start, precision, settings, batch):
    run = start(precision, **settings)
    with pytest.raises(Unrecoverable):
        run.train(10, **batch)
    assert run.actions == ["rollback"] * 3 + ["stop"]


def test_an_incident_replays_with_the_remedies_of_its_time(start, tmp_path):
    run = start("16", max_incidents=5)
    run.train(2, x=7e4)
    run.train(x=7e4, slack=0)
    folder = sorted(tmp_path.glob("incidents/0*"))[-1]
    told = reproduce(incidents.read(folder), Learner(Regression(True), 0))
    assert "Reproduced: the gradient of the loss term root is not finite." in told
