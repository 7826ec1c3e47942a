"""Turns a task's name into a function that opens its bare simulator, in this process or another."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.vector.utils import CloudpickleWrapper

from dreamer_tf.envs import registry, rendering
from dreamer_tf.envs.adapters import atari, foreign
from dreamer_tf.envs.images import is_image
from dreamer_tf.envs.rendering import View
from dreamer_tf.envs.spec import leaves
from dreamer_tf.errors import UsageError, suggestion

Env = gym.Env[Any, Any]
Factory = Callable[..., Any]
Simulator = Callable[..., Env]  # Takes the environment's options as keywords.

PREFIXES = ("dmc_", "atari_", "gym_", "py_")
_KINDS = "dmc_<domain>_<task>, atari_<game>, gym_<id> or py_<module>:<function>"


def find_simulator(
    task: str, seed: int, view: View, limit: int | None = None, factory: Factory | None = None
) -> Simulator:
    """Returns what opens that task's simulator, or raises a `UsageError` with the nearest match.

    Args:
        seed: Fixes what the Control Suite draws once, such as the `lqr` systems.
        limit: Replaces the time limit with which a Gymnasium id is registered; -1 removes it.
        factory: Takes the place of what `task` names.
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
        registry.entry_point(registry.registered_id(name), renders=view.mode == "rgb_array")
        return functools.partial(_open_registered, name, view, limit)
    if kind == "atari":
        atari.check_name(name)
        return functools.partial(_open_atari, name, view)
    hint = f" Did you mean gym_{task}?" if task in registry.usable_ids() else ""
    raise UsageError(f"Unknown task {task}.{hint} Tasks are named {_KINDS}.")


def suite_names(task: str, view: View) -> tuple[str, str]:
    """The Control Suite's domain and task for a name such as `dmc_cup_catch`."""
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


def _open_atari(game: str, view: View, /, **options: Any) -> Env:
    return rendering.with_view(atari.load(game, options), view)


def _open_registered(name: str, view: View, limit: int | None, /, **options: Any) -> Env:
    identifier = registry.registered_id(name)
    env = registry.make(identifier, {"max_episode_steps": limit, **options}, view.mode)
    has_size = bool({"width", "height"} & options.keys())
    gives_image = any(is_image(space) for _, space in leaves(env.observation_space))
    return rendering.with_view(env, view, resize=not (has_size or gives_image))


def _open_from_factory(source: Any, task: str, view: View, /, **options: Any) -> Env:
    rendering.offer_backend()
    factory = _function(source) if isinstance(source, str) else source.fn
    if view.mode and "render_mode" in foreign.parameters_of(factory):
        options.setdefault("render_mode", view.mode)
    env = factory(**options)
    # An adapter to Gymnasium may pass on the attributes of the `dm_env` within it.
    if hasattr(env, "observation_spec") and not hasattr(env, "observation_space"):
        return foreign.DeepMindEnv(env, view)
    return rendering.with_view(foreign.AnyGym(env, task), view)


def _function(name: str) -> Factory:
    """Imports `module:function`."""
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
