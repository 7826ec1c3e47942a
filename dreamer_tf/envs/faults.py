"""What counts as an environment's fault, and how many of them a run bears."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from dreamer_tf.envs.sensors import height_axis
from dreamer_tf.errors import SimulatorError, Unrecoverable

_FLOAT32_MAX = np.finfo(np.float32).max
_STILL_FRAMES = 200  # So many equal frames from the start are taken for a broken renderer.


def flaw_in(values: Mapping[str, Any]) -> str | None:
    """Describes the first entry that float32, in which replay stores it, cannot hold."""
    for what, value in values.items():
        if isinstance(value, int | float) and abs(value) < 1e38:  # NumPy is slow on one number.
            continue
        entries = np.ravel(value)
        if entries.dtype.kind == "f" and not (good := np.abs(entries) <= _FLOAT32_MAX).all():
            entry = int(np.argmin(good))
            return f"{what} is not finite: entry {entry} is {entries[entry]}"
    return None


class FaultStreaks:
    """Counts the episodes in a row that each of `size` environments has spoilt.

    Args:
        limit: One more stops the run.
    """

    def __init__(self, size: int, limit: int, warn: Callable[[str], None]) -> None:
        self._counts, self._limit, self._warn = [0] * size, limit, warn

    def add(self, index: int, blame: str, consequence: str, crash: str | None = None) -> None:
        """`crash` is the traceback, which may be empty, if the simulator itself has failed."""
        self._counts[index] += 1
        if self._counts[index] > self._limit:
            message = (
                f"{blame} Stopped, since it has spoilt {self._counts[index]} episodes in a row "
                "(max_env_faults). Mend it, then resume."
            )
            if crash is None:
                raise Unrecoverable(message)
            raise SimulatorError(f"{message}\n{crash}".rstrip())
        self._warn(f"{blame} {consequence}")

    def end(self, index: int) -> None:
        self._counts[index] = 0


class FrameWatch:
    """Warns once of each image that never changes, and of an `image` of a single value."""

    def __init__(self, spaces: Mapping[str, gym.Space[Any]], warn: Callable[[str], None]) -> None:
        images = [key for key, space in spaces.items() if height_axis(space) is not None]
        self._still: dict[str, np.ndarray | None] = dict.fromkeys(images)  # Their first frames.
        self._may_be_blank, self._frames, self._warn = "image" in images, 0, warn

    def look(self, name: str, observation: Mapping[str, np.ndarray]) -> None:
        self._frames += 1
        if self._may_be_blank and observation["image"].min() == observation["image"].max():
            self._may_be_blank = False
            self._report("image", f"The {name} gave a blank frame.")
        for key, first in list(self._still.items()):
            if first is None:
                self._still[key] = observation[key].copy()
            elif not np.array_equal(first, observation[key]):
                del self._still[key]
            elif self._frames >= _STILL_FRAMES:
                self._report(key, f"The {name} gave the same {key} in {self._frames} frames.")

    def _report(self, key: str, finding: str) -> None:
        self._still.pop(key, None)
        self._warn(
            f"{finding} If the renderer is at fault, nothing can be learnt from it; try another "
            "MUJOCO_GL, such as osmesa, or another SDL_VIDEODRIVER."
        )
