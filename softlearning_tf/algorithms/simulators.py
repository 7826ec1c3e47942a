"""Opens a bare Gymnasium or Control Suite environment by the original's names."""

import copy
import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from dreamer_tf.consent import Code
from dreamer_tf.envs import registry, rendering
from dreamer_tf.errors import UsageError, suggestion
from softlearning_tf.algorithms.config import NOT_PORTED, EnvironmentConfig, View, not_ported
from softlearning_tf.algorithms.multi_goal import MultiGoal

Env = gym.Env[Any, Any]


def open_simulator(config: EnvironmentConfig, view: View | None, seed: int) -> Env:
    """With a `view`, it can render."""
    if config.kwargs.env is not None:
        return copy.deepcopy(config.kwargs.env)  # Training and evaluation each need their own.
    with registry.plain_refusals(config.domain):
        if config.universe == "dm_control":
            return _open_control_suite(config, view, seed)
        return _open_gym(config, view)


def check_name(config: EnvironmentConfig, say: Callable[[str], None]) -> None:
    """Refuses an unknown environment, and says so if a retired one is replaced."""
    if config.domain in NOT_PORTED:
        raise not_ported(config.domain)
    if isinstance(config.kwargs.env, str):
        raise UsageError(
            "kwargs.env is only the text of an environment object. Register the environment with "
            "Gymnasium, and name it by domain and task."
        )
    if config.kwargs.env is not None or config.domain == "MultiGoal":
        return
    if config.universe == "dm_control":
        _control_suite_names(config, needs_frames=False)
        return
    asked, installed = _gym_id(config)
    if asked != installed:
        say(f"{asked} is not in this Gymnasium, so {installed} takes its place.")


def code_of(config: EnvironmentConfig) -> Code:
    """What opening it runs. Our own options, such as the keys to observe, never reach that."""
    settings = {
        "environment": f"{config.domain}-{config.task}",
        "kwargs": config.kwargs.model_extra,
    }
    if config.universe == "dm_control" or config.domain == "MultiGoal":
        return Code(settings, is_built_in=True)
    module, _, domain = config.domain.rpartition(":")
    ids = f"{domain}-{config.task}".replace("-Parameterizable-", "-"), domain + config.task
    return Code(settings, module, not module and all(map(registry.is_built_in, ids)))


def _gym_id(config: EnvironmentConfig) -> tuple[str, str]:
    """The id that was asked for, and the one to use. `module:Name` imports the module first."""
    module, _, domain = config.domain.rpartition(":")
    if module:
        registry.import_module(module)
    asked, usable = f"{domain}-{config.task}", registry.usable_ids()
    if found := next((name for name in (asked, domain + config.task) if name in usable), None):
        return found, found
    return asked, registry.installed_id(asked.replace("-Parameterizable-", "-"))


def _open_gym(config: EnvironmentConfig, view: View | None) -> Env:
    options = dict(config.kwargs.model_extra or {})
    if config.domain == "MultiGoal":
        return MultiGoal(**options)
    name = _gym_id(config)[1]
    if config.kwargs.unwrap_time_limit:
        options.setdefault("max_episode_steps", -1)
    if view:
        options["render_mode"] = view.mode or "rgb_array"
    if view and view.mode != "human":
        rendering.hide_windows()
        if registry.is_mujoco(name):
            rendering.choose_backend()
            options |= {"width": view.width, "height": view.height}
            options |= registry.camera_option(view.camera_id)
    return registry.make(name, options)


def _control_suite_names(config: EnvironmentConfig, needs_frames: bool) -> tuple[str, str]:
    rendering.load_dm_control(needs_frames)
    from dreamer_tf.envs import control_suite

    known = {" ".join(pair) for pair in control_suite.tasks().values()}
    if (name := f"{config.domain} {config.task}") not in known:
        raise UsageError(f"Unknown Control Suite domain and task {name}.{suggestion(name, known)}")
    return config.domain, config.task


def _open_control_suite(config: EnvironmentConfig, view: View | None, seed: int) -> Env:
    names = _control_suite_names(config, needs_frames=view is not None)
    from dreamer_tf.envs import control_suite

    options = dict(config.kwargs.model_extra or {})
    if config.kwargs.unwrap_time_limit:
        options.setdefault("time_limit", math.inf)
    view = view or View()
    frame = {"width": view.width, "height": view.height, "camera_id": view.camera_id or 0}
    return control_suite.load(*names, seed % 2**32, options, frame)
