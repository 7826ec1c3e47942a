import os

import hypothesis
import pytest

from dreamer_tf.numerics import runtime

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Tests pin the CPU, in subprocesses too.
runtime.start(devices="cpu:0,cpu:1,cpu:2,cpu:3")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _float32_by_default():
    runtime.set_precision("32")
