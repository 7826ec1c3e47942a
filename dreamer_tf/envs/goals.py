"""Computes a goal-conditioned environment's rewards for other goals, for hindsight replay."""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import gymnasium as gym
import numpy as np

from dreamer_tf.errors import UsageError

INFO = "step/info"  # The key of a step's `encoded_info`, which no observation's field can have.
_LARGEST_KEPT = 256  # Entries of an array in `info`. A larger one is likely an image.


class Goals(NamedTuple):
    """Goals to score, `[N, ...]` each, with the steps' encoded `infos`, which may be empty."""

    achieved: np.ndarray
    desired: np.ndarray
    infos: np.ndarray


# Rewards `[N]`, and whether each would have ended the episode, if the environment says.
Scores = tuple[np.ndarray, np.ndarray | None]
ScoreGoals = Callable[[Goals], Scores]


def encoded_info(info: Mapping[str, Any]) -> bytes:
    """Encodes a step's `info` as JSON. Anything but numbers, text and small arrays becomes null."""

    def plain(value: Any) -> Any:
        is_small = isinstance(value, np.ndarray | np.generic) and value.size <= _LARGEST_KEPT
        return value.tolist() if is_small else None

    return json.dumps(dict(info), default=plain, skipkeys=True, separators=(",", ":")).encode()


def scores_of(env: gym.Env[Any, Any], goals: Goals) -> Scores:
    """Calls the environment's `compute_reward`, and its `compute_terminated` if it has one."""
    if not env.has_wrapper_attr("compute_reward"):
        raise UsageError("Hindsight needs an environment that has compute_reward.")
    achieved, desired, _ = goals
    reward = env.get_wrapper_attr("compute_reward")
    try:
        rewards = np.asarray(reward(achieved, desired, _Unread()), np.float32)
    except _InfoIsRead:
        rewards = np.asarray(_row_by_row(reward, goals), np.float32)
    if rewards.size != len(achieved):
        raise UsageError(
            f"For goals of the shape {achieved.shape}, compute_reward should give one reward for "
            f"each row, but gives {rewards.shape}."
        )
    if not np.isfinite(rewards).all():
        row = np.argmin(np.isfinite(rewards))
        raise UsageError(
            f"compute_reward gives {rewards.flat[row]} for the achieved goal "
            f"{achieved[row].tolist()} and the desired one {desired[row].tolist()}."
        )
    if not env.has_wrapper_attr("compute_terminated"):
        return rewards.ravel(), None
    is_over = env.get_wrapper_attr("compute_terminated")  # It need not take a batch.
    try:
        ends = [is_over(*pair, _Unread()) for pair in zip(achieved, desired, strict=True)]
    except _InfoIsRead:
        ends = _row_by_row(is_over, goals)
    return rewards.ravel(), np.array(ends, bool).ravel()


def _row_by_row(function: Callable[..., Any], goals: Goals) -> list[Any]:
    """Calls `function` as `step` does, with each row's own `info`."""

    def with_arrays(node: dict[str, Any]) -> dict[str, Any]:
        for key, value in node.items():
            with contextlib.suppress(ValueError):  # A ragged list stays a list.
                node[key] = np.array(value) if isinstance(value, list) else value
        return node

    try:
        return [
            function(achieved, desired, json.loads(info or "{}", object_hook=with_arrays))
            for achieved, desired, info in zip(*goals, strict=True)
        ]
    except KeyError as key:
        raise UsageError(
            f"The environment needs info[{key}] to score a goal, but a stored step lacks it. Only "
            "episodes that a run has collected with hindsight keep their info."
        ) from None


class _InfoIsRead(Exception):
    pass


class _Unread:
    """A placeholder for `info` that raises if it is used. Without `info`, calls can be batched."""

    def _is_used(self, *_: Any) -> NoReturn:
        raise _InfoIsRead

    __getattribute__ = __getitem__ = __setitem__ = __iter__ = __len__ = _is_used
