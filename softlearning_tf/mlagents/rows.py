"""The columns of a batch, and how rows are cut into sequences. Imports no TensorFlow."""

import math
from collections.abc import Mapping

import numpy as np

from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.steps import Steps
from dreamer_tf.replay.bounds import REWARD, OutlierBounds
from softlearning_tf.algorithms.pool import NEXT_OBSERVATIONS, OBSERVATIONS, Arrays
from softlearning_tf.mlagents.groups import MATE

# float32 `[N, sum(branches)]`, where 1 means allowed; as bool, also among the `extras` of steps.
MASKS = "action_masks"
VALID = "valid"  # bool `[N]`. Other rows are the padding of a sequence.
MEMORIES, CRITIC_MEMORIES = "memories", "critic_memories"  # The vectors that went into each row.
DRAWS = "draws"  # PPO's continuous actions, before they are clipped and scaled.
LOG_PROBS = "log_probs"  # At acting time: one for each continuous action, then for each branch.
ENTROPIES = "entropies"
DEMO = "demo/"  # Before the keys of demonstrated rows.
RATE, CLONING_RATE = "rate", "cloning_rate"  # A batch with neither trains the reward modules.


def row_bytes(spec: Spec) -> int:
    """Returns the size of one agent's observations, in bytes."""
    return sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in spec.observations.values())


def bounded(batch: Mapping[str, np.ndarray], bounds: OutlierBounds) -> Arrays:
    """Returns the batch with the outliers among its observations and rewards bounded."""
    prefixes = OBSERVATIONS, NEXT_OBSERVATIONS, MATE, DEMO + OBSERVATIONS, DEMO + NEXT_OBSERVATIONS
    rewards = {"rewards": bounds.bounded(REWARD, batch["rewards"])} if "rewards" in batch else {}
    return bounds.apply(batch, *prefixes) | rewards


def masks_of(steps: Steps) -> Arrays:
    return {MASKS: masks.astype(np.float32)} if (masks := steps.extras[MASKS]).size else {}


def sequences(first: np.ndarray, last: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows `[P, length]` from each `first` on, and which of them are not padding.

    A sequence that passes its `last` row is padded with that one.
    """
    rows = first[:, None] + np.arange(length)
    return np.minimum(rows, last[:, None]), rows <= last[:, None]


def cut(starts: np.ndarray, count: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `sequences` that cover `count` rows, of trajectories that begin at `starts`."""
    ends = np.append(starts[1:], count)
    first = np.concatenate([np.arange(*edges, length) for edges in zip(starts, ends, strict=True)])
    return sequences(first, np.append(first[1:], count) - 1, length)


def without_padding(batch: Arrays) -> Arrays:
    """Replaces padding with real rows, for the modules that learn from single rows."""
    if VALID not in batch:
        return batch
    rows = np.resize(np.flatnonzero(batch[VALID]), len(batch[VALID]))
    return {key: values[rows] for key, values in batch.items() if key != VALID}
