"""Finds an OpenGL backend with which MuJoCo can render, without a display if need be."""

import functools
import importlib
import os
import subprocess
import sys
from typing import Any

from dreamer_tf.errors import RunError, UsageError

# dm_control binds its backend on import, and a broken one can crash or hang. So each is tried in
# a process of its own.
_PROBE = """
from dm_control import mujoco
physics = mujoco.Physics.from_xml_string("<mujoco/>")
physics.render(8, 8)
physics.free()
"""
_PROBE_SECONDS = 120


@functools.cache
def choose_backend() -> str:
    """Sets `MUJOCO_GL`, for this process and its workers, and returns it. A user's value wins."""
    chosen = os.environ.get("MUJOCO_GL")
    backends = [chosen] if chosen else ["glfw"] if sys.platform == "darwin" else ["egl", "osmesa"]
    problems = []
    for backend in backends:
        if (problem := _try(backend)) is None:
            os.environ["MUJOCO_GL"] = backend
            return backend
        problems.append(f"{backend} ({problem})")
    if chosen:
        raise RunError(f"Cannot render with MUJOCO_GL={problems[0]}. Unset it to try the others.")
    raise RunError(
        f"Cannot render with {' or '.join(problems)}. "
        "On Debian or Ubuntu: sudo apt-get install libegl1 libgl1 libgl1-mesa-dri libosmesa6"
    )


def load_dm_control(renders: bool) -> str | None:
    """Imports dm_control with a backend, whose name it returns, or else with no OpenGL at all."""
    backend = choose_backend() if renders else None
    if "dm_control._render" not in sys.modules:
        import_with(backend, "dm_control.mujoco")
    elif renders and backend != (bound := sys.modules["dm_control._render"]).BACKEND:
        importlib.reload(bound)  # An earlier task of this process had no need to render.
    return backend


def offer_backend() -> None:
    """To a user's code, which may render with dm_control. That is not imported for it."""
    choose_backend()
    if "dm_control._render" in sys.modules:
        load_dm_control(renders=True)


def import_with(backend: str | None, module: str) -> None:
    """MuJoCo and dm_control load the library that `MUJOCO_GL` names as they are imported."""
    chosen = os.environ.get("MUJOCO_GL")
    os.environ["MUJOCO_GL"] = backend or "off"
    try:
        importlib.import_module(module)
    finally:
        del os.environ["MUJOCO_GL"]
        os.environ.update({"MUJOCO_GL": chosen} if chosen else {})


def require_camera(camera: int | str, model: Any) -> None:
    """`model` is MuJoCo's. Gymnasium would answer an unknown name with the free camera."""
    names = [model.camera(index).name for index in range(model.ncam)]
    if camera not in (*names, *range(-1, model.ncam)):
        known = "".join(f", {index} ({name})" for index, name in enumerate(names))
        raise UsageError(f"There is no camera {camera}, only -1 (free){known}.")


def hide_windows() -> None:
    """Or pygame, with which many environments draw, complains on a server."""
    for driver in ("AUDIO", "VIDEO"):
        os.environ.setdefault(f"SDL_{driver}DRIVER", "dummy")


def _try(backend: str) -> str | None:
    """Returns what went wrong, if anything did."""
    try:
        result = subprocess.run(
            [sys.executable, "-P", "-c", _PROBE],  # -P imports nothing from the current folder.
            env=os.environ | {"MUJOCO_GL": backend},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"no frame within {_PROBE_SECONDS} s"
    if result.returncode == 0:
        return None
    # What follows "Exception ignored" comes from clean-up after the real error.
    lines = result.stderr.split("Exception ignored")[0].strip().splitlines()
    return lines[-1] if lines else f"exit status {result.returncode}"
