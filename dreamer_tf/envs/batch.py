"""Turns a vector environment's steps into episodes, with no Python loop over its copies."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.adapters.vector import AnyVector
from dreamer_tf.envs.masks import MaskSource
from dreamer_tf.envs.observations import FlatObservations
from dreamer_tf.envs.spec import MASK
from dreamer_tf.envs.steps import Info, Steps, has_any, scalars_of
from dreamer_tf.envs.wrappers import require_discount, seed_globals
from dreamer_tf.errors import UsageError

NUM_ENVS = "batched_copies"  # In `metadata`, and only in that of a `Batch`.

Observation = dict[str, np.ndarray]


class Batch(gym.Wrapper[Any, Any, Any, Any]):
    """Gives the same rows in all three autoreset modes, through `begin` and `advance`.

    A reset is the next episode's first row, never a transition, and a last row holds the true last
    observation. Only last rows have an `info`. The copies reset themselves, so they are seeded only
    when all begin together. A copy whose episode we cut short is ignored until that episode ends.

    Args:
        env: The wrapper that closes `vector`.
        limit: Steps after which an episode is cut off.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        vector: AnyVector,
        flat: FlatObservations,
        masks: MaskSource,
        actions: Actions,
        limit: int,
    ) -> None:
        super().__init__(env)
        self._vector, self._flat, self._masks, self._actions = vector, flat, masks, actions
        self._size, self._limit, self.observation_space = vector.num_envs, limit, flat.space
        self.metadata = {**env.metadata, **flat.metadata, NUM_ENVS: self._size}

    def begin(self, ids: np.ndarray, seed: int | None, most: int | None) -> tuple[Any, Observation]:
        """Returns up to `most` of these idle copies that are at a start, and their observations.

        With a `seed`, all copies are reset.
        """
        if seed is not None:
            seed_globals(seed)
            self._seen = self._observed(*self._vector.reset(seed=seed))
            self._times = np.zeros(self._size, int)  # Steps of each copy's episode.
            self._has_ended = np.zeros(self._size, bool)
        ids = ids[self._times[ids] == 0][:most]
        return ids, {key: x.take(ids, 0) for key, x in self._seen.items()}

    def advance(self, ids: np.ndarray, actions: np.ndarray) -> Steps:
        """Steps all copies, and returns the rows of `ids`. The others take any allowed action."""
        sent = actions
        if len(ids) < self._size:
            sent = np.zeros((self._size, self._actions.size), actions.dtype)
            sent[:, self._actions.continuous :] = self._seen.get(MASK, 0)
            sent[ids] = actions
        seen, rewards, terminated, truncated, info = self._vector.step(self._actions.in_units(sent))
        self._seen, mode = self._observed(seen, info), self._vector.mode
        is_terminal = np.reshape(terminated, self._size).astype(bool)
        has_ended = is_terminal | np.reshape(truncated, self._size).astype(bool)
        self._times += 1
        if mode is AutoresetMode.NEXT_STEP:  # Those that had ended have only been reset.
            self._times[self._has_ended], self._has_ended = 0, has_ended
        is_cut = (self._times >= self._limit) & ~has_ended
        steps = Steps.of(
            ids,
            {key: x.take(ids, 0) for key, x in self._seen.items()},
            action=actions,
            reward=np.reshape(rewards, self._size)[ids].astype(float),
            discount=_given(info, "discount", 1.0 - is_terminal)[ids],
            is_last=(has_ended | is_cut)[ids],
            is_terminal=is_terminal[ids],
        )
        if info:
            steps.info, rows = steps.info.copy(), np.flatnonzero(steps.is_last)
            steps.info[rows] = [scalars_of(_info_of(info, id)) for id in ids[rows].tolist()]
        if mode is AutoresetMode.SAME_STEP:  # What they show is already the next episode.
            self._times[has_ended] = 0
            if len(rows := np.flatnonzero(has_ended[ids])):
                self._add_finals(steps, rows, info)
        for discount in steps.discount[(steps.discount < 0) | (steps.discount > 1)]:
            require_discount(discount)
        if self._vector.resets_some:
            self._reset(is_cut | (has_ended & (mode is AutoresetMode.DISABLED)))
        return steps

    def _reset(self, is_due: np.ndarray) -> None:
        if has_any(is_due):
            fresh = self._observed(*self._vector.reset(options={"reset_mask": is_due}))
            if MASK in fresh:  # The others have given none this time.
                fresh[MASK] = np.where(is_due[:, None], fresh[MASK], self._seen[MASK])
            self._seen, self._times[is_due] = fresh, 0

    def _observed(self, observation: Any, info: Info) -> Observation:
        seen = self._flat(observation, rows=(self._size,))
        given = self._masks.given(observation, info)
        if not self._masks.choices:
            return seen
        if isinstance(given, list) or getattr(given, "dtype", None) == np.dtype(object):
            return seen | {MASK: np.stack([self._actions.flat_mask(each) for each in given])}
        masks = self._actions.flat_mask(given, (self._size,))
        return seen | {MASK: np.where(np.reshape(info.get(f"_{MASK}", True), (-1, 1)), masks, 1)}

    def _add_finals(self, steps: Steps, rows: np.ndarray, info: Info) -> None:
        """Gives these rows their true last observation, mask, discount and `info`."""
        if "final_obs" not in info:
            raise UsageError(
                'The vector environment resets in the same step, but gives no info["final_obs"], '
                "so the last observation of an episode is unknown."
            )
        for row, id in zip(rows.tolist(), steps.id[rows].tolist(), strict=True):
            finals = _info_of(info, id)
            observation, own = finals["final_obs"], finals.get("final_info", {})
            seen = self._flat(observation)
            if self._masks.choices:  # A method would answer for the next episode.
                seen[MASK] = self._actions.flat_mask(self._masks.given(observation, own, True))
            for key, values in seen.items():
                steps.observation[key][row] = values
            steps.discount[row] = own.get("discount", not steps.is_terminal[row])
            steps.info[row] = scalars_of(own)


def _given(info: Info, key: str, default: np.ndarray) -> np.ndarray:
    """Returns a vector `info`'s column, with the entries of `default` for copies that gave none."""
    return np.where(info.get(f"_{key}", True), info[key], default) if key in info else default


def _info_of(info: Info, id: int) -> Info:
    """Returns one copy's part of a vector `info`, in which `_key` says which copies gave `key`."""
    return {
        key: _info_of(x, id) if isinstance(x, Mapping) else x[id] if np.ndim(x) else x
        for key, x in info.items()
        if not str(key).startswith("_") and (f"_{key}" not in info or info[f"_{key}"][id])
    }
