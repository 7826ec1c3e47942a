"""Finds an environment's action mask, in whichever of three forms it is given."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spaces import at, leaves
from dreamer_tf.envs.spec import MASK
from dreamer_tf.envs.steps import Info
from dreamer_tf.errors import UsageError

METHOD = "action_masks"


class MaskSource:
    """Takes the mask from `info`, or else an `action_mask` observation, or else `action_masks()`.

    Args:
        name: The task's, for messages.
        method: The environment's `action_masks` method, if it has one.
        first_info: Resets the environment and returns its `info`, to see whether that holds a
            mask. With None, any task with discrete actions counts as having one.

    Attributes:
        choices: The length of a flat mask, or 0 if the task has none.
    """

    def __init__(
        self,
        name: str,
        observations: gym.Space[Any],
        actions: Actions,
        method: Callable[[], Any] | None,
        first_info: Callable[[], Info] | None,
    ) -> None:
        self._name, self._actions, self._method = name, actions, method
        paths = (path[: path.index(MASK) + 1] for path, _ in leaves(observations) if MASK in path)
        self._path = next(paths, None)
        if self._path:
            self._require_branches(f"the observation {MASK}", "removes that key")
        if method:
            self._require_branches(f"the method {METHOD}()", f"sets {METHOD} = None")
        has_mask = actions.counts and (
            self._path or method or not first_info or (first_info() or {}).get(MASK) is not None
        )
        self.choices = sum(actions.counts) if has_mask else 0

    def given(self, observation: Any, info: Info, is_terminal: bool = False) -> Any:
        """Returns the mask as the environment gives it, or None if it forbids nothing."""
        if info and info.get(MASK) is not None:
            if not self.choices:
                self._require_branches(f'info["{MASK}"]', "removes that key")
                raise UsageError(
                    f'{self._name} gave info["{MASK}"], but none at its first reset, so the agent '
                    "was built without a mask. Give one at every reset too."
                )
            return info[MASK]
        if self._path:
            return at(observation, self._path)
        # No action follows a terminal state, and the method may have no answer there.
        return self._method() if self._method and not is_terminal else None

    def _require_branches(self, form: str, hiding: str) -> None:
        if not self._actions.counts:
            raise UsageError(
                f"{self._name} offers an action mask as {form}, but has no discrete actions. Hide "
                f"the mask with a wrapper that {hiding}."
            )
