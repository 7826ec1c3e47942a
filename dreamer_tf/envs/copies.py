"""The copies of an environment must be separate objects, and must all behave alike."""

import threading
import weakref
from typing import Any

import gymnasium as gym

from dreamer_tf.envs.adapters.foreign import layers
from dreamer_tf.errors import UsageError

# The open copies of this process, by the id of their innermost environment.
_OPEN = weakref.WeakValueDictionary[int, "SeparateCopy"]()
_LOCK = threading.Lock()

# The attributes in which the normalising wrappers of Gymnasium and the old Gym keep their averages.
_STATISTICS = {
    "obs_rms": (
        "so evaluations and exports would see other observations than training",
        "Remove it, since the agents scale observations themselves (ML-Agents with normalize: "
        "true, a softlearning variant with rescale_observation_range)",
    ),
    "return_rms": (
        "so scores would not be the environment's own, and would differ from copy to copy",
        "Remove it, or scale the rewards by a fixed number",
    ),
}


class SeparateCopy(gym.Wrapper[Any, Any, Any, Any]):
    """Refuses an environment that another copy holds, under any wrappers, until that is closed."""

    def __init__(self, env: gym.Env[Any, Any], name: str) -> None:
        super().__init__(env)
        self._id = id(layers(env)[-1])
        with _LOCK:
            if _OPEN.setdefault(self._id, self) is not self:
                raise UsageError(
                    f"{name} returned an environment that is already open, so the episodes of its "
                    "copies, in training or in evaluation, would mix. Create the environment "
                    "inside the function, so that each call returns a new object."
                )

    def close(self) -> None:
        with _LOCK:  # First, since a simulator that has crashed may fail to close.
            if _OPEN.get(self._id) is self:
                del _OPEN[self._id]
        super().close()


def require_fixed_statistics(env: gym.Env[Any, Any], name: str) -> None:
    """Refuses a wrapper whose running statistics are not frozen. No run stores or exports them."""
    for layer in layers(env):
        own = getattr(layer, "__dict__", {})
        for attribute, (harm, remedy) in _STATISTICS.items():
            if own.get(attribute) is not None and own.get("_update_running_mean", True):
                can_freeze = "_update_running_mean" in own  # The old Gym's cannot.
                freeze = " Or freeze it, with update_running_mean = False." if can_freeze else ""
                raise UsageError(
                    f"{type(layer).__name__} in {name} keeps running statistics, {harm}. "
                    f"{remedy}.{freeze}"
                )
