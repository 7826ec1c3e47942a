import ctypes
import gc
import mmap
import os
import platform
import re
import struct
import subprocess
import sys
import types
import weakref
from pathlib import Path

import keras
import pytest
import tensorflow as tf

from dreamer_tf import hardware
from dreamer_tf.engine.device import warnings_on
from dreamer_tf.envs import rendering
from dreamer_tf.numerics import cuda, runtime


@pytest.mark.parametrize(
    ("visible", "built", "driver", "libraries", "reason"),
    [
        ("", True, 0, True, "CUDA_VISIBLE_DEVICES"),
        ("0", False, 0, True, "built without CUDA"),
        ("0", True, None, True, "driver .* not installed"),
        ("0", True, 803, True, "CUDA error 803"),
        ("0", True, 0, False, r"\[gpu\]"),
        ("0", True, 0, True, "TF_CPP_MIN_LOG_LEVEL=0"),
    ],
)
def test_says_why_a_gpu_is_unusable(monkeypatch, visible, built, driver, libraries, reason):
    def load(name):
        if driver is None:
            raise OSError(name)
        return types.SimpleNamespace(cuInit=lambda flags: driver)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(ctypes, "CDLL", load)
    monkeypatch.setattr(cuda, "_package_folder", lambda name: libraries)
    assert re.search(reason, cuda.why_no_gpu(built))


@pytest.mark.parametrize("card", [False, True])
def test_only_a_card_that_is_there_is_a_problem(monkeypatch, card):
    monkeypatch.setattr(hardware, "has_nvidia_card", lambda: card)
    device = runtime.start()
    assert (device.gpu, device.default_precision(), bool(device.problem)) == (False, "32", card)


def test_garbage_is_collected_after_any_number_of_starts():
    def cycle():
        pass

    cycle.itself = cycle
    alive = weakref.ref(cycle)
    runtime.start()
    runtime.import_tensorflow()
    del cycle
    gc.collect()
    assert (alive(), gc.isenabled()) == (None, True)


_AFTER_A_COMMANDS_START = """
import concurrent.futures, importlib, inspect, pkgutil, sys
from dreamer_tf.numerics import runtime
runtime.claim_process()
runtime.start()
import keras, tensorflow as tf
tf.nn.relu, inspect.stack()  # That looks into every module.
unused = "tensorflow.lite.python.lite", "tensorflow.python.keras", "tensorflow_probability"
assert not {*unused, "IPython", "matplotlib", "scipy.sparse"} & set(sys.modules)
with concurrent.futures.ThreadPoolExecutor(4) as threads:
    [converter] = set(threads.map(lambda _: tf.lite.TFLiteConverter, range(4)))
assert converter is sys.modules[unused[0]].TFLiteConverterV2
assert "stft" in dir(tf.signal) and not hasattr(tf.audio, "stft")
from tensorflow.compat.v1.nn import relu
assert relu is tf.nn.relu and tf.compat.v1.app.flags and round(tf.constant(1.7)) == 2
tf.keras.Sequential([keras.Input([2]), keras.layers.Dense(3)]).save(sys.argv[1])
assert keras.saving.load_model(sys.argv[1]).count_params() == 9
for _, name, _ in pkgutil.walk_packages(tf._api.v2.__path__, "tensorflow._api.v2."):
    namespace = importlib.import_module(name)
    assert all(hasattr(namespace, x) for x in dir(namespace))
for _, name, _ in pkgutil.iter_modules(tf._api.v2.__path__):
    assert name == "v2" or "/_api/" in getattr(tf, name).__file__
"""


@pytest.mark.slow
def test_a_command_imports_only_what_it_uses_and_own_code_may_use_the_rest(tmp_path):
    command = [sys.executable, "-c", _AFTER_A_COMMANDS_START, tmp_path / "model.keras"]
    subprocess.run(command, check=True)


@pytest.mark.parametrize(
    ("capability", "renderer", "v3_precision", "warnings"),
    [
        ((7, 0), "Tesla V100", "16", []),
        ((8, 9), "llvmpipe (LLVM 15)", "bf16", ["in software"]),
        ((9, 0), None, "bf16", ["capability 9.0"]),
        ((12, 0), None, "bf16", ["capability 12.0"]),
    ],
)
def test_what_follows_from_a_card(capability, renderer, v3_precision, warnings, monkeypatch):
    monkeypatch.setattr(rendering, "_renderer", renderer)
    device = runtime.Device(True, "GPU", capability=capability)
    assert (device.default_precision(), device.default_precision(True)) == ("16", v3_precision)
    assert all(words in line for words, line in zip(warnings, warnings_on(device), strict=True))


def test_a_program_keeps_its_own_settings():
    with runtime.settings_restored():
        runtime.start(deterministic=True)
        with pytest.raises(RuntimeError, match="require a seed"):
            tf.random.uniform([1])
    assert tf.random.uniform([1]) < 1
    tf.config.experimental.enable_tensor_float_32_execution(True)
    keras.config.set_dtype_policy("mixed_bfloat16")
    for _ in range(2):
        with runtime.settings_restored():
            assert not tf.config.experimental.tensor_float_32_execution_enabled()
            runtime.set_precision("16")
        assert tf.config.experimental.tensor_float_32_execution_enabled()
        assert keras.config.dtype_policy().name == "mixed_bfloat16"
    runtime.set_precision("32")
    runtime.start()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", "--xla_gpu_cuda_data_dir='/my env/nvcc'"),
        ("--a=1", "--a=1 --xla_gpu_cuda_data_dir='/my env/nvcc'"),
        ("--xla_gpu_cuda_data_dir=/opt", "--xla_gpu_cuda_data_dir=/opt"),
        ("flags.txt", "flags.txt"),
    ],
)
def test_pips_compiler_comes_first_unless_the_user_has_chosen(given, expected, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", given)
    monkeypatch.setattr(cuda, "_package_folder", lambda name: "/my env/nvcc")
    cuda.prefer_pips_compiler()
    cuda.prefer_pips_compiler()
    assert os.environ["XLA_FLAGS"] == expected


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Only that wheel holds GPU kernels.")
def test_the_warning_begins_where_the_wheels_machine_code_ends():
    """Walks the headers of the library's fat binaries, each of which has one module's kernels."""
    with Path(tf.__file__).with_name("libtensorflow_cc.so.2").open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    newest, at = [], 0
    while (start := data.find(b"\x50\xed\x55\xba\x01\x00\x10\x00", at)) >= 0:
        at, end, built = start + 16, start + 16 + struct.unpack_from("<Q", data, start + 8)[0], []
        while at < end:
            kind, header, size, capability = struct.unpack_from("<H2xIQ12xI", data, at)
            built += [capability // 10] * (kind == 2)  # 1 is PTX.
            at += header + size
        newest.append(max(built))
    assert min(newest) == cuda.NEWEST_BUILT


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """Acts as a new process on a machine with cards, and returns the folder that XLA is given."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cuda, "_LEAST_ROOM", 0)
    monkeypatch.setattr(cuda, "_card_names", lambda: ["Old", "New card", "New card"])

    def keep(indices, **variables):
        monkeypatch.setattr(cuda, "_programs", None)
        for name, value in ({"TF_XLA_FLAGS": "", "XLA_FLAGS": ""} | variables).items():
            monkeypatch.setenv(name, value)
        cuda.keep_programs(indices)
        runtime.start()
        found = re.search("cache_directory='(.*?)'", os.environ["TF_XLA_FLAGS"])
        return found and Path(found[1])

    return keep


def test_programs_are_kept_for_one_kind_of_card_and_one_compiler(kept):
    (kept([1, 2]) / "program.pb").touch()
    assert kept([]) is None
    assert not any(kept([0]).iterdir())
    assert not any(kept([1], XLA_FLAGS="--xla_gpu_autotune_level=0").iterdir())
    assert (kept([1]) / "program.pb").exists()
    assert [cuda.forget_programs(), cuda.forget_programs()] == [True, False]


@pytest.mark.parametrize("switch", ["deterministic", "tf32"])
def test_a_switch_that_changes_within_a_process_gets_other_programs(kept, switch, monkeypatch):
    monkeypatch.setattr(runtime, "_process", runtime._Process())
    (program := kept([0]) / "program.pb").touch()
    with runtime.settings_restored():
        runtime.start(**{switch: True})
        assert not any(program.parent.iterdir())
    assert program.exists()
