"""Finds observations and rewards that are not finite, or that never change."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from dreamer_tf.envs.steps import Steps, grown, has_any
from dreamer_tf.symptoms import Symptom, Symptoms

_MOST_MENDED = 3  # Steps in a row for which the last finite observation may be reused.
_REWARD, _DISCOUNT, _OBSERVATION = "the reward", "the discount", "the observation {}"
_FLOAT32_MAX = np.finfo(np.float32).max
_LEAST_STEPS = 200  # Before values count as constant.
_SPARSE_STEPS = 5000  # For this many steps of each copy, a reward may just be sparse.


def flaw_in(values: Mapping[str, Any]) -> str | None:
    """Describes the first entry that is not finite in float32, which replay stores."""
    for what, value in values.items():
        entries = np.ravel(value)
        if entries.dtype.kind == "f" and not (good := np.abs(entries) <= _FLOAT32_MAX).all():
            entry = int(np.argmin(good))
            return f"{what} is not finite: entry {entry} is {entries[entry]}"
    return None


def flawed_rows(columns: Iterable[np.ndarray]) -> list[int]:
    """Returns the rows of arrays `[N, ...]` in which `flaw_in` would find something."""
    rows: set[int] = set()
    for column in columns:
        if column.dtype.kind == "f" and not _norm(column) < 1e38:  # One call checks the usual case.
            is_finite = (np.abs(column) <= _FLOAT32_MAX).reshape(len(column), -1).all(axis=1)
            rows.update(np.flatnonzero(~is_finite).tolist())
    return sorted(rows)


def _norm(values: np.ndarray) -> float:
    if values.size <= 32:  # NumPy is slow on a few numbers.
        return math.hypot(*values.ravel().tolist())
    return math.sqrt(np.vdot(values, values))


class Fault(NamedTuple):
    """A row with a value that is not finite.

    Attributes:
        outcome: `cut` keeps the episode's earlier steps, and `dropped` has none to keep. With
            `mended`, an evaluation goes on from the last finite observation; with `ended` it stops.
    """

    row: int
    flaw: str
    outcome: Literal["cut", "dropped", "mended", "ended"]
    has_reward: bool

    @property
    def consequence(self) -> str:
        if self.outcome == "mended" and not self.has_reward:
            return "The episode goes on, but has no score."
        return {
            "cut": "The episode is cut before that step, and has no score.",
            "dropped": "The episode is dropped.",
            "mended": "The episode goes on, and reuses the last finite observation.",
            "ended": "The episode ends there, and has no score.",
        }[self.outcome]


class FiniteCheck:
    """Decides what happens to an episode after a value that is not finite.

    Args:
        is_scored: Whether episodes are played for their score, so that they should go on.
        mends: Whether the policy may then act on the last finite observation instead.
        has_rewards: Whether the rewards are used, and so checked.
        label: The format of an observation's name in messages.
    """

    def __init__(
        self,
        is_scored: bool = False,
        mends: bool = True,
        has_rewards: bool = True,
        label: str = _OBSERVATION,
    ) -> None:
        self._is_scored, self._most_mended = is_scored, _MOST_MENDED * mends
        self._label, self._has_rewards = label, has_rewards
        # If scored, by id: the last finite values, and how many steps have reused them.
        self._finite: dict[str, np.ndarray] = {}
        self._mended = np.zeros(0, int)

    def __call__(self, steps: Steps) -> tuple[Steps, list[Fault]]:
        """Returns the steps, with bad rows lost or repaired, and the faults. No row may be lost."""
        others = {_REWARD: steps.reward} if self._has_rewards else {}
        others[_DISCOUNT] = steps.discount
        rows = flawed_rows([*steps.observation.values(), *others.values()])
        if not (rows or self._is_scored):
            return steps, []
        readings = {self._label.format(key): x for key, x in steps.observation.items()} | others
        if self._is_scored:
            self._remember(steps.id, readings, rows)
        if not rows:
            return steps, []
        steps = steps[np.arange(len(steps))]  # A copy, which may be written into.
        return steps, [
            self._answer(steps, row, {k: x[row] for k, x in readings.items()}) for row in rows
        ]

    def _remember(self, ids: np.ndarray, readings: dict[str, Any], flawed: list[int]) -> None:
        self._mended = grown(self._mended, ids.max(initial=0) + 1)
        good = np.delete(np.arange(len(ids)), flawed) if flawed else slice(None)
        self._mended[ids[good]] = 0
        for name, values in readings.items():
            table = self._finite.get(name, values[:0])
            table = table.astype(np.promote_types(table.dtype, values.dtype), copy=False)
            self._finite[name] = table = grown(table, len(self._mended))
            table[ids[good]] = values[good]

    def _answer(self, steps: Steps, row: int, readings: dict[str, Any]) -> Fault:
        flaw, id = str(flaw_in(readings)), steps.id[row]
        steps.is_flawed[row] = True
        if steps.is_first[row] or not self._is_scored:
            steps.is_lost[row] = True
            return Fault(row, flaw, "dropped" if steps.is_first[row] else "cut", False)
        mendable = {self._label.format(key): x for key, x in steps.observation.items()}
        mendable[_DISCOUNT] = steps.discount
        names = [name for name in mendable if flaw_in({name: readings[name]})]
        for name in names:
            mendable[name][row] = self._finite[name][id]
        self._mended[id] += bool(names)
        if self._mended[id] > self._most_mended and not steps.is_last[row]:
            steps.is_last[row], steps.reward[row] = True, math.nan
            return Fault(row, flaw, "ended", False)
        return Fault(row, flaw, "mended", math.isfinite(readings.get(_REWARD, 0)))


class ConstantCheck:
    """Compares each observation and the reward with its first value, until it differs.

    One constant vector among others is common, so only an image is reported by itself.

    Args:
        images: The keys of the observations that are images.
        label, has_rewards: As for `FiniteCheck`.
    """

    def __init__(
        self, images: Collection[str], label: str = _OBSERVATION, has_rewards: bool = True
    ) -> None:
        self._images, self._label, self.has_rewards = images, label, has_rewards
        self._constant: dict[str | None, np.ndarray] = {}  # By key; None stands for the reward.
        self._varied: set[str | None] = set()
        self._steps = self._rounds = 0

    def look(self, steps: Steps) -> None:
        self._steps, self._rounds = self._steps + len(steps), self._rounds + 1
        for key, values in steps.observation.items():
            if key not in self._varied:
                self._compare(key, values)
        if self.has_rewards and None not in self._varied:
            rewards = steps.reward[~steps.is_first] if has_any(steps.is_first) else steps.reward
            # A constant reward still teaches to put off, or to seek, an episode's end.
            teaches = has_any(steps.is_terminal) and bool(steps.reward[steps.is_terminal].any())
            self._compare(None, rewards, teaches)

    def symptoms(self, is_final: bool) -> Symptoms:
        found: Symptoms = {"constant_reward": None} if None in self._varied else {}
        if self._steps < _LEAST_STEPS:
            return found
        if None in self._constant and (is_final or self._rounds >= _SPARSE_STEPS):
            found["constant_reward"] = Symptom(
                f"The reward was {self._constant[None]:g} at each of {self._steps} steps.",
                "Check that the environment ever gives a reward. If its reward is sparse, add one "
                "that guides towards the goal.",
            )
        still = [key for key in list(self._constant) if key is not None]
        found["constant_observation"] = None
        if images := [key for key in still if key in self._images]:
            blank = "was blank" if not np.ptp(self._constant[images[0]]) else "was the same frame"
            found["constant_observation"] = Symptom(
                f"At each of {self._steps} steps, {self._label.format(images[0])} {blank}.",
                "Check the renderer: try another MUJOCO_GL, such as osmesa, or another "
                "SDL_VIDEODRIVER.",
            )
        elif still and self._varied <= {None}:
            names = " and ".join(map(self._label.format, still))
            found["constant_observation"] = Symptom(
                f"At each of {self._steps} steps, {names} had the same value.",
                "Check that `step` returns the environment's new state.",
            )
        return found

    def _compare(self, key: str | None, values: np.ndarray, is_varied: bool = False) -> None:
        if len(values):
            first = self._constant.setdefault(key, values[0])
            if is_varied or has_any(values != first):
                self._varied.add(key)
                del self._constant[key]
