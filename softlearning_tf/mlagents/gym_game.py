"""Wraps a `--task`, such as a Gymnasium environment, as a `Game` with one agent."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Tuple, flatten_space

from dreamer_tf import seeds
from dreamer_tf.envs.faults.readings import flawed_rows
from dreamer_tf.envs.observations import LEFT_OUT, PATHS
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.spec import MASK, ObservationSpec, describe_observations
from dreamer_tf.envs.steps import Steps, objects
from dreamer_tf.envs.tasks import Task
from dreamer_tf.envs.wrappers import VectorActions
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.config import GuardConfig
from softlearning_tf.mlagents.config import ImageOrder
from softlearning_tf.mlagents.games import FRAME, GameStep, sensor, spec_of
from softlearning_tf.mlagents.parameters import Sampler
from softlearning_tf.mlagents.rows import MASKS

_Group = dict[str, ObservationSpec]  # One image, or the arrays that are joined into one vector.


class GymGame:
    """Plays a task. Each image becomes a sensor, as do all other arrays under one top-level key.

    Args:
        find_images: Whether images of any layout and type are images, and not only uint8
            `[H, W, C]` under an outermost key.

    Attributes:
        reading: A sentence that says how each key is read.
    """

    barracuda = False
    image_order: ImageOrder = "channels_last"

    def __init__(
        self,
        task: Task,
        behavior_name: str,
        index: int,
        seed: int,
        limits: GuardConfig,
        warn: Callable[[str], None],
        find_images: bool,
    ) -> None:
        self.name, self._behavior_name = f"environment {index}", behavior_name
        self._seed, self._episodes = seeds.integer(seed, "environment", index), 0
        task = dataclasses.replace(task, seed=self._seed, finish=VectorActions, expects_mask=True)
        # The arena checks the numbers of every kind of game.
        options: Any = limits.pool_options | {"checked": False, "first_number": index}
        self._pool = EnvironmentPool(task.open, "task's", 1, warn=warn, **options)
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            groups = _groups(self._pool, find_images, only_images=task.observation == "image")
            self.reading = describe_observations({k: x for part in groups for k, x in part.items()})
            self.reading += self._pool.metadata[LEFT_OUT]
            self._spec = spec_of(map(_sensor_of, groups), self._pool.actions)
            self._groups = dict(zip(self._spec.observations, groups, strict=True))
            self.boxes: Mapping[str, Any] = {
                key: flatten_space(Tuple(self._pool.observation_spaces[k] for k in group))
                for key, group in self._groups.items()
                if key not in self._spec.images
            }
            self.specs = {behavior_name: self._spec}
            self._renders = task.records_video and not self._spec.images
            self._steps, self._is_fresh = self._reset(), False
            stack.pop_all()

    @property
    def faults(self) -> int:
        """Episodes lost to a crash, or to physics that broke down."""
        return self._pool.faults

    def receive(self, while_waiting: Callable[[], None]) -> GameStep:
        return GameStep({self._behavior_name: self._steps}, is_fresh=self._is_fresh)

    def send(self, actions: Mapping[str, np.ndarray]) -> None:
        steps = self._pool.step([0], actions[self._behavior_name])
        self._is_fresh = bool(steps.is_lost[0])
        if 0 < (discount := steps.discount[0]) < 1:
            raise UsageError(
                f'The task gave {discount:g} as info["discount"], which this trainer cannot '
                "use. Take `dreamer --agent sac`, or remove that key with a wrapper."
            )
        parts = [] if self._is_fresh else [self._sensed(steps)]
        if self._is_fresh or steps.is_last[0]:
            parts.append(self._reset())
        self._steps = Steps.concatenate(parts)

    def change(self, parameters: Mapping[str, Sampler], reset: bool) -> None:
        """Does nothing, since a task has no parameters and no other team."""

    def close(self) -> None:
        self._pool.close()

    def _reset(self) -> Steps:
        self._episodes, self._is_sound = self._episodes + 1, True
        seed = seeds.integer(self._seed, "reset", self._episodes)
        return self._sensed(self._pool.begin([0], lambda _: seed))

    def _sensed(self, steps: Steps) -> Steps:
        """Converts the task's row to sensors, and adds its frame while a video is recorded."""
        with np.errstate(over="ignore"):  # The guard names what float32 cannot hold.
            seen = {key: _values_of(x, steps.observation) for key, x in self._groups.items()}
        if self._renders:
            steps.info = objects([steps.info[0] | {FRAME: self._pool.render(0)}])
            self._is_sound &= not flawed_rows([*seen.values(), steps.reward])
            self._renders = not (steps.is_last[0] and self._is_sound)  # Until one is not dropped.
        masks = steps.observation.get(MASK, np.zeros((1, 0)))
        steps.observation, steps.extras = seen, {MASKS: masks > 0}
        return steps


def _groups(pool: EnvironmentPool, find_images: bool, only_images: bool) -> list[_Group]:
    """Groups the keys into sensors, ordered by top-level key, with a rendered frame last."""
    paths, groups = pool.metadata[PATHS], dict[Any, _Group]()
    spaces = pool.observation_spaces
    for key in sorted(spaces, key=lambda k: (k not in paths, paths.get(k, ())[:1])):
        spec, path = ObservationSpec.from_gym(key, spaces[key]), paths.get(key, ())
        if (only_images and not spec.is_image) or (key == MASK and key not in paths):
            continue
        if spec.kind != "categories" and not (find_images and spec.is_image):
            # Small grids count too, for which there is the match3 encoder.
            is_image = spec.dtype == "uint8" and len(spec.shape) == 3 and len(path) < 2
            spec = ObservationSpec("image" if is_image else "numbers", spec.shape, spec.dtype)
        groups.setdefault(key if spec.is_image else path[:1], {})[key] = spec
    return list(groups.values())


def _sensor_of(group: _Group) -> ObservationSpec:
    first = next(iter(group.values()))
    if first.is_image:
        return sensor((*first.raw_sides, first.size), "uint8")
    return sensor((sum(spec.size for spec in group.values()),))


def _values_of(group: _Group, observation: Mapping[str, np.ndarray]) -> np.ndarray:
    key, first = next(iter(group.items()))
    if not first.is_image:
        parts = [spec.features(observation[key]) for key, spec in group.items()]
        return np.concatenate(parts, axis=1, dtype=np.float32)
    images = first.channels_last(observation[key])
    if first.dtype != "uint8":
        if not np.isfinite(images).all():
            return images  # For the arena to name.
        images = np.clip(np.round(images * (255 / first.white)), 0, 255)
    return images.astype(np.uint8)
