"""Finds and opens the environment that a task names, before any of our wrappers."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.machinery
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs import registration
from gymnasium.vector.utils import CloudpickleWrapper

from dreamer_tf.envs import rendering
from dreamer_tf.envs.adapters import foreign, vector
from dreamer_tf.envs.images import is_image
from dreamer_tf.envs.rendering import View
from dreamer_tf.envs.spaces import leaves
from dreamer_tf.errors import UsageError, require_extra, suggestion

Env = gym.Env[Any, Any]
Factory = Callable[..., Any]
Simulator = Callable[..., Env]  # Takes the environment's options as keywords.

PREFIXES = ("dmc_", "atari_", "gym_", "py_")
_KINDS = "dmc_<domain>_<task>, atari_<game>, gym_<id> or py_<module>:<function>"
_MOST_NOOPS = 30


def find_simulator(
    task: str, seed: int, view: View, limit: int | None = None, factory: Factory | None = None
) -> Simulator:
    """Returns a function that opens the task's simulator. An unknown task is a `UsageError`.

    Args:
        seed: Fixes what the Control Suite draws once, such as the `lqr` systems.
        limit: Replaces the time limit with which a Gymnasium id is registered; -1 removes it.
        factory: A function to call instead of what `task` names.
    """
    kind, _, name = task.partition("_")
    if view.mode == "rgb_array":
        rendering.hide_windows()
    if factory:
        return functools.partial(_open_from_factory, CloudpickleWrapper(factory), task, view)
    if kind == "py":
        _function(name)
        return functools.partial(_open_from_factory, name, task, view)
    if kind == "dmc":
        return functools.partial(_open_suite, suite_names(task, view), seed % 2**32, view)
    if kind == "gym":
        _creator(registered_id(name), renders=view.mode == "rgb_array")
        return functools.partial(_open_registered, name, view, limit)
    if kind == "atari":
        _require_game(task)
        return functools.partial(_open_atari, name, view)
    hint = f" Did you mean gym_{task}?" if task in usable_ids() else ""
    raise UsageError(f"Unknown task {task}.{hint} Tasks are named {_KINDS}.")


def batch_keywords(task: str, factory: Factory | None) -> tuple[str, ...]:
    """Returns `num_envs` if the task's factory has that parameter, and then `seed` if that too."""
    factory = factory or (_function(task[3:]) if task.startswith("py_") else None)
    known = foreign.parameters_of(factory) if factory else {}
    return tuple(name for name in ("num_envs", "seed") if {name, "num_envs"} <= known.keys())


def find_vector(task: str, limit: int | None) -> Simulator | None:
    """Returns a function that opens a Gymnasium id's vector entry point, if it has one."""
    name = task.removeprefix("gym_")
    has_one = name != task and gym.spec(registered_id(name)).vector_entry_point
    return functools.partial(_open_vector, name, limit) if has_one else None


def _open_vector(name: str, limit: int | None, /, **options: Any) -> Env:
    options = {"max_episode_steps": limit, **options} if limit else options
    env = gym.make_vec(registered_id(name), vectorization_mode="vector_entry_point", **options)
    return vector.AnyVector(env, name)


def suite_names(task: str, view: View) -> tuple[str, str]:
    """Returns the Control Suite's domain and task for a name such as `dmc_cup_catch`."""
    rendering.load_dm_control(renders=bool(view.mode))
    from dm_control import suite

    known = {f"dmc_{domain}_{name}": (domain, name) for domain, name in suite.ALL_TASKS}
    # `cup` is the original's short form.
    known |= {name.replace("ball_in_cup", "cup"): pair for name, pair in known.items()}
    if task not in known:
        raise UsageError(f"Unknown task {task}.{suggestion(task, known)}")
    return known[task]


def _open_suite(names: tuple[str, str], seed: int, view: View, /, **options: Any) -> Env:
    """Opens a task of the Control Suite. Its camera is number 0, or 2 for the quadruped."""
    rendering.load_dm_control(renders=bool(view.mode))
    from dm_control import suite

    env = suite.load(*names, task_kwargs={"random": seed, **options})
    is_followed = view.camera is None and names[0] == "quadruped"
    return foreign.DeepMindEnv(env, view._replace(camera=2) if is_followed else view)


def _require_game(task: str) -> None:
    require_extra("Atari", "atari", "ale_py")
    from ale_py import roms

    if task not in (known := [f"atari_{name}" for name in roms.get_all_rom_ids()]):
        raise UsageError(f"Unknown task {task}.{suggestion(task, known)}")


def _open_atari(game: str, view: View, /, one_life: Any = True, **options: Any) -> Env:
    """Opens a game at one frame a step, with sticky actions and the minimal action set.

    Gymnasium's own preprocessing would need OpenCV, and resizes where an export could not follow.
    """
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    usual = {"frameskip": 1, "repeat_action_probability": 0.25, "full_action_space": False}
    env = ale_py.AtariEnv(game, **(usual | options))
    return rendering.with_view(_AtariRules(env, bool(one_life)), view)


class _AtariRules(gym.Wrapper[Any, Any, Any, Any]):
    """Starts with random no-ops, can end at a lost life, and max-pools the last two frames."""

    def __init__(self, env: Env, one_life: bool) -> None:
        super().__init__(env)
        self._one_life = one_life

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._frame, info = self.env.reset(**options)
        self._lives = info["lives"]
        for _ in range(self.np_random.integers(1, _MOST_NOOPS + 1)):
            observation, _, ended, _, info = self.step(0)
            if ended:
                return self.reset()
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        before, lives = self._frame, self._lives
        self._frame, reward, terminated, truncated, info = self.env.step(action)
        self._lives = info["lives"]
        observation = np.maximum(before, self._frame) if before.ndim > 1 else self._frame
        terminated |= self._one_life and self._lives < lives
        return observation, float(reward), terminated, truncated, {}


def _open_from_factory(source: Any, task: str, view: View, /, **options: Any) -> Env:
    rendering.offer_backend()
    factory = _function(source) if isinstance(source, str) else source.fn
    if view.mode and "render_mode" in foreign.parameters_of(factory):
        options.setdefault("render_mode", view.mode)
    env = factory(**options)
    if vector.is_vector(env):
        return rendering.with_view(vector.AnyVector(env, task), view)
    # An adapter to Gymnasium may pass on the attributes of the `dm_env` within it.
    if hasattr(env, "observation_spec") and not hasattr(env, "observation_space"):
        return foreign.DeepMindEnv(env, view)
    return rendering.with_view(foreign.AnyGym(env, task), view)


def _function(name: str) -> Factory:
    """Imports `module:function`."""
    typed, _, attribute = name.rpartition(":")
    if not typed:
        raise UsageError(f"Write py_{name} as py_<module>:<function>.")
    if typed == "__main__" or not attribute.isidentifier():
        raise UsageError(
            f"py_{name} was a function of the program that trained on it. Give that function to "
            "dreamer_tf.Agent as make_env, or name one in a module with --task."
        )
    module = import_module(typed)
    if not callable(factory := getattr(module, attribute, None)):
        hint = suggestion(attribute, vars(module))
        raise UsageError(f"{typed} has no function {attribute}.{hint}")
    return factory


def module_name(typed: str) -> str:
    """Returns the dotted name of a module that may have been typed as a relative path."""
    return typed.removesuffix(".py").strip("./").replace("/", ".") or "_"


def find_module(name: str) -> str | None:
    """Returns the path of the module's top-level package, or None. Imports nothing."""
    top = module_name(name).partition(".")[0]
    spec = importlib.machinery.PathFinder.find_spec(top, [*sys.path, os.getcwd()])
    if spec is None:
        return None
    return spec.origin or next(iter(spec.submodule_search_locations or ()), None)


def import_module(name: str) -> types.ModuleType:
    """Imports a user's module, from the current folder too."""
    rendering.offer_backend()
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    try:
        return importlib.import_module(module_name(name))
    except ModuleNotFoundError as error:
        raise UsageError(f"Cannot import {name} from {os.getcwd()}: {error}.") from None


def usable_ids() -> list[str]:
    """Lists the registered ids, without retired MuJoCo versions, whose entry points only raise."""
    return [
        name
        for name, spec in gym.registry.items()
        if not getattr(spec.entry_point, "__name__", "").startswith("_raise")
    ]


def installed_id(asked: str) -> str:
    """Returns the id, or its newest version if it names a retired version or none."""
    usable = usable_ids()
    if asked in usable:
        return asked
    name, versioned, old = asked.rpartition("-v")
    if not (versioned and old.isdecimal()):
        name, old = asked, "-1"
    versions = {gym.registry[id].version or 0: id for id in usable if id.startswith(f"{name}-v")}
    if versions and int(old) < max(versions):
        return versions[max(versions)]
    raise UsageError(f"Unknown environment {asked}.{suggestion(asked, usable)}")


def registered_id(name: str) -> str:
    """Returns `installed_id` for `id`, or for `module:id` after importing that module."""
    module, _, identifier = name.rpartition(":")
    if module:
        import_module(module)
    return installed_id(identifier)


def is_built_in(asked: str) -> bool:
    """Whether Gymnasium itself has registered that id, or the version that replaces it."""
    try:
        source = gym.registry[installed_id(asked)].entry_point
    except UsageError:
        return True  # Opening it runs nothing, and says that it is unknown.
    return isinstance(source, str) and source.startswith("gymnasium.envs.")


def _open_registered(name: str, view: View, limit: int | None, /, **options: Any) -> Env:
    identifier = registered_id(name)
    env = _make(identifier, {"max_episode_steps": limit, **options}, view.mode)
    has_size = bool({"width", "height"} & options.keys())
    gives_image = any(is_image(space) for _, space in leaves(env.observation_space))
    return rendering.with_view(env, view, resize=not (has_size or gives_image))


def _creator(identifier: str, renders: bool) -> Any:
    """Imports an id's class or function. Unless it `renders`, Gymnasium's own load no OpenGL."""
    source = gym.spec(identifier).entry_point
    draws = renders or not is_built_in(identifier)
    if draws:
        rendering.offer_backend()
    with (
        plain_refusals(identifier),
        contextlib.nullcontext() if draws else rendering.switched_off(),
    ):
        return registration.load_env_creator(source) if isinstance(source, str) else source


def _make(identifier: str, options: Mapping[str, Any], render_mode: str | None) -> Env:
    """Calls `gym.make` for any version of the interface, with `render_mode` if it is taken."""
    creator = _creator(identifier, renders=render_mode == "rgb_array")
    if mujoco := sys.modules.get("mujoco"):
        mujoco.set_mju_user_warning(_warn_for_mujoco)
    adapted: Any = functools.partial(_adapted, creator, identifier)
    if isinstance(metadata := getattr(creator, "metadata", None), dict):
        adapted.metadata = metadata
        if "rgb_array" not in metadata.get("render_modes", ()) and render_mode == "rgb_array":
            render_mode = None
    # The checker would only repeat, as warnings, what the guard reports.
    spec = dataclasses.replace(gym.spec(identifier), entry_point=adapted, disable_env_checker=True)
    if render_mode:
        try:
            return gym.make(spec, **{"render_mode": render_mode, **options})
        except TypeError as error:
            if "argument 'render_mode'" not in str(error):
                raise
    return gym.make(spec, **options)


def _adapted(creator: Any, identifier: str, /, **options: Any) -> Env:
    return foreign.AnyGym(creator(**options), identifier)


@contextlib.contextmanager
def plain_refusals(name: str) -> Iterator[None]:
    """Turns a wrong keyword or a missing package into a `UsageError` while `name` opens."""
    try:
        yield
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):
            raise
        reason = str(error).partition(" was raised from")[0]
        raise UsageError(f"{name} refuses one of its kwargs: {reason}.") from None
    except gym.error.DependencyNotInstalled as error:
        raise UsageError(f"Cannot open {name}: {error}") from None


def _warn_for_mujoco(text: str) -> None:
    """Prints MuJoCo's warnings, except for deprecations. MuJoCo would write them to a file."""
    if "is deprecated" not in text:
        print(f"Warning: MuJoCo: {text}", file=sys.stderr)
