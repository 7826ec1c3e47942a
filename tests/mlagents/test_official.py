"""Returns, losses and gradients against those that Unity's own trainer gave."""

import numpy as np
import pytest
import yaml

from dreamer_tf.engine.collector import Trajectory
from dreamer_tf.envs.arena import AgentId
from dreamer_tf.guard.update.learner import Learner
from softlearning_tf.mlagents import demos
from softlearning_tf.mlagents.behavior import Behavior, Entry, ObservationSpec
from softlearning_tf.mlagents.groups import Groups
from softlearning_tf.mlagents.policy import SPAN
from softlearning_tf.mlagents.rows import DEMO, VALID, cut
from tests.data.mlagents import cases
from tests.mlagents.support import trainer_for
from tests.support import ROOT, ConstantNoise, relative_error

TOLERANCE = 1e-5


def trajectories(case, behavior):
    """Mates come from `Groups`, which gets each step's reports as one message."""
    kind, ending = case["settings"]["trainer_type"], case["ending"]
    has_memory, groups = "memory" in case["settings"]["network_settings"], Groups()

    def entry(who, time, done=False):
        own, group = cases.rewards(who, time - 1) if time else (0, 0)
        allowed = cases.decision(who, time, case["actions"])[3]
        seen, is_cut = cases.observations(who, time), done and ending == "time limit"
        return Entry(0, seen, own + group, done, is_cut, allowed, group, group=kind == "poca")

    def seat(who):
        return AgentId(0, "A", ("A?team=0", who))

    part = Trajectory(seat("agent"), 0, [entry("agent", 0)])
    for time in range(total := sum(cases.LENGTHS)):
        members = [*cases.mates(time, ending), ("agent", time + 1 == total)]
        for who, _ in members:
            draws, choices, log_probs, _, memory = cases.decision(who, time, case["actions"])
            action = behavior.flat_action(draws if kind == "sac" else draws / SPAN, choices)
            groups.note(seat(who), entry(who, time), action)
        reports = groups.with_mates([(seat(who), entry(who, time + 1, x)) for who, x in members])
        part.steps.append(reports[-1][1])
        part.actions.append(action)
        own = [] if kind == "sac" else [draws, log_probs]
        part.extras.append(np.hstack([[0], memory[: 6 * has_memory], *own], dtype="f"))
        if time + 1 in np.cumsum(cases.LENGTHS):
            yield part
            part = Trajectory(part.seat, 0, part.steps[-1:])


@pytest.mark.parametrize("name", cases.CASES)
def test_a_case_gives_the_originals_figures(name, tmp_path, monkeypatch):
    case, expected = cases.CASES[name], dict(np.load(ROOT / f"tests/data/mlagents/{name}.npz"))
    monkeypatch.setattr(demos, "files_in", lambda _: [])
    monkeypatch.setattr(demos, "load", lambda *_: {})
    (config := tmp_path / "a.yaml").write_text(
        yaml.safe_dump({"behaviors": {"A": case["settings"]}})
    )
    sensors = (
        ObservationSpec(shape, is_goal=i == cases.GOAL) for i, shape in enumerate(cases.SHAPES)
    )
    trainer = trainer_for(config, "A", Behavior(tuple(sensors), *case["actions"]))
    learner = Learner(trainer.agent, 0, eager=True, noise=ConstantNoise)
    for key, weight in learner.weights.items():
        if not any(part in key for part in ("statistics", "temperature", "largest_group")):
            weight.assign(cases.weight(key, tuple(weight.shape)))
    if curiosity := trainer.agent.signals.learnt.get("curiosity"):
        curiosity.optimizer.restore(curiosity.optimizer.state() | {"count": 1})
    trainer._appraise.runner.compiled._eager = True

    for trajectory in trajectories(case, trainer.behavior):
        trainer.take(trajectory)
    if trainer.config.trainer_type == "sac":
        rows, valid = cut(np.array([0, 6]), 9, trainer.config.network_settings.sequence_length)
        batch = trainer.schedule.pool.take(rows.ravel()) | {VALID: valid.ravel()}
        found = {"rewards": trainer.agent.signals.rewards(batch).numpy()}
        batch |= trainer.updates.rate()
        del expected["Losses/Policy Loss"]  # It differs on purpose.
    else:
        batch = trainer.schedule._joined() | trainer.schedule._scalars()
        found = batch | {"rewards": batch["signal_rewards"]}
    found = {key: found[key][batch[VALID]] for key in expected.keys() & found.keys()}
    found |= learner.update(batch)
    optimizer = trainer.agent.optimizers[0]
    for key, moment in optimizer.state().items():  # After one step, a tenth of the gradient.
        found[key.removeprefix("moment1/")] = 10 * moment * max(1, learner.vitals[0, 0] / 100)
    if curiosity:
        rows = {key: values for key, values in batch.items() if key != "rate"}
        found |= learner.update(rows | {DEMO + k: v for k, v in rows.items() if "next" not in k})
        del expected["Policy/GAIL Grad Mag Loss"]  # It differs on purpose.

    # The original logs each coefficient after its step, and we before.
    expected = {key: values for key, values in expected.items() if "Coeff" not in key}
    gradients = [key for key in expected if key.endswith(("/bias", "/value"))]
    assert len(gradients) > 10
    for source in (found, expected):  # Together, since a key's bias has a gradient of 0.
        source["gradients"] = np.hstack([source.pop(key) for key in gradients])
    errors = {key: relative_error(found[key], values) for key, values in expected.items()}
    assert {key: error for key, error in errors.items() if not error < TOLERANCE} == {}
