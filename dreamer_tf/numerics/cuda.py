"""What an NVIDIA card needs before TensorFlow starts, and what to tell its user."""

import atexit
import contextlib
import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path

Capability = tuple[int, int]  # Such as (8, 9).

# The last major capability for which TensorFlow's wheel holds all kernels as machine code. Its
# build lists 9.0 too, but for that, most kernels are only PTX.
NEWEST_BUILT = 8
DRIVER_CACHE = 2**32  # The most that the driver allows. Its default does not hold TensorFlow.
_LEAST_ROOM = 2**30
_COMPILERS = ("tensorflow", "nvidia-cuda-nvcc-cu12", "nvidia-cudnn-cu12", "nvidia-cublas-cu12")
_COMPILER_VARIABLES = ("XLA_FLAGS", "TF_XLA_FLAGS", "NVIDIA_TF32_OVERRIDE")

_programs: Path | None = None  # This process's link to the programs of its present switches.


def prefer_pips_compiler() -> None:
    """XLA would take a system's `ptxas` first, which may be too old or too new for the card."""
    if folder := _package_folder("cuda_nvcc"):
        _add_flag("XLA_FLAGS", "--xla_gpu_cuda_data_dir", folder)


def keep_programs(indices: Sequence[int]) -> None:
    """Makes XLA reuse what it has compiled for these cards, or for all, in earlier runs.

    XLA's own keys hold only a program's source, so each way to compile it needs its own folder.
    TensorFlow reads that name once, as it is imported. It gets a link that `choose_programs` sets.
    """
    global _programs
    cards = {name for index, name in enumerate(_card_names()) if index in indices or not indices}
    if len(cards) != 1 or "persistent_cache" in os.environ.get("TF_XLA_FLAGS", ""):
        return
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    folder = home / "dreamer-tf" / re.sub(r"[^\w.]+", "-", f"{cards.pop()} {_compiler_digest()}")
    with contextlib.suppress(OSError):  # XLA fails a program that it cannot store.
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > _LEAST_ROOM:
            _programs = folder / f"process-{uuid.uuid4().hex}"
            atexit.register(_remove_link, _programs)
            _add_flag("TF_XLA_FLAGS", "--tf_xla_persistent_cache_directory", _programs)
            _add_flag("TF_XLA_FLAGS", "--tf_xla_persistent_cache_device_types", "GPU")


def choose_programs(deterministic: bool, tf32: bool) -> None:
    """Gives XLA only those kept programs that were compiled with these switches."""
    if _programs:
        name = f"deterministic-{deterministic}-tf32-{tf32}".lower()
        _remove_link(_programs)
        with contextlib.suppress(OSError):  # With no link, XLA makes a folder for this process.
            _programs.with_name(name).mkdir(exist_ok=True)
            _programs.symlink_to(name)


def forget_programs() -> bool:
    """Deletes what `keep_programs` has kept. Returns whether there was any."""
    files = list(_programs.glob("*.pb")) if _programs else []
    for file in files:
        file.unlink(missing_ok=True)
    return bool(files)


def why_no_gpu(built_with_cuda: bool) -> str:
    """Explains why TensorFlow sees no GPU on a machine that has one."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides it"
    if not built_with_cuda:
        return "this TensorFlow was built without CUDA"
    try:
        status = ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError:
        return "the NVIDIA driver (libcuda.so.1) is not installed"
    if status:
        return f"the NVIDIA driver failed to start (CUDA error {status}); check nvidia-smi"
    if not _package_folder("cudnn"):
        return "the CUDA libraries are missing; run pip install '.[gpu]' in the checkout"
    return "TensorFlow could not load the CUDA libraries; TF_CPP_MIN_LOG_LEVEL=0 shows its log"


def _compiler_digest() -> str:
    """A short hash of the packages and variables that decide what XLA makes of a program."""
    versions = [
        each.version for name in _COMPILERS for each in importlib.metadata.distributions(name=name)
    ]
    variables = [os.environ.get(name, "") for name in _COMPILER_VARIABLES]
    return hashlib.sha256(repr((versions, variables)).encode()).hexdigest()[:12]


def _remove_link(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _card_names() -> list[str]:
    """The names of the cards that CUDA sees, in its order."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    named = (i for i in range(count.value) if not driver.cuDeviceGetName(name, len(name), i))
    return [name.value.decode() for _ in named]


def _package_folder(name: str) -> Path | None:
    """The folder of one of pip's `nvidia-*` packages, if it is installed."""
    spec = importlib.util.find_spec("nvidia") and importlib.util.find_spec(f"nvidia.{name}")
    return Path(next(iter(spec.submodule_search_locations or ()))) if spec else None


def _add_flag(variable: str, flag: str, value: Path | str) -> None:
    """Appends a flag to the variable, unless the user has given it or named a file of flags."""
    given = os.environ.get(variable, "").strip()
    if flag not in given and given[:2] in ("", "--"):
        os.environ[variable] = f"{given} {flag}='{value}'".lstrip()
