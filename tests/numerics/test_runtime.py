import ctypes
import gc
import importlib.util
import re
import types
import weakref

import pytest

from dreamer_tf import hardware
from dreamer_tf.numerics import runtime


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
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: libraries)
    assert re.search(reason, runtime.why_no_gpu(built))


@pytest.mark.parametrize("card", [False, True])
def test_only_a_card_that_is_there_is_a_problem(monkeypatch, card):
    monkeypatch.setattr(hardware, "has_nvidia_card", lambda: card)
    device = runtime.start()
    assert (device.gpu, device.default_precision, bool(device.problem)) == (False, "32", card)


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
