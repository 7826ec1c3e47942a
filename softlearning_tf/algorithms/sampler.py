"""Steps one environment, and gathers its episodes."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from dreamer_tf.envs.pool import EnvironmentPool, Observation

# Observations `[1, ...]`, `is_first` `[1]` and a noise key, to actions `[1, A]`.
Act = Callable[[Mapping[str, np.ndarray], np.ndarray, np.ndarray], np.ndarray]


@dataclasses.dataclass
class Path:
    """An episode: T actions, and one more observation.

    Attributes:
        seed: Of the environment's reset.
        terminated: Whether it came to a real end, after which nothing bootstraps.
        infos: The numbers in each step's `info`.
    """

    seed: int
    observations: list[Observation]
    actions: list[np.ndarray] = dataclasses.field(default_factory=list)
    rewards: list[float] = dataclasses.field(default_factory=list)
    infos: list[dict[str, np.ndarray]] = dataclasses.field(default_factory=list)
    terminated: bool = False

    def arrays(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """As `ReplayPool.add_episode` takes them."""
        rows, terminals = self.observations, np.zeros(len(self.actions), bool)
        terminals[-1] = self.terminated
        return {key: np.stack([row[key] for row in rows]) for key in rows[0]}, {
            "actions": np.array(self.actions, np.float32),
            "rewards": np.array(self.rewards, np.float32),
            "terminals": terminals,
        }


class Sampler:
    """Starts a new episode whenever there is none.

    Attributes:
        path: The episode under way. Set it to None to drop it.
    """

    def __init__(self, env: EnvironmentPool) -> None:
        self.env = env
        self.path: Path | None = None

    def step(self, act: Act, key: np.ndarray) -> Path | None:
        """Returns the episode if this step ends it. `key` also seeds an episode that it starts."""
        path = self.path or self._start(int(key[0] % 2**31))
        observation = {name: value[None] for name, value in path.observations[-1].items()}
        return self._advance(path, act(observation, np.array([not path.actions]), key)[0])

    def rollout(
        self, act: Act, keys: Iterator[np.ndarray], filmed: bool
    ) -> tuple[Path, list[np.ndarray]]:
        """One whole episode from its start, with its frames if it is `filmed`."""
        self.path = None
        frames: list[np.ndarray] = []
        while True:
            path = self.step(act, next(keys))
            if not (path or self.path):  # It was lost, and starts again.
                frames.clear()
            elif filmed:
                frames.append(self.env.render(0))
            if path:
                return path, frames

    def state(self) -> dict[str, Any]:
        """A simulator cannot be stored, but its seed and its actions lead to the same place."""
        path = self.path
        return {"seed": path.seed, "actions": np.array(path.actions, np.float32)} if path else {}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.path = None
        if state:
            path = self._start(state["seed"])
            for action in state["actions"]:
                if self.path:  # An environment that ignores its seed may end sooner this time.
                    self._advance(path, action)

    def _start(self, seed: int) -> Path:
        self.path = Path(seed, [self.env.reset({0: seed})[0]])
        return self.path

    def _advance(self, path: Path, action: np.ndarray) -> Path | None:
        self.path = None  # In case the simulator crashes.
        outcome = self.env.step({0: action})[0]
        if outcome is None:
            return None
        path.observations.append(outcome.observation)
        path.actions.append(action)
        path.rewards.append(outcome.reward)
        path.infos.append(_numbers(outcome.info))
        if outcome.is_last:
            path.terminated = bool(outcome.is_terminal)
            return path
        self.path = path
        return None


def _numbers(info: Mapping[str, Any], prefix: str = "") -> dict[str, np.ndarray]:
    numbers: dict[str, np.ndarray] = {}
    for key, value in info.items():
        if isinstance(value, Mapping):
            numbers |= _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float | np.generic | np.ndarray):
            array = np.array(value).ravel()
            if array.size and array.dtype.kind in "biuf":
                numbers[f"{prefix}{key}"] = array
    return numbers
