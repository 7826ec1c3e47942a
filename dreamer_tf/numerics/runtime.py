"""Chooses the device and the precision, and imports TensorFlow, quietly and only when asked."""

import contextlib
import contextvars
import dataclasses
import gc
import logging
import math
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from dreamer_tf import hardware
from dreamer_tf.errors import UsageError
from dreamer_tf.numerics import cuda, namespaces

AUTO = "auto"  # The first GPU, or else the CPU.
# How `all` is stored. A stored `all` is the default of earlier runs, and so reads as `auto`.
EVERY_GPU = "gpu:all"
_ENTRY = re.compile(r"(?:/?(?:device:)?(cpu|gpu):)?([0-9]{1,2})")
PRECISION_NAMES = {"16": "float16", "bf16": "bfloat16", "32": "float32"}
_KERAS_POLICIES = {"16": "mixed_float16", "bf16": "mixed_bfloat16", "32": "float32"}
# For Keras' audio datasets, plots and data frames. They take a third of the time of its import.
_UNUSED = ("scipy.signal", "matplotlib.pyplot", "pandas")


@dataclasses.dataclass(frozen=True)
class Device:
    """Where a run computes.

    Attributes:
        name: The device's name on the console.
        problem: Why a GPU that is present is not used.
        replicas: TensorFlow's names of the devices that share each batch.
        capability: A GPU's compute capability.
    """

    gpu: bool
    name: str
    problem: str | None = None
    replicas: tuple[str, ...] = ()
    capability: cuda.Capability = (0, 0)

    def default_precision(self, prefers_bfloat16: bool = False) -> str:
        if prefers_bfloat16 and self.capability >= (8, 0):
            return "bf16"
        return "16" if self.gpu else "32"


class _Globals(NamedTuple):
    """Settings that hold for a whole process, with TensorFlow's and Keras' defaults."""

    policy: Any = "float32"
    tf32: bool = True
    filters_tracebacks: bool = True
    log_level: int = logging.NOTSET
    deterministic: bool = False

    @classmethod
    def present(cls) -> "_Globals":
        import keras
        import tensorflow as tf
        from tensorflow.python.framework import config  # Only switching determinism on is public.

        return cls(
            keras.config.dtype_policy(),
            tf.config.experimental.tensor_float_32_execution_enabled(),
            keras.config.is_traceback_filtering_enabled(),
            tf.get_logger().level,
            config.is_op_determinism_enabled(),
        )

    def apply(self) -> None:
        import keras
        import tensorflow as tf
        from tensorflow.python.framework import config

        (config.enable_op_determinism if self.deterministic else config.disable_op_determinism)()
        keras.config.set_dtype_policy(self.policy)
        tf.config.experimental.enable_tensor_float_32_execution(self.tf32)
        cuda.choose_programs(self.deterministic, self.tf32)
        if self.filters_tracebacks:
            keras.config.enable_traceback_filtering()
        else:
            keras.config.disable_traceback_filtering()
        tf.get_logger().setLevel(self.log_level)


@dataclasses.dataclass
class _Process:
    is_a_command: bool = False
    ours: _Globals | None = None  # Since the first `start`.


_process = _Process()


def parse_devices(text: str) -> tuple[str, list[int]]:
    """Returns `auto`, `all`, `cpu` or `gpu`, and the indices that were chosen."""
    entries = re.split(r"[\s,]+", text.lower().strip(" ,"))
    if entries in ([AUTO], ["all"], [EVERY_GPU], ["cpu"]):
        return entries[0].removeprefix("gpu:"), [0] * (entries == ["cpu"])
    matches = [match for entry in entries if (match := _ENTRY.fullmatch(entry))]
    if len(matches) < len(entries):
        raise ValueError("it should be auto, all, cpu, or a list such as 0,1 or cpu:0,cpu:1")
    kinds, indices = {match[1] or "gpu" for match in matches}, [int(match[2]) for match in matches]
    if len(kinds) > 1:
        raise ValueError("it mixes CPUs and GPUs")
    if len(set(indices)) < len(indices):
        raise ValueError("it names a device twice")
    return kinds.pop(), indices


def configure_environment() -> None:
    """Sets the variables that TensorFlow and Keras read on import. A user's own settings win."""
    os.environ["KERAS_BACKEND"] = "tensorflow"  # Beats ~/.keras/keras.json; no other backend works.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    cuda.prefer_pips_compiler()
    os.environ.setdefault("CUDA_CACHE_MAXSIZE", str(cuda.DRIVER_CACHE))
    if "avx2" in hardware.cpu_features():
        # TensorFlow enables oneDNN only on recent processors. Without it, convolutions take
        # nearly three times as long.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def claim_process() -> None:
    """Marks the process as a command's, which may hide GPUs, and import less of TensorFlow."""
    _process.is_a_command = True
    namespaces.defer()


def import_tensorflow() -> None:
    """Imports TensorFlow without the lines that it prints. No device is opened."""
    configure_environment()
    with quiet_stderr(), importing("tensorflow"):
        import keras  # noqa: F401
        import tensorflow.python.ops.numpy_ops.np_array_ops  # noqa: F401  Gives tensors `round`.


def start(
    gpu_growth: bool = True, deterministic: bool = False, devices: str = AUTO, tf32: bool = False
) -> Device:
    """Imports TensorFlow and returns the device. Call it before any module that imports it."""
    configure_environment()
    kind, indices = parse_devices(devices)
    if _process.is_a_command and kind != "cpu" and "tensorflow" not in sys.modules:
        cuda.keep_programs([0] if kind == AUTO else indices)
    import_tensorflow()
    import keras
    import tensorflow as tf

    with quiet_stderr():
        gpus = _open_devices(devices, gpu_growth)
    # Keras' traceback filter would wrap our errors, and slows tracing.
    deterministic |= _Globals.present().deterministic
    _process.ours = _Globals(keras.config.dtype_policy(), tf32, False, logging.ERROR, deterministic)
    _process.ours.apply()
    if not gpus:
        wanted = not indices and hardware.has_nvidia_card()
        problem = cuda.why_no_gpu(tf.test.is_built_with_cuda()) if wanted else None
        return Device(False, "CPU", problem, tuple(f"CPU:{index}" for index in indices))
    details = tf.config.experimental.get_device_details(gpus[0])
    return Device(
        gpu=True,
        name=f"GPU ({details.get('device_name', 'GPU')})",
        replicas=tuple(f"GPU:{index}" for index in range(1 if kind == AUTO else len(gpus))),
        capability=details.get("compute_capability") or (0, 0),
    )


def _open_devices(devices: str, gpu_growth: bool) -> list[Any]:
    """Returns the visible GPUs. Devices that are open already stay as they are."""
    import tensorflow as tf

    kind, indices = parse_devices(devices)
    gpus = tf.config.list_physical_devices("GPU")
    if kind == "gpu" and max(indices) >= len(gpus):
        raise UsageError(
            f"--devices {devices} names GPU {max(indices)}, but TensorFlow sees {len(gpus)}, "
            f"numbered from 0. Give --devices {AUTO}."
        )
    if indices:
        gpus = [gpus[index] for index in indices if kind == "gpu"]
    else:
        most = 1 if kind == AUTO and _process.is_a_command else None
        gpus = tf.config.get_visible_devices("GPU")[:most]
    cpu = tf.config.list_physical_devices("CPU")[0]
    if kind == "cpu" and max(indices) and not tf.config.get_logical_device_configuration(cpu):
        parts = [tf.config.LogicalDeviceConfiguration()] * (max(indices) + 1)
        tf.config.set_logical_device_configuration(cpu, parts)
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices(gpus, "GPU")  # Or TensorFlow would take memory on all.
        growths = map(tf.config.experimental.get_memory_growth, gpus)
        limits = map(tf.config.get_logical_device_configuration, gpus)
        if all(setting is None for setting in (*growths, *limits)):  # Or the program has chosen.
            for gpu in gpus:
                tf.config.experimental.set_memory_growth(gpu, gpu_growth)
    if indices and gpus != tf.config.get_visible_devices("GPU"):
        raise UsageError(f"--devices {devices} comes too late: TensorFlow has opened others.")
    tf.config.list_logical_devices()  # Opens the devices, which prints as well.
    return list(tf.config.get_visible_devices("GPU"))


def reserve_memory(size: float) -> None:
    """Gives TensorFlow's CPU allocator one stretch of so many bytes, which is free until written.

    It would otherwise gather ever larger stretches, and in time touch all of them.
    """
    import tensorflow as tf

    with tf.device("CPU"), contextlib.suppress(tf.errors.ResourceExhaustedError):
        tf.raw_ops.Empty(shape=[math.ceil(size / 2**20), 2**20], dtype=tf.uint8)


def set_threads_per_operation(count: int) -> None:
    """Sets intra-op threads, unless TF_NUM_INTRAOP_THREADS or an earlier `start` has."""
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(count))


def set_precision(precision: str) -> None:
    """Makes Keras layers that are created from now on compute in `16`, `bf16` or `32`."""
    import keras

    keras.config.set_dtype_policy(_KERAS_POLICIES[precision])


@contextlib.contextmanager
def in_float32() -> Iterator[None]:
    """Keras layers that are created in this block compute in float32."""
    import keras

    before = keras.config.dtype_policy()
    set_precision("32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


@contextlib.contextmanager
def settings_restored() -> Iterator[None]:
    """Applies our process-wide settings within the block, and restores the program's after it."""
    before = _Globals.present() if "keras" in sys.modules else _Globals()
    if ours := _process.ours:
        ours._replace(deterministic=ours.deterministic or before.deterministic).apply()
    try:
        yield
    finally:
        if "keras" in sys.modules:
            _process.ours = _process.ours and _Globals.present()
            before.apply()


@contextlib.contextmanager
def scoped(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    """Gives `variable` the `value` within the block and its thread."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def is_float16() -> bool:
    """Whether layers that are created now compute in float16, so that losses must be scaled."""
    import keras

    return bool(keras.config.dtype_policy().compute_dtype == "float16")


@contextlib.contextmanager
def importing(module: str) -> Iterator[None]:
    """Spares the garbage collector the half a million objects that a first import leaves.

    It spares all older ones too. So a program, which may later drop an agent, gets this only once.
    """
    if (module if _process.is_a_command else "tensorflow") in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    hidden = [name for name in _UNUSED if _process.is_a_command and name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def quiet_stderr() -> Iterator[None]:
    """Hides what native code prints before it reads its log level, unless the user lowered it."""
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "0":
        yield
        return
    sys.stderr.flush()
    original = os.dup(2)
    with open(os.devnull, "wb") as hidden:
        os.dup2(hidden.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
