"""Finds users' modules, and the environments that Gymnasium has registered."""

import contextlib
import importlib
import os
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
from gymnasium.envs import registration

from dreamer_tf.envs.rendering import require_camera
from dreamer_tf.errors import UsageError, suggestion


def module_name(typed: str) -> str:
    """The dotted name of a module that may have been typed as a relative path."""
    return typed.removesuffix(".py").strip("./").replace("/", ".") or "_"


def import_module(name: str) -> types.ModuleType:
    """From the current folder too."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    try:
        return importlib.import_module(module_name(name))
    except ModuleNotFoundError as error:
        raise UsageError(f"Cannot import {name} from {os.getcwd()}: {error}.") from None


def usable_ids() -> list[str]:
    """Gymnasium also lists retired MuJoCo versions, with an entry point that only raises."""
    return [
        name
        for name, spec in gym.registry.items()
        if not getattr(spec.entry_point, "__name__", "").startswith("_raise")
    ]


def installed_id(asked: str) -> str:
    """That id, or the newest version if it is retired or has none."""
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


def is_built_in(asked: str) -> bool:
    """False if a module other than Gymnasium has registered that id, or what stands in for it."""
    try:
        entry_point = gym.registry[installed_id(asked)].entry_point
    except UsageError:
        return True  # Opening it runs nothing, and says that it is unknown.
    return isinstance(entry_point, str) and entry_point.startswith("gymnasium.envs.")


def is_mujoco(name: str) -> bool:
    return "mujoco" in str(registration.spec(name).entry_point)


def camera_option(camera: int | str | None) -> dict[str, int | str]:
    """For Gymnasium's MuJoCo environments."""
    if camera is None:
        return {}
    return {"camera_name" if isinstance(camera, str) else "camera_id": camera}


def make(name: str, options: Mapping[str, Any]) -> gym.Env[Any, Any]:
    if is_mujoco(name):
        import mujoco

        mujoco.set_mju_user_warning(_warn_for_mujoco)
    # The checker would only repeat, as warnings, what the guard reports.
    env: Any = gym.make(name, **{"disable_env_checker": True, **options})
    if is_mujoco(name) and (camera := options.get("camera_name", options.get("camera_id"))):
        require_camera(camera, env.unwrapped.model)
    return env


@contextlib.contextmanager
def plain_refusals(name: str) -> Iterator[None]:
    """While the environment `name` opens, a wrong keyword or a missing package is one line."""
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
    """MuJoCo itself would leave a log in the current folder, and chide Gymnasium's own models."""
    if "is deprecated" not in text:
        print(f"Warning: MuJoCo: {text}", file=sys.stderr)
