"""A Gymnasium environment as a `Game` with one agent."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from dreamer_tf import seeds
from dreamer_tf.envs import registry
from dreamer_tf.envs.actions import VectorActions
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.config import GuardConfig
from softlearning_tf.mlagents.behavior import Behavior, Entry, Report, Sensor


def environment_id(task: str) -> str:
    """`task` is `gym_<id>`, or `gym_<module>:<id>`."""
    if not task.startswith("gym_"):
        raise UsageError(
            f"--task cannot be {task!r}: it should be gym_<id>, as in gym_CartPole-v1."
        )
    module, _, name = task.removeprefix("gym_").rpartition(":")
    if module:
        registry.import_module(module)
    return registry.installed_id(name)


class GymGame:
    """uint8 images stay images, and all else is flattened. `info["action_mask"]` is heeded."""

    def __init__(
        self,
        task: str,
        behavior_name: str,
        index: int,
        seed: int,
        limits: GuardConfig,
        warn: Callable[[str], None],
    ) -> None:
        self.name, self._behavior_name = f"environment {index}", behavior_name
        self._seed, self._episodes = seeds.integer(seed, "environment", index), 0
        self._pool = EnvironmentPool(
            functools.partial(_open, task),
            "task's",
            size=1,
            parallel="none",
            timeout=limits.env_timeout,
            warn=warn,
            max_faults=limits.max_env_faults,
            checked=False,  # The collector checks the numbers of every kind of game.
            first_number=index,
        )
        own = self._pool.actions
        sensors = tuple(map(_sensor_of, self._pool.observation_spaces.values()))
        self._behavior = Behavior(sensors, 0 if own.discrete else own.size, own.counts, own)
        self.behaviors = {behavior_name: self._behavior}
        self._entries, self._is_fresh = [self._reset()], False

    @property
    def faults(self) -> int:
        """Episodes lost to a crash, or to physics that broke down."""
        return self._pool.faults

    def receive(self, while_waiting: Callable[[], None]) -> Report:
        return Report({self._behavior_name: self._entries}, is_fresh=self._is_fresh)

    def send(self, actions: Mapping[str, np.ndarray]) -> None:
        [action] = actions[self._behavior_name]
        outcome = self._pool.step({0: action})[0]
        self._entries, self._is_fresh = [], outcome is None
        if outcome:
            observation, reward, _, done, is_terminal, info = outcome
            self._entries = [self._entry(observation, info, reward, done, done and not is_terminal)]
        if not outcome or outcome.is_last:
            self._entries.append(self._reset())

    def close(self) -> None:
        self._pool.close()

    def _reset(self) -> Entry:
        self._episodes += 1
        observation = self._pool.reset({0: seeds.integer(self._seed, "reset", self._episodes)})[0]
        return self._entry(observation, self._pool.reset_infos[0])

    def _entry(
        self,
        observation: Any,
        info: Mapping[str, Any],
        reward: float = 0,
        done: bool = False,
        interrupted: bool = False,
    ) -> Entry:
        behavior = self._behavior
        with np.errstate(over="ignore"):  # The guard names what float32 cannot hold.
            observations = [
                np.array(values, sensor.dtype)
                for values, sensor in zip(observation.values(), behavior.sensors, strict=True)
            ]
        allowed = np.ones(sum(behavior.branches), bool)
        if behavior.branches and "action_mask" in info:
            allowed = np.hstack(info["action_mask"]).astype(bool)
            if len(allowed) != sum(behavior.branches):
                raise UsageError(
                    f"info['action_mask'] should have {sum(behavior.branches)} entries."
                )
        return Entry(0, observations, float(reward), bool(done), bool(interrupted), allowed)


def _open(task: str) -> gym.Env[Any, Any]:
    with registry.plain_refusals(task):
        env = VectorActions(registry.make(environment_id(task), {}))
    whole = env.observation_space

    def parts(value: Any) -> list[Any]:
        if isinstance(whole, gym.spaces.Dict):
            return [value[key] for key in sorted(whole.spaces)]
        return list(value) if isinstance(whole, gym.spaces.Tuple) else [value]

    def converted(observation: Any) -> dict[str, Any]:
        return {
            key: values if _sensor_of(space).is_image else gym.spaces.flatten(space, values)
            for (key, space), values in zip(spaces, parts(observation), strict=True)
        }

    spaces = [(str(number), space) for number, space in enumerate(parts(whole))]
    return gym.wrappers.TransformObservation(env, converted, gym.spaces.Dict(spaces))


def _sensor_of(space: gym.Space[Any]) -> Sensor:
    if isinstance(space, gym.spaces.Box) and space.dtype == np.uint8 and len(space.shape) == 3:
        return Sensor(space.shape, "uint8")
    if not space.is_np_flattenable:
        raise UsageError(f"The observation {space} has no fixed size, which is not supported.")
    return Sensor((int(gym.spaces.flatdim(space)),))
