"""A task of the shared opener, such as a Gymnasium environment, as a `Game` with one agent."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Tuple, flatten_space

from dreamer_tf import seeds
from dreamer_tf.engine.evaluation import last_scalars
from dreamer_tf.envs import sensors
from dreamer_tf.envs.actions import VectorActions
from dreamer_tf.envs.masks import MASK
from dreamer_tf.envs.observations import PATHS
from dreamer_tf.envs.pool import EnvironmentPool, Observation, Outcome
from dreamer_tf.envs.tasks import Task
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.config import GuardConfig
from softlearning_tf.mlagents.behavior import FRAME, Behavior, Entry, ObservationSpec, Report
from softlearning_tf.mlagents.parameters import Sampler


class GymGame:
    """Each image is a sensor, as is all else below one outermost key. Action masks are obeyed.

    Args:
        find_images: Whether images of any layout and type are images, and not only uint8
            `[H, W, C]` under an outermost key.

    Attributes:
        reading: A sentence that says how each key is read.
    """

    def __init__(
        self,
        task: Task,
        behavior_name: str,
        index: int,
        seed: int,
        limits: GuardConfig,
        warn: Callable[[str], None],
        find_images: bool = True,
    ) -> None:
        self.name, self._behavior_name = f"environment {index}", behavior_name
        self._seed, self._episodes = seeds.integer(seed, "environment", index), 0
        self._is_filmed = task.filmed
        self._pool = EnvironmentPool(
            dataclasses.replace(task, seed=self._seed, finish=VectorActions, obeys_masks=True).open,
            "task's",
            size=1,
            parallel="none",
            timeout=limits.env_timeout,
            warn=warn,
            max_faults=limits.max_env_faults,
            checked=False,  # The collector checks the numbers of every kind of game.
            first_number=index,
        )
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            self._groups = _groups(self._pool, find_images, only_images=task.observation == "image")
            self.reading = sensors.reading({k: s for part in self._groups for k, s in part.items()})
            own, seen = self._pool.actions, tuple(map(_sensor_of, self._groups))
            self._behavior = Behavior(seen, 0 if own.discrete else own.size, own.counts, own)
            self.spaces: Mapping[str, Any] = {
                str(index): flatten_space(Tuple(self._pool.observation_spaces[k] for k in group))
                for index, group in enumerate(self._groups)
                if not seen[index].is_image
            }
            self.behaviors = {behavior_name: self._behavior}
            self._entries, self._is_fresh = [self._reset()], False
            stack.pop_all()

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
        if isinstance(outcome, Outcome):
            observation, reward, discount, done, is_terminal, info, _ = outcome
            if 0 < discount < 1:
                raise UsageError(
                    f'The task gave {discount:g} as info["discount"], which this trainer cannot '
                    "use. Take `dreamer --agent sac`, or remove that key with a wrapper."
                )
            self._entries = [self._entry(observation, info, reward, done, done and not is_terminal)]
        if not isinstance(outcome, Outcome) or outcome.is_last:
            self._entries.append(self._reset())

    def set_parameters(self, changed: Mapping[str, Sampler]) -> None:
        """A task has none."""

    def reset(self) -> None:
        """With no parameters and no other team, there is nothing to start anew for."""

    def close(self) -> None:
        self._pool.close()

    def _reset(self) -> Entry:
        self._episodes, self._is_sound = self._episodes + 1, True
        observation = self._pool.reset({0: seeds.integer(self._seed, "reset", self._episodes)})[0]
        return self._entry(observation, self._pool.reset_infos[0])

    def _entry(
        self,
        observation: Observation,
        info: Mapping[str, Any],
        reward: float = 0,
        done: bool = False,
        interrupted: bool = False,
    ) -> Entry:
        behavior = self._behavior
        with np.errstate(over="ignore"):  # The guard names what float32 cannot hold.
            observations = [_values_of(group, observation) for group in self._groups]
        allowed = np.ones(sum(behavior.branches), bool)
        if info.get(MASK) is not None:
            allowed = np.hstack(info[MASK]).astype(bool)
            if len(allowed) != sum(behavior.branches):
                raise UsageError(
                    f"The action mask has {len(allowed)} entries, not {sum(behavior.branches)}."
                )
        kept: dict[str, Any] = last_scalars([info])
        if self._is_filmed and not any(s.is_image for s in behavior.sensors):
            kept[FRAME] = self._pool.render(0)
            self._is_sound &= bool(np.isfinite(np.hstack([*observations, reward])).all())
            self._is_filmed = not (done and self._is_sound)  # Until one episode is not dropped.
        return Entry(
            0, observations, float(reward), bool(done), bool(interrupted), allowed, info=kept
        )


_Group = dict[
    str, sensors.ObservationSpec
]  # One image, or the arrays that are joined into one vector.


def _groups(pool: EnvironmentPool, find_images: bool, only_images: bool) -> list[_Group]:
    """The keys of each sensor, in the order of their outermost keys, and then a rendered frame."""
    paths, groups = pool.metadata[PATHS], dict[Any, _Group]()
    for key in sorted(
        pool.observation_spaces, key=lambda k: (k not in paths, paths.get(k, ())[:1])
    ):
        sensor, path = (
            sensors.ObservationSpec.of(key, pool.observation_spaces[key]),
            paths.get(key, ()),
        )
        if only_images and sensor.kind != "image":
            continue
        if sensor.kind != "categories" and not (find_images and sensor.kind == "image"):
            # Small grids count too, for which there is the match3 encoder.
            is_image = sensor.dtype == "uint8" and len(sensor.shape) == 3 and len(path) < 2
            sensor = sensors.ObservationSpec(
                "image" if is_image else "numbers", sensor.shape, sensor.dtype
            )
        groups.setdefault(key if sensor.kind == "image" else path[:1], {})[key] = sensor
    return list(groups.values())


def _sensor_of(group: _Group) -> ObservationSpec:
    first = next(iter(group.values()))
    if first.kind == "image":
        return ObservationSpec((*first.raw_sides, first.size), "uint8")
    return ObservationSpec((sum(sensor.size for sensor in group.values()),))


def _values_of(group: _Group, observation: Observation) -> np.ndarray:
    key, first = next(iter(group.items()))
    if first.kind != "image":
        parts = [sensor.features(observation[key]) for key, sensor in group.items()]
        return np.concatenate(parts, dtype=np.float32)
    image = first.channels_last(observation[key][None])[0]
    if first.dtype != "uint8":
        if not np.isfinite(image).all():
            return image  # For the collector to name.
        image = np.clip(np.round(image * (255 / first.white)), 0, 255)
    return image.astype(np.uint8)
