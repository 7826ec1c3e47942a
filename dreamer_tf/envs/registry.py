"""Finds users' modules, and the environments that Gymnasium has registered."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.machinery
import os
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
from gymnasium.envs import registration

from dreamer_tf.envs import rendering
from dreamer_tf.envs.adapters import foreign
from dreamer_tf.errors import UsageError, suggestion


def module_name(typed: str) -> str:
    """The dotted name of a module that may have been typed as a relative path."""
    return typed.removesuffix(".py").strip("./").replace("/", ".") or "_"


def find_module(name: str) -> str | None:
    """Where the top-level package of that module lies, if anywhere. Imports nothing."""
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
    """The registered ids, without retired MuJoCo versions, whose entry points only raise."""
    return [
        name
        for name, spec in gym.registry.items()
        if not getattr(spec.entry_point, "__name__", "").startswith("_raise")
    ]


def installed_id(asked: str) -> str:
    """The id that was asked for, or the newest version if it is retired or has none."""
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
    """The installed id for `id`, or for `module:id` once that module has been imported."""
    module, _, identifier = name.rpartition(":")
    if module:
        import_module(module)
    return installed_id(identifier)


def is_built_in(asked: str) -> bool:
    """Whether Gymnasium itself, and no other module, has registered that id or its stand-in."""
    try:
        source = gym.registry[installed_id(asked)].entry_point
    except UsageError:
        return True  # Opening it runs nothing, and says that it is unknown.
    return isinstance(source, str) and source.startswith("gymnasium.envs.")


def entry_point(identifier: str, renders: bool) -> Any:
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


def make(identifier: str, options: Mapping[str, Any], render_mode: str | None) -> gym.Env[Any, Any]:
    """`gym.make` for any form of the Gym interface, with `render_mode` if the class takes it."""
    creator = entry_point(identifier, renders=render_mode == "rgb_array")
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


def _adapted(creator: Any, identifier: str, /, **options: Any) -> gym.Env[Any, Any]:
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
    """Prints a warning of MuJoCo, which would write a log file, unless it is on a deprecation."""
    if "is deprecated" not in text:
        print(f"Warning: MuJoCo: {text}", file=sys.stderr)
