"""A Gymnasium environment as a `Game` with one agent."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from dreamer_tf import seeds
from dreamer_tf.envs import registry
from dreamer_tf.envs.actions import Actions, VectorActions
from dreamer_tf.envs.workers import start_worker
from dreamer_tf.errors import UsageError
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

    def __init__(self, task: str, behavior_name: str, index: int, seed: int) -> None:
        self.name, self._behavior_name = f"environment {index}", behavior_name
        self._seed, self._episodes = seeds.integer(seed, "environment", index), 0
        self._worker = start_worker(functools.partial(_open, task), self.name, "none", 0)
        self._space, actions, _ = self._ask("open")
        own = Actions.of(actions)
        sensors = tuple(map(_sensor_of, self._parts(self._space)))
        self._behavior = Behavior(sensors, 0 if own.discrete else own.size, own.counts, own)
        self.behaviors = {behavior_name: self._behavior}
        self._entries = [self._reset()]
        self.faults = 0

    def receive(self, while_waiting: Callable[[], None]) -> Report:
        return Report({self._behavior_name: self._entries})

    def send(self, actions: Mapping[str, np.ndarray]) -> None:
        [action] = actions[self._behavior_name]
        observation, reward, terminated, truncated, info = self._ask("step", action)
        done = terminated or truncated
        self._entries = [self._entry(observation, info, reward, done, done and not terminated)]
        if done:
            self._entries.append(self._reset())

    def close(self) -> None:
        self._worker.close()

    def _reset(self) -> Entry:
        self._episodes += 1
        return self._entry(*self._ask("reset", seeds.integer(self._seed, "reset", self._episodes)))

    def _entry(
        self,
        observation: Any,
        info: Mapping[str, Any],
        reward: float = 0,
        done: bool = False,
        interrupted: bool = False,
    ) -> Entry:
        behavior = self._behavior
        parts = self._parts(self._space), self._parts(observation), behavior.sensors
        with np.errstate(over="ignore"):  # The guard names what float32 cannot hold.
            observations = [
                np.array(
                    values if sensor.is_image else gym.spaces.flatten(space, values), sensor.dtype
                )
                for space, values, sensor in zip(*parts, strict=True)
            ]
        allowed = np.ones(sum(behavior.branches), bool)
        if behavior.branches and "action_mask" in info:
            allowed = np.hstack(info["action_mask"]).astype(bool)
            if len(allowed) != sum(behavior.branches):
                raise UsageError(
                    f"info['action_mask'] should have {sum(behavior.branches)} entries."
                )
        return Entry(0, observations, float(reward), bool(done), bool(interrupted), allowed)

    def _parts(self, whole: Any) -> list[Any]:
        if isinstance(self._space, gym.spaces.Dict):
            return [whole[key] for key in sorted(self._space.spaces)]
        return list(whole) if isinstance(self._space, gym.spaces.Tuple) else [whole]

    def _ask(self, *request: Any) -> Any:
        self._worker.send(*request)
        return self._worker.receive(lambda: None)


def _open(task: str) -> gym.Env[Any, Any]:
    with registry.plain_refusals(task):
        return VectorActions(registry.make(environment_id(task), {}))


def _sensor_of(space: gym.Space[Any]) -> Sensor:
    if isinstance(space, gym.spaces.Box) and space.dtype == np.uint8 and len(space.shape) == 3:
        return Sensor(space.shape, "uint8")
    if not space.is_np_flattenable:
        raise UsageError(f"The observation {space} has no fixed size, which is not supported.")
    return Sensor((int(gym.spaces.flatdim(space)),))
