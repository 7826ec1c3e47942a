"""Diagnosis and recovery, on a one-layer regression whose faults the batch controls."""

import functools
import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from dreamer_tf.errors import NumericalFault, Unrecoverable, UsageError
from dreamer_tf.guard.config import GuardConfig, GuardContext
from dreamer_tf.guard.diagnose import incidents
from dreamer_tf.guard.recover.recovery import Guard, reproduce
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.guard.update.watched import weights_of
from dreamer_tf.numerics import rules, runtime
from dreamer_tf.numerics.optimizer import Optimizer
from dreamer_tf.runs import trees
from dreamer_tf.verbs import VERBS
from tests.faults import Injector
from tests.guard.test_learner import Line
from tests.support import flat

UNCHANGED = {"remedies": 0}


class Regression:
    def __init__(self, float16=False):
        self.modules = [Line("head")]
        self.optimizers = [
            Optimizer("model", weights_of(self.modules), 1e-3, clip=100, float16=float16)
        ]

    def update(self, step, batch):
        errors = self.modules[0](tf.where(batch["x"] < 0, np.nan, batch["x"])) - batch["reward"]
        terms = {
            "fit": step.mean(tf.square(errors), True),
            "root": step.mean(tf.sqrt(batch["slack"] + errors - tf.stop_gradient(errors)), True),
        }
        return {"loss": step.minimize(self.optimizers[0], terms), "draw": step.noise.normal([])}


@functools.cache
def compiled_once(precision, mode):
    runtime.set_precision(precision)
    return Injector(Learner(Regression(precision == "16"), seed=0, mode=mode))


class Run:
    def __init__(self, folder, precision="32", **settings):
        config = GuardConfig(
            **{"snapshot_every": 20, "max_incidents": 0, "remedies": False} | settings
        )
        self.injector = compiled_once(precision, config.check_numerics)
        self.injector.clear()
        self.learner, self.folder, self.warnings = self.injector.learner, folder, []
        paths = folder / "incidents", folder / "healthy"
        setting = GuardContext(*paths, {"agent": "toy"}, "toy diagnose", self.warnings.append)
        self.guard = Guard(self.learner, config, setting)
        self.guard.start()

    def train(self, updates=1, x=1.0, reward=0.0, slack=1.0):
        values = {"x": x, "reward": reward, "slack": slack}
        batch = {key: np.full((4, 1), value, np.float32) for key, value in values.items()}
        for _ in range(updates):
            metrics = self.guard.update(batch, 10 * self.learner.updates, batch["reward"])
        return metrics

    @property
    def weights(self):
        return flat(self.learner.state()["weights"])

    @property
    def log(self):
        lines = (self.folder / "incidents/log.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    @property
    def actions(self):
        return [entry["action"] for entry in self.log]


def test_one_fault_is_skipped_and_leaves_a_bundle_that_replays_elsewhere(tmp_path):
    run = Run(tmp_path, max_incidents=1)
    run.train(5)
    before = run.weights
    assert run.train(x=1e30) == {}
    assert run.weights == before
    [folder] = (tmp_path / "incidents").glob("0*")
    assert run.warnings == [
        "Fault at step 50, update 6: the loss term fit is not finite.\n"
        "  Found: fit broke first. Its one entry is infinite. What went in reaches 9.95e+29 "
        "(the output of head). Huge values began in the batch's x.\n"
        "  Done: Skipped the batch (1 of 3 in a row).\n"
        "  Try: Scale the environment's observations and rewards down. If only a few are huge, set "
        "--outlier_factor to 1e4 or less, but not 0.\n"
        f"  Replay: toy diagnose {folder}"
    ]
    report = json.loads((folder / "report.json").read_text())
    assert (report["kind"], report["culprit"], report["step"]) == ("forward", "fit", 50)
    assert [row[0] for row in report["history"]] == [1, 2, 3, 4, 5, 6]
    assert Image.open(folder / "norms.png").width > 500

    moved = shutil.move(folder, tmp_path / "elsewhere")
    learner = Learner(Regression(), seed=1)
    told = reproduce(incidents.read(moved), learner)
    assert "Reproduced: the loss term fit is not finite." in told


@pytest.mark.parametrize(
    ("precision", "batch", "kind", "culprit", "advice"),
    [
        ("32", {"reward": np.nan}, "data", "batch", "replay data are bad"),
        ("32", {"x": -1}, "forward", "head", "on the way to head, outside any module"),
        ("32", {"slack": -1}, "forward", "root", "check the arithmetic of root"),
        ("32", {"slack": 0}, "backward", "root", "no finite slope"),
        ("32", {"x": 1e7}, "divergence", "batch", "observations and rewards down"),
        ("16", {"x": 1e6}, "forward", "head", "float16 ends at 65504"),
    ],
)
def test_each_kind_has_its_own_advice(tmp_path, precision, batch, kind, culprit, advice):
    run = Run(tmp_path, precision)
    run.train(**batch)
    assert [(entry["kind"], entry["culprit"]) for entry in run.log] == [(kind, culprit)]
    assert advice in run.warnings[0]


def test_a_fault_that_does_not_recur_is_reported_as_such(tmp_path, monkeypatch):
    run = Run(tmp_path, max_incidents=1)
    recover = run.guard.recover
    monkeypatch.setattr(run.guard, "recover", lambda *a: (run.injector.clear(), recover(*a)))
    run.injector.inject("head", "forward", np.nan)
    run.train()
    assert "the output of head is not finite" in run.warnings[0]
    assert "The fault did not recur on replay." in run.warnings[0]
    incident = incidents.read(next((tmp_path / "incidents").glob("0*")))
    told = reproduce(incident, run.learner)
    assert told.endswith("The fault did not recur on replay.")


def test_skips_then_rollbacks_each_one_further_then_a_stop(tmp_path):
    run, weights = Run(tmp_path, max_rollbacks=2, max_skips=2), {}
    for update in (20, 40, 60, 80):
        run.train(20)
        weights[update] = run.weights
    for target in (60, 40):  # Nothing has vouched for the snapshot of update 80 yet.
        run.train(3, x=np.nan)
        assert run.weights == weights[target]
    with pytest.raises(Unrecoverable, match=r"Stopped after 2 rollbacks.* of update 40"):
        run.train(3, x=np.nan)
    assert run.weights == weights[40]
    assert run.actions == ["skip", "skip", "rollback"] * 2 + ["skip", "skip", "stop"]
    assert run.guard.counts() == UNCHANGED | {"overflows": 0, "skips": 6, "rollbacks": 2}


def test_a_rollback_brings_new_random_numbers(tmp_path):
    run = Run(tmp_path, max_skips=0)
    first = run.train()
    run.train(x=np.nan)
    second = run.train()
    assert (second["loss"] == first["loss"], second["draw"] == first["draw"]) == (True, False)


@pytest.mark.slow
def test_scattered_faults_cause_a_rollback_once_they_pass_the_rate(tmp_path):
    run = Run(tmp_path, max_skip_rate=0.003)
    for pause in (1000, 1000, 1, 1, 1, 1):
        run.train(x=np.nan), run.train(pause)
    assert run.actions == ["skip"] * 5 + ["rollback"]


def test_the_budget_survives_a_restart_and_refills_after_a_long_clean_stretch(tmp_path):
    def restarted(state):
        run = Run(tmp_path, max_skips=0, max_rollbacks=1)
        run.guard.restore(json.loads(json.dumps(state)))
        return run

    run = Run(tmp_path, max_skips=0, max_rollbacks=1)
    run.train(x=np.nan)
    state = run.guard.state()
    run = restarted(state)
    run.train(399)
    with pytest.raises(Unrecoverable):
        run.train(x=np.nan)
    run = restarted(state)
    run.train(400), run.train(x=np.nan)
    assert run.actions[-1] == "rollback"


def test_a_rollback_goes_to_before_the_growth_began(tmp_path):
    run, weights = Run(tmp_path), {}
    for update in range(1, 1000):
        run.train(x=1.03 ** max(0, update - 110))
        weights[update] = run.weights
        if run.warnings:
            break
    # The norm stays finite and below 1e12 throughout. Ten snapshots were taken on the way up.
    assert run.log == [run.log[0] | {"action": "rollback", "kind": "divergence"}]
    assert update > 300
    assert run.weights in (weights[80], weights[100])


def test_slow_growth_is_not_called_healthy_for_ever(tmp_path):
    run = Run(tmp_path, max_skips=1)
    first = run.train()["model_grad_norm"]
    run.train(reward=1e30)  # Which, being refused, must not raise the threshold.
    while run.actions == ["skip"]:
        run.train(x=1.009**run.learner.updates)
    assert run.actions == ["skip", "rollback"]
    assert run.guard.health.levels["model"] < 1000 * first


def test_lone_skips_do_not_prevent_snapshots(tmp_path):
    run = Run(tmp_path, max_skip_rate=1)
    for _ in range(5):
        run.train(25), run.train(x=np.nan)
    run.train(3, x=np.nan)
    assert "Rolled back to the weights of update 103" in run.warnings[-1]


def test_a_new_start_uses_no_snapshot_of_an_earlier_one_and_deletes_no_trained_one(tmp_path):
    Run(tmp_path).train(40)
    (tmp_path / "healthy/000000000.npz").write_bytes(b"of another model")
    run = Run(tmp_path, max_skips=0)
    first = run.weights
    run.train(), run.train(x=np.nan)
    assert run.weights == first
    assert f"kept in {tmp_path}/healthy/000000020.orphan" in run.warnings[0]


def test_a_fault_is_handled_without_memory_to_replay_it_or_room_to_record_it(tmp_path, monkeypatch):
    run = Run(tmp_path, max_incidents=1)
    monkeypatch.setattr(run.learner, "probe", lambda inputs: tf.ones([2**30, 2**28]))
    (tmp_path / "incidents").touch()
    run.train(x=np.nan)
    assert "Cannot record the incident" in run.warnings[0]
    assert "The replay ran out of memory" in run.warnings[-1]
    assert run.guard.counts()["skips"] == 1


def test_a_short_spike_is_no_divergence(tmp_path):
    run = Run(tmp_path)
    for _ in range(2):
        run.train(30), run.train(49, x=1e3)
    assert run.warnings == []
    run.train(x=1e3)
    assert run.actions == ["rollback"]


@pytest.mark.parametrize("sparse", [False, True])
def test_large_rewards_are_no_divergence(tmp_path, sparse, monkeypatch):
    run = Run(tmp_path)
    run.train(1 + 200 * sparse)
    run.train(200, reward=1e5)
    assert run.warnings == []

    run = Run(tmp_path)
    monkeypatch.setattr(run.guard.health, "note_rewards", len)
    run.train(1), run.train(50, reward=1e5)
    assert run.actions == ["rollback"]


def test_a_finite_gradient_of_1e20_is_refused_and_traced_to_its_module(tmp_path):
    run = Run(tmp_path)
    before = run.weights
    run.injector.inject("head", "backward", 1e20)
    run.train()
    assert (run.weights, run.log[0]["kind"], run.log[0]["culprit"]) == (
        before,
        "divergence",
        "head",
    )

    run = Run(tmp_path, divergence_norm=1e38)  # Without the limit it is clipped, and trained on.
    run.injector.inject("head", "backward", 1e20)
    assert run.train()["model_grad_norm"] == pytest.approx(4e20 * 2**0.5)
    assert run.weights != before
    assert rules.all_finite(run.learner.agent.optimizers[0].moments[1])
    assert np.isnan(
        tf.clip_by_global_norm([tf.fill([2], 4e20)], 100)[0][0]
    ).all()  # The stock clip.


def test_overflow_that_never_ends_stops_at_the_floor_and_stops_the_run(tmp_path):
    run = Run(tmp_path, "16", max_rollbacks=1)
    run.injector.inject("head", "backward", np.inf)
    with pytest.raises(Unrecoverable, match=r"(?s)smallest loss scale.*--precision bf16 or 32"):
        run.train(100)
    assert min(row[2][0] for row in run.guard.health.history) == 2**-10
    assert run.guard.counts() == UNCHANGED | {"overflows": 2 * 25, "skips": 6, "rollbacks": 1}


def test_without_the_floor_endless_overflow_goes_unnoticed(tmp_path, monkeypatch):
    monkeypatch.setattr("dreamer_tf.numerics.optimizer.LEAST_SCALE", 0.0)
    monkeypatch.setitem(globals(), "compiled_once", compiled_once.__wrapped__)
    run = Run(tmp_path, "16")
    run.injector.inject("head", "backward", np.inf)
    run.train(100)
    assert (run.warnings, run.guard.counts()["overflows"]) == ([], 100)


def test_corrupt_weights_are_rolled_back_at_once_past_a_damaged_snapshot(tmp_path):
    run = Run(tmp_path)
    first = run.weights
    run.train(40)
    (tmp_path / "healthy/000000020.npz").write_bytes(b"")
    run.injector.inject("head", "last weight", np.nan)
    run.train()
    assert (run.actions, run.weights) == (["rollback"], first)
    assert "000000020.npz is damaged" in run.warnings[0]

    shutil.rmtree(tmp_path / "healthy")
    run.injector.inject("head", "last weight", np.nan)
    with pytest.raises(NumericalFault, match="no healthy snapshot is left") as stop:
        run.train()
    assert not isinstance(stop.value, Unrecoverable)  # Which would be saved.


def test_bundles_are_bounded_and_keep_the_first(tmp_path):
    run = Run(tmp_path, max_incidents=2)
    for _ in range(4):
        run.train(2, x=np.nan), run.train()
    names = sorted(path.name for path in (tmp_path / "incidents").iterdir())
    assert names == ["0001-step0", "0004-step90", "log.jsonl"]
    assert [warning.count("\n") for warning in run.warnings] == [4, 0] * 4


def test_an_incident_of_version_1_gets_what_it_lacks(tmp_path):
    Run(tmp_path, max_incidents=1).train(x=np.nan)
    new = incidents.read(folder := tmp_path / "incidents/0001-step0")
    old = {key: x for key, x in new.items() if key not in ("advice", "remedies")}
    old["recipe"] = {"agent": "max", "sizes": [3, 1]}  # The migration converts only real agents'.
    trees.write(folder / "replay.npz", 1, old | {"remedy": "Set a bound."})
    told = reproduce(incidents.read(folder), Learner(Regression(), 0))
    assert ("Reproduced: the batch's x" in told, told.endswith("Try: Set a bound.")) == (True, True)


def test_a_folder_that_cannot_be_replayed_is_refused_by_name(tmp_path):
    Run(tmp_path, max_incidents=1).train(x=np.nan)
    folder = tmp_path / "incidents/0001-step0"
    with pytest.raises(UsageError, match=f"Did you mean {folder}"):
        incidents.read(tmp_path)
    with pytest.raises(UsageError, match="knows no agent toy"):
        VERBS["diagnose"]([str(folder)])
    trees.write(folder / "replay.npz", 99, {})
    with pytest.raises(UsageError, match="format version 99"):
        incidents.read(folder)
    (folder / "replay.npz").write_bytes(b"cut short")
    with pytest.raises(UsageError, match="is damaged"):
        incidents.read(folder)
