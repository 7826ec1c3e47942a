"""Opens a task's simulator with the wrappers and checks that every system needs."""

import contextlib
import dataclasses
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np

from dreamer_tf import seeds
from dreamer_tf.envs import factories, rendering, simulators, wrappers
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.adapters import foreign
from dreamer_tf.envs.adapters.vector import AnyVector
from dreamer_tf.envs.batch import Batch
from dreamer_tf.envs.config import NO_TASK, Bounds, ObservationKind, TaskConfig
from dreamer_tf.envs.images import IMAGE_SIDE, is_image
from dreamer_tf.envs.masks import MaskSource
from dreamer_tf.envs.observations import RENDERED, FlatObservations
from dreamer_tf.envs.simulators import Env, Simulator
from dreamer_tf.envs.simulators import Factory as Factory
from dreamer_tf.errors import UsageError
from dreamer_tf.registry import SCALING

DEFAULT_TIME_LIMIT = 1000
_VIDEO_SIDE = 240

# The open copies of this process, by the id of their innermost environment.
_OPEN = weakref.WeakValueDictionary[int, "_SeparateCopy"]()
_LOCK = threading.Lock()

# The attributes in which the normalising wrappers of Gymnasium and the old Gym keep their averages.
_STATISTICS = {
    "obs_rms": (
        "so evaluations and exports would see other observations than training",
        f"Remove it, since the agents scale observations themselves ({SCALING})",
    ),
    "return_rms": (
        "so scores would not be the environment's own, and would differ from copy to copy",
        "Remove it, or scale the rewards by a fixed number",
    ),
}
_IS_RUNNING = "_update_running_mean"


@dataclasses.dataclass(frozen=True)
class Task:
    """A recipe for an environment. It is pickled for worker processes.

    Attributes:
        simulator: Opens the bare environment, given `options` as keywords.
        time_limit: None for the environment's own.
        keep_shorter_limit: Whether the environment's own holds if it is the shorter.
        evaluation_options: The `options` that differ in evaluation.
        renderer: The OpenGL backend, if one is loaded.
        records_video: Whether it must be able to render, unless it observes an image.
        seed: The seed of the global random generators while it opens.
        bare_key: The key of an observation that has none. Unset: `image` or `state`.
        finish: A system's own last wrappers, in place of `time_limit` and `VectorActions`.
        expects_mask: Whether discrete actions have a mask even if the first reset shows none.
        copies: The size of the pool, which a simulator gets as `num_envs` if it takes that.
        batch_keywords: Which of `num_envs` and `seed` it takes, unless `options` has them.
        vector: The simulator's vector entry point, which may behave differently.
    """

    simulator: Simulator
    action_repeat: int = 1
    time_limit: int | None = None
    observation: ObservationKind | None = "image"
    keys: Sequence[str] | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    evaluation_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    renderer: str | None = None
    records_video: bool = False
    name: str = "The environment"
    keep_shorter_limit: bool = False
    seed: int = 0
    bare_key: str | None = None
    finish: Callable[[Env], Env] | None = None
    action_bounds: Bounds | None = None
    expects_mask: bool = False
    copies: int = 1
    batch_keywords: Sequence[str] = ()
    vector: Simulator | None = None

    def for_evaluation(self) -> "Task":
        options = {**self.options, **self.evaluation_options}
        seed = seeds.integer(self.seed, "evaluation")
        return dataclasses.replace(self, options=options, seed=seed)

    def batched(self) -> "Task":
        """Returns the task with `vector` as its simulator."""
        assert self.vector
        return dataclasses.replace(
            self, simulator=self.vector, batch_keywords=["num_envs"], vector=None
        )

    def open(self) -> Env:
        """Opens the task.

        In its `metadata`, `time_limit` is None if the default limit applies, `notices` lists what
        the user should be told, as sentences without their subject, and `sources` has the hashes
        of the user's modules that define it.
        """
        copy = wrappers.COPY.get()  # Some environments draw the seed of all episodes as they open.
        wrappers.seed_globals(seed := seeds.integer(self.seed, "copy", copy) if copy else self.seed)
        offered = {"num_envs": self.copies, "seed": seed % 2**31}
        options = {**{name: offered[name] for name in self.batch_keywords}, **self.options}
        with simulators.plain_refusals(self.name):
            bare = _SeparateCopy(self.simulator(**options), self.name)
        with contextlib.ExitStack() as stack:
            stack.callback(bare.close)
            for layer in foreign.layers(bare):
                self._require_fixed_statistics(type(layer).__name__, getattr(layer, "__dict__", {}))
            own = foreign.own_time_limit(bare)
            limit = self.time_limit or own
            if limit and own and self.keep_shorter_limit:
                limit = min(limit, own)
            if self.action_bounds:
                actions = Actions.from_gym(bare.action_space).within(self.action_bounds)
                sides = np.array([actions.low, actions.high], actions.dtype)
                low, high = (side.reshape(actions.shape) for side in sides)
                bare.action_space = gym.spaces.Box(low, high, dtype=sides.dtype.type)
            wrapped = self._batch if isinstance(bare.env, AnyVector) else self._single
            env = wrapped(bare, seed, limit or DEFAULT_TIME_LIMIT)
            notices = list(self._notices(bare, limit, own))
            kinds = (kind for layer in foreign.layers(bare) for kind in type(layer).__mro__)
            named = simulators.module_name(self.name.partition("_")[2].rpartition(":")[0])
            sources = factories.sources([named, *(kind.__module__ for kind in kinds)])
            facts = {"time_limit": limit, "notices": notices, "sources": sources}
            env.metadata = {**env.metadata, **facts}
            stack.pop_all()
        return env

    def _notices(self, bare: "_SeparateCopy", limit: int | None, own: int | None) -> Iterator[str]:
        if not limit:
            yield (
                f"declares no time limit, so its episodes end after {DEFAULT_TIME_LIMIT} steps at "
                "the latest (--time_limit)."
            )
        elif own and limit > own:
            yield f"ends its episodes after {own} steps, which --time_limit {limit} cannot extend."
        actions, env = Actions.from_gym(bare.action_space), bare.env
        if None in (*actions.low, *actions.high):
            yield "has actions without bounds, which get a range of width 2 (--action_bounds)."
        is_seeded = "seed" in (*self.batch_keywords, *self.options)
        if isinstance(env, AnyVector) and env.is_envpool and not is_seeded:
            yield (
                "is an EnvPool that --seed does not reach, so every run gets the same starts. Give "
                "its function the parameters num_envs and seed, and pass both on."
            )

    def _single(self, bare: "_SeparateCopy", seed: int, limit: int) -> Env:
        plain = wrappers.PlainSteps(bare, self.name, None if self.expects_mask else seed)
        env: Env = plain
        repeat = self.action_repeat
        if not self.finish:  # It counts steps, since a mask can cut a repeated action short.
            env = gym.wrappers.TimeLimit(env, repeat * math.ceil(limit / repeat))
        env = wrappers.ActionRepeat(env, repeat, plain.actions) if repeat > 1 else env
        flat = self._flat(bare, plain.masks, lambda: rendering.first_frame(plain))
        return (self.finish or wrappers.VectorActions)(wrappers.Observed(env, flat))

    def _batch(self, bare: "_SeparateCopy", seed: int, limit: int) -> Env:
        def refuse(what: str, remedy: str) -> NoReturn:
            raise UsageError(f"{self.name} is a batch of environments, so {what}. {remedy}.")

        def first_frame() -> NoReturn:
            refuse(
                "it is not rendered", "Let it observe images itself, or give --observation state"
            )

        if self.finish:
            refuse("only `dreamer` trains on it", "Return one environment")
        if self.action_repeat > 1:
            refuse("no action can be repeated", "Repeat inside it, and give --action_repeat 1")
        vector = bare.env
        assert isinstance(vector, AnyVector)
        self._require_fixed_statistics("A wrapper", vector.attributes(*_STATISTICS, _IS_RUNNING))
        actions, info = Actions.from_gym(bare.action_space), bare.reset(seed=seed % 2**31)[1]
        space, method = bare.observation_space, vector.mask_method()
        masks = MaskSource(self.name, space, actions, method, lambda: info)
        return Batch(bare, vector, self._flat(bare, masks, first_frame), masks, actions, limit)

    def _flat(self, bare: Env, masks: MaskSource, frame: Callable[[], Any]) -> FlatObservations:
        chosen = self.observation, self.keys, self.bare_key, masks.choices
        flat = FlatObservations(bare.observation_space, *chosen, frame)
        if self.records_video and not any(map(is_image, flat.space.values())):
            rendering.first_frame(bare)
        return flat

    def _require_fixed_statistics(self, wrapper: str, own: Mapping[str, Any]) -> None:
        """Refuses a wrapper whose running statistics are not frozen. No run stores them."""
        for attribute, (harm, remedy) in _STATISTICS.items():
            if own.get(attribute) is not None and own.get(_IS_RUNNING, True):
                can_freeze = _IS_RUNNING in own  # The old Gym's cannot.
                freeze = " Or freeze it, with update_running_mean = False." if can_freeze else ""
                raise UsageError(
                    f"{wrapper} in {self.name} keeps running statistics, {harm}. {remedy}.{freeze}"
                )


def task_name_of(factory: Factory) -> str:
    name = getattr(factory, "__name__", "make_env")
    return f"py_{getattr(factory, '__module__', '__main__')}:{name}"


def find_task(
    config: TaskConfig, seed: int, factory: Factory | None = None, *, records_video: bool = False
) -> Task:
    """Returns the task that `config` names, or raises a `UsageError` with the nearest match.

    Args:
        factory: A function to call instead of what `config.task` names.
    """
    if config.task == NO_TASK and not factory:
        raise UsageError("This run was trained on a dataset alone. Give it a --task.")
    wanted, keys = config.wanted_observation, config.observation_keys
    sees_frames = wanted != "state" and bool(wanted or RENDERED in (keys or ()))
    camera: int | str | None = config.camera
    if config.camera and config.camera.removeprefix("-").isdecimal():
        camera = int(config.camera)
    renders = sees_frames or records_video
    side = max(IMAGE_SIDE, getattr(config, "image_size", 0)) if sees_frames else _VIDEO_SIDE
    mode = "rgb_array" if renders else None
    view = rendering.View(mode, side, side, camera, quality=config.render_quality)
    limit = None if config.keep_shorter_limit else config.time_limit
    simulator = simulators.find_simulator(config.task, seed, view, limit, factory)
    if config.task.startswith("gym_") and not factory:
        name = config.task.removeprefix("gym_")
        if (identifier := simulators.registered_id(name)) != name.rpartition(":")[2]:
            print(f"{name} is not in this Gymnasium, so {identifier} takes its place.")
    may_draw = renders or ":" in config.task  # A user's module may do so unasked.
    task = Task(
        simulator,
        config.action_repeat,
        config.time_limit,
        wanted,
        keys,
        config.environment_options,
        config.eval_env_kwargs,
        rendering.backend_in_use() if may_draw else None,
        records_video,
        config.task,
        config.keep_shorter_limit,
        seed,
        action_bounds=config.action_bounds,
        batch_keywords=simulators.batch_keywords(config.task, factory),
        vector=None if factory else simulators.find_vector(config.task, limit),
    )
    return task.batched() if task.vector and not gym.spec(identifier).entry_point else task


class _SeparateCopy(gym.Wrapper[Any, Any, Any, Any]):
    """Refuses an environment object that is already open as another copy, under any wrappers."""

    def __init__(self, env: gym.Env[Any, Any], name: str) -> None:
        super().__init__(env)
        self._id = id(foreign.layers(env)[-1])
        with _LOCK:
            if _OPEN.setdefault(self._id, self) is not self:
                raise UsageError(
                    f"{name} returned an environment that is already open, but a run needs "
                    "separate copies for training and evaluation. Create the environment inside "
                    "the function, so that each call returns a new object."
                )

    def close(self) -> None:
        with _LOCK:  # First, since a simulator that has crashed may fail to close.
            if _OPEN.get(self._id) is self:
                del _OPEN[self._id]
        super().close()
