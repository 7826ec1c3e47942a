"""An arena over a Gymnasium `VectorEnv`, with no Python for a copy unless its episode ends."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from dreamer_tf.envs.arena import Arena, KeepInfo, SeedFor
from dreamer_tf.envs.observations import flat_key
from dreamer_tf.envs.spaces import leaves
from dreamer_tf.envs.spec import MASK
from dreamer_tf.envs.steps import Info, Steps
from dreamer_tf.errors import UsageError


class VectorArena(Arena):
    """Gives the same rows in all three autoreset modes.

    A reset is the next first row and never a transition, and a last row holds the episode's true
    last observation. Only last rows have an `info`. The copies reset themselves, so a seed reaches
    them only when all begin together, and one whose episode is given up idles until that ends.

    Args:
        options: Those of an `Arena`.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any], role: str, **options: Any) -> None:
        super().__init__(role, env.num_envs, **options)
        if "autoreset_mode" not in env.metadata:
            raise UsageError(
                f"{type(env).__name__} does not say when it resets its copies. Set its "
                'metadata["autoreset_mode"] to a gymnasium.vector.AutoresetMode.'
            )
        self._env, self.metadata = env, env.metadata
        self._mode = AutoresetMode(env.metadata["autoreset_mode"])
        parts = {flat_key(p, s, None): (p, s) for p, s in leaves(env.single_observation_space)}
        self._paths = {key: path for key, (path, _) in parts.items()}
        self._describe({key: space for key, (_, space) in parts.items()}, env.single_action_space)
        # What the copies show now, whether that begins an episode, and whether one has just ended.
        self._seen: Any = None
        self._allowed = self._all_allowed = np.ones((self.size, sum(self.actions.counts)), bool)
        self._is_fresh = self._has_ended = np.zeros(self.size, bool)

    def begin(
        self, ids: Sequence[int] | np.ndarray, seed_for: SeedFor, most: int | None = None
    ) -> Steps:
        if len(ids := np.asarray(ids)) == self.size:
            self._seen, info = self._env.reset(seed=seed_for(0))
            self._allowed = self._masks(info)
            self._is_fresh, self._has_ended = np.ones(self.size, bool), np.zeros(self.size, bool)
        ids = ids[self._is_fresh[ids]][:most]
        return self._first_rows(ids, self._rows(self._seen, ids), mask=self._allowed[ids])

    def close(self) -> None:
        self._env.close()

    def _advance(self, ids: np.ndarray, actions: np.ndarray, keep: KeepInfo) -> Steps:
        sent = np.zeros((self.size, self.actions.size), actions.dtype)
        sent[ids] = actions
        seen, rewards, terminated, truncated, info = self._env.step(self.actions.in_units(sent))
        is_terminal = np.asarray(terminated, bool)
        ended = is_terminal | np.asarray(truncated, bool)
        self._seen, self._allowed = seen, self._masks(info)
        steps = Steps.of(
            ids,
            self._rows(seen, ids),
            action=actions,
            reward=np.asarray(rewards, float)[ids],
            discount=_given(info, "discount", 1.0 - is_terminal)[ids],
            is_last=ended[ids],
            is_terminal=is_terminal[ids],
            mask=self._allowed[ids],
        )
        if len(rows := np.flatnonzero(steps.is_last)):
            self._complete_last_rows(steps, rows, info, keep)
        self._is_fresh = self._has_ended if self._mode is AutoresetMode.NEXT_STEP else ended
        self._has_ended = ended
        if self._mode is AutoresetMode.DISABLED and ended.any():
            self._seen, info = self._env.reset(options={"reset_mask": ended})
            self._allowed = self._masks(info)
        return steps

    def _complete_last_rows(
        self, steps: Steps, rows: np.ndarray, info: Info, keep: KeepInfo
    ) -> None:
        ids = steps.id[rows]
        if self._mode is AutoresetMode.SAME_STEP:  # What they show is already the next episode.
            if "final_obs" not in info:
                raise UsageError(
                    f"{type(self._env).__name__} resets in the same step, but gives no "
                    'info["final_obs"], so the last observation of an episode is unknown.'
                )
            finals, info = info["final_obs"], info.get("final_info", {})
            for key, values in self._rows(finals, ids).items():
                steps.observation[key][rows] = values
            discounts = np.zeros(self.size)
            discounts[ids] = ~steps.is_terminal[rows]
            steps.discount[rows] = _given(info, "discount", discounts)[ids]
        steps.info = steps.info.copy()
        if info:
            steps.info[rows] = [keep(_info_of(info, id)) for id in ids.tolist()]

    def _rows(self, seen: Any, ids: np.ndarray) -> dict[str, np.ndarray]:
        """Copies these rows of a batch of observations, or of an array that holds each whole."""
        paths = self._paths.items()
        if isinstance(seen, np.ndarray) and seen.dtype == object:
            return {key: np.array([_at(path, x) for x in seen[ids]]) for key, path in paths}
        return {key: np.asarray(_at(path, seen)).take(ids, 0) for key, path in paths}

    def _masks(self, info: Info) -> np.ndarray:
        default = self._all_allowed
        if MASK in info and (shape := np.shape(info[MASK])) != default.shape:
            raise UsageError(f"The action masks have the shape {shape}, not {default.shape}.")
        return _given(info, MASK, default).astype(bool, copy=False)


def _at(path: Sequence[Any], tree: Any) -> Any:
    return functools.reduce(operator.getitem, path, tree)


def _given(info: Info, key: str, default: np.ndarray) -> np.ndarray:
    """Returns a vector `info`'s column, with the rows of `default` for copies that gave none."""
    if key not in info:
        return default
    return np.where(info.get(f"_{key}", True), np.transpose(info[key]), default.T).T


def _info_of(info: Info, id: int) -> Info:
    """Returns one copy's part of a vector `info`, in which `_key` says which copies gave `key`."""
    return {
        key: _info_of(x, id) if isinstance(x, Mapping) else x[id] if np.ndim(x) else x
        for key, x in info.items()
        if not str(key).startswith("_") and (f"_{key}" not in info or info[f"_{key}"][id])
    }
