import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf.engine.loop import command
from dreamer_tf.errors import RunError, UsageError
from dreamer_tf.guard.update.checks import Checks
from dreamer_tf.guard.update.step import Step
from dreamer_tf.numerics import replicas, runtime
from dreamer_tf.numerics.noise import Noise


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("all", ("all", [])),
        (" CPU ", ("cpu", [0])),
        ("1, 0,", ("gpu", [1, 0])),
        ("/gpu:0 /device:GPU:2", ("gpu", [0, 2])),
        ("cpu:0,cpu:1", ("cpu", [0, 1])),
    ],
)
def test_spellings_of_devices(text, expected):
    assert runtime.parse_devices(text) == expected


@pytest.mark.parametrize("text", ["", "tpu:0", "0,0", "cpu:0,1", "-1", "all,0"])
def test_devices_that_cannot_work(text):
    with pytest.raises(ValueError, match=r"^it "):
        runtime.parse_devices(text)


def test_a_missing_gpu_is_named():
    with pytest.raises(UsageError, match="names GPU 1, but TensorFlow sees 0"):
        runtime.start(devices="0,1")


def test_a_machine_that_corrupts_copies_is_refused(monkeypatch):
    copied = replicas._copied

    def faulty(values, source, target):
        arrived = copied(values, source, target)
        arrived[-1] *= (source, target) != ("CPU:2", "CPU:0")
        return arrived

    monkeypatch.setattr(replicas, "_copied", faulty)
    assert replicas.Replicas(["CPU:0", "CPU:1"]).count == 2
    with pytest.raises(RunError, match="from CPU:2 to CPU:0 arrived changed"):
        replicas.Replicas(["CPU:0", "CPU:1", "CPU:2"])


@given(before=st.integers(0, 5), rows=st.integers(1, 5), each=st.integers(1, 3))
def test_a_shard_draws_its_rows_of_the_whole_batch(before, rows, each):
    key, size = tf.constant([3, 4], tf.int64), before + rows + 2
    whole = Noise(key).normal([size * each, 2]).numpy()
    part = Noise(key, replicas.Shard(before, rows, size)).normal([rows * each, 2])
    np.testing.assert_allclose(part, whole[before * each : (before + rows) * each], atol=1e-6)


def test_masked_entries_do_not_count_even_if_nan():
    step, values = Step(None, Checks(), replicas.WHOLE, {}), tf.constant([[1, np.nan], [3, np.inf]])
    assert float(step.mean(values, tf.constant([True, False]))) == 2
    assert float(step.mean(values, tf.constant([False, False]))) == 0


@pytest.mark.parametrize(
    ("stored", "given", "kind"), [("all", {}, "auto"), ("auto", {"devices": "all"}, "all")]
)
def test_only_an_all_that_was_asked_for_outlasts_a_resume(stored, given, kind):
    config = command.resumed_config({"devices": stored}, given)
    assert runtime.parse_devices(command.resumed_config(config.stored(), {}).devices)[0] == kind


def test_a_scan_is_unrolled_only_in_stretches():
    def sums(rows):
        return replicas.scan(
            lambda last, row: (last[0] + row[0], row[1]), [rows, -rows], (0.0, 0.0)
        )

    def unrolled(rows):
        with replicas._compiling():
            return sums(rows)

    for function, has_loop in ((sums, True), (unrolled, False)):
        graph = tf.function(function, autograph=False).get_concrete_function(tf.zeros(3))
        assert any("While" in op.type for op in graph.graph.get_operations()) == has_loop
        np.testing.assert_array_equal(graph(tf.constant([1.0, 2, 3])), [[1, 3, 6], [-1, -2, -3]])
