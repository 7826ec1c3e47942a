"""Finds an OpenGL backend with which MuJoCo can render, without a display if need be."""

import contextlib
import functools
import importlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from dreamer_tf.envs.images import IMAGE_SIDE
from dreamer_tf.errors import RunError, UsageError
from dreamer_tf.numerics.runtime import parse_devices

# dm_control binds its backend on import, and a broken one can crash or hang. So each is tried in
# a process of its own. MuJoCo finds the EGL device of a CUDA one, but dm_control must be told.
_PROBE = """
import ctypes, json, os
index = None
if os.environ["MUJOCO_GL"] == "egl":
    from mujoco import egl
    address = lambda display: ctypes.cast(display, ctypes.c_void_p).value
    displays = [
        address(egl.EGL.eglGetPlatformDisplayEXT(egl.EGL.EGL_PLATFORM_DEVICE_EXT, device, None))
        for device in egl.EGL.eglQueryDevicesEXT()
    ]
    if (chosen := address(egl.create_initialized_egl_device_display())) in displays:
        os.environ["MUJOCO_EGL_DEVICE_ID"] = index = str(displays.index(chosen))
from dm_control import mujoco
from OpenGL import GL
physics = mujoco.Physics.from_xml_string("<mujoco/>")
physics.render(8, 8)
with physics.contexts.gl.make_current() as context:
    print(json.dumps([context.call(GL.glGetString, GL.GL_RENDERER).decode(), index]))
physics.free()
"""
_DEVICE = "MUJOCO_EGL_DEVICE_ID"  # To MuJoCo, a CUDA device's number; to dm_control, EGL's.
_SOFTWARE = ("llvmpipe", "softpipe", "swrast", "software")
_PROBE_SECONDS = 120
_BINDERS = ("mujoco", "dm_control")  # These read MUJOCO_GL once, as they are imported.
_OFF = "off"
_GYMNASIUM_SIDE = 480  # Of a MuJoCo frame, unless an environment asks for another.

_failure: RunError | None = None  # Why `offer_backend` had none to offer.
_renderer: str | None = None  # The OpenGL renderer of the last backend that worked.
_egl_index: str | None = None


class View(NamedTuple):
    """How to render frames. The size, the camera and the quality apply only to MuJoCo.

    Attributes:
        mode: `rgb_array`, `human`, or None if we ask for no frames.
        needs_camera: Whether `camera` is an error for an environment without MuJoCo.
        quality: As for `--render_quality`.
    """

    mode: str | None = None
    height: int = IMAGE_SIDE
    width: int = IMAGE_SIDE
    camera: int | str | None = None
    needs_camera: bool = True
    quality: str = "full"


@functools.cache
def choose_backend() -> str:
    """Sets `MUJOCO_GL`, for this process and its workers, and returns it. A user's value wins."""
    if _failure:
        raise _failure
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


def draw_on(devices: str) -> None:
    """Makes EGL render on the first of these GPUs. By default it takes the first that CUDA sees."""
    kind, indices = parse_devices(devices)
    if kind == "gpu" and indices[0]:
        os.environ.setdefault(_DEVICE, str(indices[0]))


def backend_in_use() -> str | None:
    """Returns `MUJOCO_GL` with its renderer, if MuJoCo has been imported and may render."""
    backend = os.environ.get("MUJOCO_GL")
    if "mujoco" not in sys.modules or backend in (None, _OFF):
        return None
    return f"{backend} on {_renderer}" if _renderer else backend


def is_software() -> bool:
    """Whether a backend has been chosen that draws on the CPU."""
    return any(name in (_renderer or "").lower() for name in _SOFTWARE)


def missing_backend() -> str:
    """Returns a line to add to a crash of a user's code, if that had to do without a backend."""
    return f"\nIf it tried to draw with MuJoCo: {_failure}" if _failure else ""


def load_dm_control(renders: bool) -> None:
    """Imports dm_control with a backend, or else with no OpenGL at all."""
    if renders:
        choose_backend()
    with _variable(_DEVICE, _egl_index) if renders else switched_off():
        if renders:
            _rebind()
        importlib.import_module("dm_control.mujoco")


def offer_backend() -> None:
    """Prepares the process for a user's code, which may render at any time.

    Trying backends takes a second or two, so it waits until MuJoCo is imported, if it ever is.
    """
    if sys.modules.keys() & _BINDERS:
        _settle_backend()
        with contextlib.suppress(Exception):  # The code may never draw.
            _rebind()
    elif _ImportWatcher not in sys.meta_path:
        sys.meta_path.insert(0, _ImportWatcher)


def hide_windows() -> None:
    """Keeps pygame off the screen. Many environments draw with it, and it complains on a server."""
    # The dummy driver needs no display either, but some take it as a wish not to draw.
    os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


def switched_off() -> contextlib.AbstractContextManager[None]:
    """MuJoCo and dm_control load no OpenGL if they are first imported in this block."""
    return _variable("MUJOCO_GL", _OFF)


@contextlib.contextmanager
def _variable(name: str, value: str | None) -> Iterator[None]:
    """Sets an environment variable for the block, unless `value` is None."""
    before = os.environ.get(name)
    os.environ.update({name: value} if value else {})
    try:
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update({name: before} if before else {})


def first_frame(env: gym.Env[Any, Any]) -> np.ndarray:
    """Switches rendering on, and tries it."""
    frame: Any = None
    if env.render_mode is None and "rgb_array" in env.metadata.get("render_modes", ()):
        env.unwrapped.render_mode = "rgb_array"
    env.reset(seed=0)
    try:
        frame = env.render()
    except NotImplementedError:
        pass
    except gym.error.DependencyNotInstalled as error:
        raise UsageError(f"The environment cannot render: {error}") from None
    if not isinstance(frame, np.ndarray) or frame.dtype != np.uint8 or frame.ndim not in (2, 3):
        raise UsageError(
            "The environment cannot render: its render() returns no array of bytes. It needs "
            "the render mode rgb_array for image observations and videos."
        )
    return frame


def with_view(env: Any, view: View, resize: bool = False) -> Any:
    """Returns `env`, with the camera of `view` if it draws with Gymnasium's MuJoCo renderer.

    Args:
        resize: Whether to render at the size of `view`, unless the environment has set a size.
    """
    renderer = getattr(env.unwrapped, "mujoco_renderer", None)
    if renderer is None:
        if view.camera is not None and view.needs_camera:
            raise UsageError("--camera is for MuJoCo's renderer, which this environment lacks.")
        return env
    coarsen(renderer.model, view.quality)
    if view.camera is not None:
        require_camera(camera := view.camera, renderer.model)
        renderer.camera_id = renderer.model.camera(camera).id if isinstance(camera, str) else camera
    if view.mode == "rgb_array":
        choose_backend()
        _keep_in_own_context(renderer)
        if resize and not renderer.viewer and renderer.height == renderer.width == _GYMNASIUM_SIDE:
            renderer.height, renderer.width = view.height, view.width
            buffer = renderer.model.vis.global_
            buffer.offheight = max(buffer.offheight, view.height)
            buffer.offwidth = max(buffer.offwidth, view.width)
    return env


def _keep_in_own_context(renderer: Any) -> None:
    """Keeps a renderer in its GL context. Gymnasium uses any current one, and blackens others."""
    render, close = renderer.render, renderer.close

    def render_here(*arguments: Any, **options: Any) -> Any:
        if renderer.viewer:
            renderer.viewer.make_context_current()
        return render(*arguments, **options)

    def close_here() -> None:
        if renderer.viewer:
            renderer.viewer.make_context_current()
            renderer.viewer.con.free()
        close()
        renderer.viewer = None

    renderer.render, renderer.close = render_here, close_here


def coarsen(model: Any, quality: str) -> None:
    """Lowers the visual quality of a MuJoCo model, which must not have been drawn yet."""
    if quality != "full":
        detail = model.vis.quality
        detail.shadowsize, detail.numslices, detail.numstacks, detail.numquads = 256, 8, 4, 1
    if quality == "plain":
        model.light_castshadow[:] = model.mat_reflectance[:] = 0


def require_camera(camera: int | str, model: Any) -> None:
    """Refuses a camera that a MuJoCo model lacks. Gymnasium would take the free one instead."""
    names = [model.camera(index).name for index in range(model.ncam)]
    if camera not in (*names, *range(-1, model.ncam)):
        known = "".join(f", {index} ({name})" for index, name in enumerate(names))
        raise UsageError(f"There is no camera {camera}, only -1 (free){known}.")


class _ImportWatcher:
    """An import finder that finds nothing, but settles the backend before MuJoCo reads it."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name in _BINDERS:
            _settle_backend()


def _settle_backend() -> None:
    """Chooses MuJoCo's backend. With none, drawing raises, where MuJoCo's default would abort."""
    global _failure
    try:
        if not os.environ.get("MUJOCO_GL"):
            os.environ["MUJOCO_GL"] = choose_backend()
    except RunError as error:
        _failure, os.environ["MUJOCO_GL"] = error, _OFF


def _rebind() -> None:
    """Makes modules that were imported under another `MUJOCO_GL` take the present one."""
    if (backend := os.environ["MUJOCO_GL"]) == _OFF:
        return
    if (bound := sys.modules.get("dm_control._render")) and backend != bound.BACKEND:
        importlib.reload(bound)
    bound = sys.modules.get("mujoco.rendering.classic.gl_context")
    if bound and backend != getattr(bound, "_MUJOCO_GL", backend):
        vars(sys.modules["mujoco"])["GLContext"] = importlib.reload(bound).GLContext


def _try(backend: str) -> str | None:
    """Draws one frame with `backend` in a subprocess, and returns what went wrong, or None."""
    global _renderer, _egl_index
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
        _renderer, _egl_index = json.loads(result.stdout.splitlines()[-1])
        return None
    # What follows "Exception ignored" comes from clean-up after the real error.
    lines = result.stderr.split("Exception ignored")[0].strip().splitlines()
    return lines[-1] if lines else f"exit status {result.returncode}"
