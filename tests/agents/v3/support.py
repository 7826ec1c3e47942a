"""A tiny DreamerV3, and batches for it."""

import itertools

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from dreamer_tf.agents.dreamer.v3.agent import DreamerV3
from dreamer_tf.agents.dreamer.v3.config import DreamerV3Config
from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.guard.update.program import Refused
from dreamer_tf.numerics import runtime
from dreamer_tf.numerics.replicas import Replicas
from tests.faults import PLACES, stored
from tests.own_envs import floats, pixels

TINY = {
    "deter_size": 16, "blocks": 4, "hidden_size": 5, "stoch_size": 3, "classes": 4, "num_units": 6,
    "mlp_layers": 1, "cnn_depth": 4, "horizon": 2, "warmup": 0, "model_lr": 1e-2,
}  # fmt: skip
STATE = Spec.from_gym({"speed": floats(3)}, floats(2))
EVERYTHING = Spec.from_gym(
    {"eye": pixels(32, 16, 2), "gear": Discrete(3), "speed": floats(3)},
    Box(-1, 1, (2,)),
    sides=(32, 16),
)


def learner_for(spaces=STATE, precision="32", devices=1, options=None, **settings):
    runtime.set_precision(precision)
    replicas = Replicas([f"CPU:{index}" for index in range(devices)])
    with replicas.scope():
        agent = DreamerV3(DreamerV3Config(**TINY | settings), spaces)
    return Learner(agent, seed=0, replicas=replicas, **options or {})


def shaken(learner):
    """With no weight at zero or one, so that each matters. The outer bins stay unlikely."""
    rng, weights = np.random.default_rng(1), learner.state()["weights"]
    weights = {name: w + 0.3 * rng.normal(size=w.shape) for name, w in weights.items()}
    for head in ("reward", "value", "slow_value"):
        weights[f"{head}/hout/bias"] -= 0.7 * np.abs(np.arange(-127, 128))
    weights["return_range/running/bounds"] = np.array([-1.0, 2.0])
    learner.load_weights(weights)
    return learner


def refusals(injector, batch):
    """Requires that every fault is refused and changes nothing. Returns their number.

    It is `check_matrix` without the diagnoses, which take most of its time.
    """
    injector.clear()
    learner, cases = injector.learner, 0
    before = stored(learner)
    for module, place, value in itertools.product(injector.names, PLACES, (np.nan, np.inf)):
        if injector.inject(module, place, value):
            with pytest.raises(Refused):
                learner.update(batch)
            injector.undo()
            cases += 1
    assert stored(learner) == before
    learner.update(batch)
    return cases


def batch_for(spaces=STATE, rows=2, length=4):
    """The first sequence ends for real in its second row, and the others by a time limit."""
    rng, shape = np.random.default_rng(0), (rows, length)
    batch = {}
    for key, sensor in spaces.observations.items():
        full = (*shape, *sensor.prepared_shape)
        if sensor.kind == "numbers":
            batch[key] = rng.normal(0, 30, full).astype("f")
        else:
            batch[key] = rng.integers(0, 3, full).astype("f" if sensor.counts else "B") * (
                1 if sensor.counts else 120
            )
    times = np.broadcast_to(np.arange(length), shape)
    actions = spaces.actions.random(rows * length, rng) * (1 if spaces.actions.discrete else 2)
    context = [rng.uniform(-1, 1, (rows, TINY["deter_size"])), rng.integers(1, 5, (rows, 3))]
    return batch | {
        "action": actions.reshape(*shape, -1),
        "reward": rng.normal(0, 3, shape).astype("f"),
        "discount": ((times != 1) | (np.arange(rows)[:, None] > 0)).astype("f"),
        "is_first": times == 2,
        "is_last": times == 1,
        "replay/context": np.concatenate(context, axis=1).astype("f"),
    }
