"""Returns, losses and gradients against those that Unity's own trainer gave."""

import numpy as np
import pytest
import yaml

from dreamer_tf.envs.steps import Steps, Trajectory
from dreamer_tf.guard.update.learner import Learner
from softlearning_tf.mlagents import demos
from softlearning_tf.mlagents.games import sensor
from softlearning_tf.mlagents.groups import GROUP, GROUP_REWARD, Groups
from softlearning_tf.mlagents.policy import SPAN
from softlearning_tf.mlagents.rows import DEMO, VALID, cut
from softlearning_tf.mlagents.trainer import DECISION
from tests.data.mlagents import cases
from tests.mlagents.support import described, flat_action, row, trainer_for
from tests.support import ROOT, ConstantNoise, relative_error

TOLERANCE = 1e-5


def trajectories(case, trainer):
    """Mates come from `Groups`, which gets each step's reports as one message."""
    kind, ending, spec = case["settings"]["trainer_type"], case["ending"], trainer.spec
    groups, ids = Groups(), {}

    def decision(who, time):
        draws, choices, log_probs, _, memory = cases.decision(who, time, case["actions"])
        action = flat_action(spec, draws if kind == "sac" else draws / SPAN, choices)
        noted = [0], memory[: trainer.agent.policy.memory_size], draws, log_probs
        return action, np.hstack([action, *noted[: 2 if kind == "sac" else 4]], dtype="f")

    def report(who, time, done=False):
        own, group = map(float, cases.rewards(who, time - 1) if time else (0, 0))
        action, decided = decision(who, max(0, time - 1))
        return row(
            spec,
            cases.observations(who, time),
            ids.setdefault(who, len(ids)),
            extras={GROUP: kind == "poca", GROUP_REWARD: group, DECISION: decided},
            action=action,
            reward=own + group,
            is_last=done,
            is_terminal=done and ending != "time limit",
            mask=cases.decision(who, time, case["actions"])[3],
        )

    rows = [report("agent", 0)]
    for time in range(total := sum(cases.LENGTHS)):
        members = [*cases.mates(time, ending), ("agent", time + 1 == total)]
        for who, _ in members:
            groups.note(report(who, time), decision(who, time)[0][None])
        message = Steps.concatenate([report(who, time + 1, done) for who, done in members])
        rows.append(groups.with_mates(message)[-1:])
        if time + 1 in np.cumsum(cases.LENGTHS):
            yield Trajectory(0, 0, Steps.concatenate(rows), 0.0, time + 1)
            rows = rows[-1:]


@pytest.mark.parametrize("name", cases.CASES)
def test_a_case_gives_the_originals_figures(name, tmp_path, monkeypatch):
    case, expected = cases.CASES[name], dict(np.load(ROOT / f"tests/data/mlagents/{name}.npz"))
    monkeypatch.setattr(demos, "files_in", lambda _: [])
    monkeypatch.setattr(demos, "load", lambda *_, **__: {})
    (config := tmp_path / "a.yaml").write_text(
        yaml.safe_dump({"behaviors": {"A": case["settings"]}})
    )
    sensors = (sensor(shape, is_goal=i == cases.GOAL) for i, shape in enumerate(cases.SHAPES))
    trainer = trainer_for(config, "A", described(tuple(sensors), *case["actions"]))
    learner = Learner(trainer.agent, 0, eager=True, noise=ConstantNoise)
    for key, weight in learner.weights.items():
        if not any(part in key for part in ("statistics", "temperature", "largest_group")):
            weight.assign(cases.weight(key, tuple(weight.shape)))
    if curiosity := trainer.agent.signals.learnt.get("curiosity"):
        curiosity.optimizer.restore(curiosity.optimizer.state() | {"count": 1})
    trainer._estimator.runner.compiled._eager = True

    for trajectory in trajectories(case, trainer):
        trainer.take(trajectory)
    if trainer.config.trainer_type == "sac":
        rows, valid = cut(np.array([0, 6]), 9, trainer.config.network_settings.sequence_length)
        batch = trainer.pool.take(rows.ravel()) | {VALID: valid.ravel()}
        found = {"rewards": trainer.agent.signals.rewards(batch).numpy()}
        batch |= trainer.rate()
        del expected["Losses/Policy Loss"]  # It differs on purpose.
    else:
        batch = trainer.joined() | trainer.scalars()
        found = batch | {"rewards": batch["signal_rewards"]}
    found = {key: found[key][batch[VALID]] for key in expected.keys() & found.keys()}
    found |= learner.update(batch)
    optimizer = trainer.agent.optimizers[0]
    for key, moment in optimizer.state().items():  # After one step, a tenth of the gradient.
        found[key.removeprefix("moment1/")] = (
            10 * moment * max(1, learner.norms_and_scales[0, 0] / 100)
        )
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
