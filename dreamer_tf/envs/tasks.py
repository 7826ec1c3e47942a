"""From a task's settings to a way of opening its environment, in this process or another."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.vector.utils import CloudpickleWrapper

from dreamer_tf.envs import atari, foreign, registry, rendering
from dreamer_tf.envs.actions import VectorActions
from dreamer_tf.envs.config import ObservationKind, TaskConfig
from dreamer_tf.envs.observations import RENDERED, FlatObservations, first_frame
from dreamer_tf.envs.sensors import IMAGE_SIDE, height_axis
from dreamer_tf.envs.wrappers import ActionRepeat, PlainSteps
from dreamer_tf.errors import RunError, UsageError, suggestion

Env = gym.Env[Any, Any]
Factory = Callable[..., Any]

DEFAULT_TIME_LIMIT = 1000
_FILM_SIDE = 240
_KINDS = "dmc_<domain>_<task>, atari_<game>, gym_<id> or py_<module>:<function>"


@dataclasses.dataclass(frozen=True)
class Task:
    """A recipe for an environment. It is pickled for worker processes.

    Attributes:
        simulator: Opens the bare environment, given `options` as keywords.
        time_limit: None for the environment's own.
        keep_shorter_limit: Whether the environment's own holds if it is the shorter.
        evaluation_options: The `options` that differ in evaluation.
        renderer: The OpenGL backend, if one is loaded.
        filmed: Whether it must be able to render, unless it observes an image.
    """

    simulator: Callable[..., Env]
    action_repeat: int
    time_limit: int | None
    observation: ObservationKind | None = "image"
    keys: Sequence[str] | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    evaluation_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    renderer: str | None = None
    filmed: bool = False
    name: str = "The environment"
    keep_shorter_limit: bool = False

    def for_evaluation(self) -> "Task":
        return dataclasses.replace(self, options={**self.options, **self.evaluation_options})

    def open(self) -> Env:
        """Its `metadata` has `time_limit`, which is None if the default had to stand in."""
        with registry.plain_refusals(self.name):
            bare = self.simulator(**self.options)
        with contextlib.ExitStack() as stack:
            stack.callback(bare.close)
            own = foreign.own_time_limit(bare)
            limit = self.time_limit or own
            if limit and own and self.keep_shorter_limit:
                limit = min(limit, own)
            env: Env = ActionRepeat(PlainSteps(bare), self.action_repeat)
            env = FlatObservations(env, self.observation, self.keys)
            assert isinstance(env.observation_space, gym.spaces.Dict)
            if self.filmed and {*map(height_axis, env.observation_space.values())} == {None}:
                first_frame(bare)
            actions = math.ceil((limit or DEFAULT_TIME_LIMIT) / self.action_repeat)
            env = VectorActions(gym.wrappers.TimeLimit(env, actions))
            env.metadata = {**env.metadata, "time_limit": limit}
            stack.pop_all()
        return env


def task_name_of(factory: Factory) -> str:
    name = getattr(factory, "__name__", "make_env")
    return f"py_{getattr(factory, '__module__', '__main__')}:{name}"


def find_task(
    config: TaskConfig, seed: int, factory: Factory | None = None, *, filmed: bool = False
) -> Task:
    """Raises a `UsageError` with the nearest match if there is no such task.

    Args:
        factory: Takes the place of what `config.task` names.
    """
    wanted, keys = config.wanted_observation, config.observation_keys
    sees_frames = wanted != "state" and bool(wanted or RENDERED in (keys or ()))
    kind, _, name = config.task.partition("_")
    camera: int | str | None = config.camera
    if config.camera and config.camera.removeprefix("-").isdecimal():
        camera = int(config.camera)
    renders = sees_frames or filmed
    side = IMAGE_SIDE if sees_frames else _FILM_SIDE
    renderer = None
    if renders and (factory or kind in ("gym", "py")):
        rendering.hide_windows()

    simulator: Callable[..., Env]
    if factory or kind == "py":
        if renders:
            with contextlib.suppress(RunError):  # The environment may well need no OpenGL.
                rendering.offer_backend()
        if not factory:
            _function(name)
        source = CloudpickleWrapper(factory) if factory else name
        simulator = functools.partial(_open_from_factory, source, config.task, camera)
    elif kind == "dmc":
        renderer = rendering.load_dm_control(renders)
        from dreamer_tf.envs import control_suite

        known = control_suite.tasks()
        if config.task not in known:
            raise UsageError(f"Unknown task {config.task}.{suggestion(config.task, known)}")
        view = {"height": side, "width": side} | ({} if camera is None else {"camera_id": camera})
        simulator = functools.partial(_open_suite, known[config.task], seed % 2**32, view, renders)
    elif kind == "gym":
        identifier = _registered(name)
        if identifier != name.rpartition(":")[2]:
            print(f"{name} is not in this Gymnasium, so {identifier} takes its place.")
        fixed: dict[str, Any] = (
            {} if config.keep_shorter_limit else {"max_episode_steps": config.time_limit}
        )
        if registry.is_mujoco(identifier):
            renderer = rendering.choose_backend() if renders else None
            fixed |= {"height": side, "width": side, **registry.camera_option(camera)}
        elif camera is not None:
            raise UsageError(f"--camera is for MuJoCo, which {config.task} does not use.")
        simulator = functools.partial(_open_registered, name, fixed, renders)
    elif kind == "atari":
        atari.check_name(name)
        if camera is not None:
            raise UsageError(f"--camera is for MuJoCo, which {config.task} does not use.")
        simulator = functools.partial(_open_atari, name)
    else:
        known_ids = [f"gym_{identifier}" for identifier in registry.usable_ids()]
        hint = f" Did you mean gym_{config.task}?" if f"gym_{config.task}" in known_ids else ""
        raise UsageError(f"Unknown task {config.task}.{hint} Tasks are named {_KINDS}.")
    return Task(
        simulator,
        config.action_repeat,
        config.time_limit,
        wanted,
        keys,
        config.environment_options,
        config.eval_env_kwargs,
        renderer,
        filmed,
        config.task,
        config.keep_shorter_limit,
    )


def _open_suite(
    names: tuple[str, str], seed: int, view: Mapping[str, Any], renders: bool, /, **options: Any
) -> Env:
    rendering.load_dm_control(renders)
    from dreamer_tf.envs import control_suite

    return control_suite.load(*names, seed, options, view)


def _open_atari(game: str, /, **options: Any) -> Env:
    return atari.load(game, options)


def _open_registered(name: str, fixed: Mapping[str, Any], renders: bool, /, **options: Any) -> Env:
    identifier = _registered(name)
    if registry.is_mujoco(identifier) and not renders:
        rendering.import_with(None, "mujoco")
    return registry.make(identifier, {**fixed, **options})


def _open_from_factory(
    source: Any, origin: str, camera: int | str | None, /, **options: Any
) -> Env:
    factory = _function(source) if isinstance(source, str) else source.fn
    return foreign.adapted(factory(**options), origin, camera)


def _registered(name: str) -> str:
    """`module:id` imports the module first."""
    module, _, identifier = name.rpartition(":")
    if module:
        registry.import_module(module)
    return registry.installed_id(identifier)


def _function(name: str) -> Factory:
    module_name, _, attribute = name.rpartition(":")
    if not module_name:
        raise UsageError(f"Write py_{name} as py_<module>:<function>.")
    if module_name == "__main__" or not attribute.isidentifier():
        raise UsageError(
            f"py_{name} was a function of the program that trained on it. Give that function to "
            "dreamer_tf.Agent as make_env, or name one in a module with --task."
        )
    module = registry.import_module(module_name)
    if not callable(factory := getattr(module, attribute, None)):
        hint = suggestion(attribute, vars(module))
        raise UsageError(f"{module_name} has no function {attribute}.{hint}")
    return factory
