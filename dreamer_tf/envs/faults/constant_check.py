"""Notices rewards and observations that never change."""

from collections.abc import Collection

import numpy as np

from dreamer_tf.envs.faults.finite_check import REWARD, Readings
from dreamer_tf.symptoms import Symptom, Symptoms

_LEAST_STEPS = 200
_PATIENCE = 5000  # Steps for which a reward may merely be sparse.


class ConstantCheck:
    """Compares each reading with its first value, until it differs.

    One constant vector among others is common, so only an image counts by itself.

    Args:
        images: The names of the readings that are images.
    """

    def __init__(self, images: Collection[str]) -> None:
        self._images = images
        self._constant: dict[str, np.ndarray] = {}
        self._varied: set[str] = set()
        self._steps = 0

    def look(self, readings: Readings, is_terminal: bool = False) -> None:
        self._steps += 1
        for name in readings.keys() - self._varied:
            first = self._constant.setdefault(name, readings[name])
            # A constant reward still teaches to put off, or to seek, an episode's end.
            teaches = name == REWARD and is_terminal and first
            if teaches or not np.array_equal(first, readings[name]):
                self._varied.add(name)
                del self._constant[name]

    def symptoms(self, is_final: bool) -> Symptoms:
        found: Symptoms = {"constant_reward": None} if REWARD in self._varied else {}
        if self._steps < _LEAST_STEPS:
            return found
        if REWARD in self._constant and (is_final or self._steps >= _PATIENCE):
            found["constant_reward"] = Symptom(
                f"The reward was {self._constant[REWARD]:g} at each of {self._steps} steps.",
                "Check that the environment ever pays. If its reward is sparse, add one that "
                "guides towards the goal.",
            )
        still = [name for name in list(self._constant) if name != REWARD]
        found["constant_observation"] = None
        if images := [name for name in still if name in self._images]:
            blank = "was blank" if not np.ptp(self._constant[images[0]]) else "was the same frame"
            found["constant_observation"] = Symptom(
                f"At each of {self._steps} steps, {images[0]} {blank}.",
                "Check the renderer: try another MUJOCO_GL, such as osmesa, or another "
                "SDL_VIDEODRIVER.",
            )
        elif still and self._varied <= {REWARD}:
            found["constant_observation"] = Symptom(
                f"At each of {self._steps} steps, {' and '.join(still)} had the same value.",
                "Check that `step` returns the environment's new state.",
            )
        return found
