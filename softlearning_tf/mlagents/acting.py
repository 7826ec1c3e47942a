"""Runs a policy for however many agents ask, with a few graphs."""

import functools
from collections.abc import Sequence

import numpy as np

from dreamer_tf.deploy.serving import Deterministic
from dreamer_tf.guard.acting import PolicyRunner
from dreamer_tf.guard.config import Mode
from softlearning_tf.mlagents.behavior import Entry
from softlearning_tf.mlagents.policy import MASKS, Policy


def stacked(entries: Sequence[Entry]) -> dict[str, np.ndarray]:
    """The observations, by their index."""
    columns = zip(*(entry.observations for entry in entries), strict=True)
    return {str(index): np.stack(column) for index, column in enumerate(columns)}


def masks_of(entries: Sequence[Entry]) -> dict[str, np.ndarray]:
    masks = np.array([entry.allowed for entry in entries], np.float32)
    return {MASKS: masks} if masks.size else {}


class Acting:
    """Agents are padded to a power of two."""

    def __init__(self, policy: Policy, deterministic: bool, mode: Mode = "guard") -> None:
        chosen = Deterministic(policy) if deterministic else policy
        self.runner_for = functools.cache(lambda size: PolicyRunner(chosen, size, mode=mode))

    def __call__(self, entries: Sequence[Entry], key: np.ndarray) -> np.ndarray:
        """Raises `Refused` if an action rests on a number that is not finite."""
        size = 1 << (len(entries) - 1).bit_length()
        padded = [*entries, *[entries[0]] * (size - len(entries))]
        rows = self.runner_for(size)(stacked(padded) | masks_of(padded), np.ones(size, bool), key)
        return rows[: len(entries)]
