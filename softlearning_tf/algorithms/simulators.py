"""Opens a bare Gymnasium or Control Suite environment by the original's names."""

import copy
import importlib
import math
import os
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs import registration

from dreamer_tf.envs import rendering
from dreamer_tf.errors import RunError, UsageError, suggestion
from dreamer_tf.runs.console import Console
from softlearning_tf.algorithms.config import NOT_PORTED, EnvironmentConfig, View, not_ported
from softlearning_tf.algorithms.multi_goal import MultiGoal

Env = gym.Env[Any, Any]


def open_simulator(config: EnvironmentConfig, view: View | None, seed: int) -> Env:
    """With a `view`, it can render."""
    if config.kwargs.env is not None:
        return copy.deepcopy(config.kwargs.env)  # Training and evaluation each need their own.
    try:
        if config.universe == "dm_control":
            return _open_control_suite(config, view, seed)
        return _open_gym(config, view)
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):
            raise
        reason = str(error).partition(" was raised from")[0]
        raise UsageError(f"{config.domain} refuses one of its kwargs: {reason}.") from None
    except gym.error.DependencyNotInstalled as error:
        raise UsageError(f"Cannot open {config.domain}: {error}") from None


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


def _gym_id(config: EnvironmentConfig) -> tuple[str, str]:
    """The id that was asked for, and the one to use. `module:Name` imports the module first."""
    module, _, domain = config.domain.rpartition(":")
    if module:
        try:
            importlib.import_module(module.lstrip(".") or "_")
        except ModuleNotFoundError as error:
            raise UsageError(f"Cannot import {module}: {error}.") from None
    spellings = (f"{domain}-{config.task}", domain + config.task)
    # Gymnasium lists retired MuJoCo versions, with an entry point that only raises.
    usable = {
        name: spec
        for name, spec in gym.registry.items()
        if not getattr(spec.entry_point, "__name__", "").startswith("_raise")
    }
    if found := next((name for name in spellings if name in usable), None):
        return found, found
    versions = {s.version: name for name, s in usable.items() if name == f"{domain}-v{s.version}"}
    old = config.task.removeprefix("Parameterizable-").removeprefix("v")
    if versions and old.isdecimal() and int(old) < (newest := max(v or 0 for v in versions)):
        return spellings[0], versions[newest]
    raise UsageError(f"Unknown environment {spellings[0]}.{suggestion(spellings[0], usable)}")


def _open_gym(config: EnvironmentConfig, view: View | None) -> Env:
    options = dict(config.kwargs.model_extra or {})
    if config.domain == "MultiGoal":
        return MultiGoal(**options)
    name = _gym_id(config)[1]
    if config.kwargs.unwrap_time_limit:
        options.setdefault("max_episode_steps", -1)
    is_mujoco = "mujoco" in str(registration.spec(name).entry_point)
    if view:
        for driver in ("AUDIO", *(() if view.mode == "human" else ("VIDEO",))):
            # Or pygame complains on a server.
            os.environ.setdefault(f"SDL_{driver}DRIVER", "dummy")
        options["render_mode"] = view.mode or "rgb_array"
        if is_mujoco and view.mode != "human":
            rendering.choose_backend()
            options |= {"width": view.width, "height": view.height}
            if view.camera_id is not None:
                options["camera_name" if isinstance(view.camera_id, str) else "camera_id"] = (
                    view.camera_id
                )
    if is_mujoco:
        import mujoco

        mujoco.set_mju_user_warning(_warn_for_mujoco)
    # The checker would only repeat, as warnings, what the guard reports.
    return gym.make(name, disable_env_checker=True, **options)


def _warn_for_mujoco(text: str) -> None:
    """MuJoCo itself would leave a log in the current folder, and chide Gymnasium's own models."""
    if "is deprecated" not in text:
        Console().warn(f"MuJoCo: {text}")


def _control_suite_names(config: EnvironmentConfig, needs_frames: bool) -> tuple[str, str]:
    try:
        rendering.choose_backend()
    except RunError:
        if needs_frames:
            raise
        os.environ["MUJOCO_GL"] = "off"
    from dreamer_tf.envs import control_suite

    known = {" ".join(pair) for pair in control_suite.tasks().values()}
    if (name := f"{config.domain} {config.task}") not in known:
        raise UsageError(f"Unknown Control Suite domain and task {name}.{suggestion(name, known)}")
    return config.domain, config.task


def _open_control_suite(config: EnvironmentConfig, view: View | None, seed: int) -> Env:
    names = _control_suite_names(config, needs_frames=view is not None)
    from dreamer_tf.envs.control_suite import ControlSuite

    options = dict(config.kwargs.model_extra or {})
    if config.kwargs.unwrap_time_limit:
        options.setdefault("time_limit", math.inf)
    view = view or View()
    frame = {"width": view.width, "height": view.height, "camera_id": view.camera_id or 0}
    return ControlSuite(*names, seed % 2**32, options, frame)
