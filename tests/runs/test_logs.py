import io
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dreamer_tf.runs.board import encode_gif
from dreamer_tf.runs.every import Every
from dreamer_tf.runs.metrics import Means, MetricsFile
from tests.support import read_metrics


def test_means_leave_out_what_json_cannot_hold():
    means = Means()
    means.add({"norm": np.inf, "loss": 1.0, "never": np.nan})
    means.add({"norm": 4.0, "loss": np.float32(2)})
    assert list(means.take().items()) == [("norm", 4.0), ("loss", 1.5)]
    assert means.take() == {}


@pytest.mark.parametrize(
    ("tail", "steps"), [('{"step": 2, "lo', [1, 3]), ('{"step": 2}', [1, 2, 3])]
)
def test_a_line_cut_short_does_not_spoil_the_next(tmp_path, tail, steps):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n' + tail)
    MetricsFile(tmp_path / "metrics.jsonl").write(3, {"loss": 0.5})
    assert [line["step"] for line in read_metrics(tmp_path)] == steps


def test_gifs_hold_their_frames_at_twenty_a_second():
    frames = np.zeros((3, 8, 6, 3), np.uint8)
    for t in range(3):
        frames[t, :, :, t] = 200
    gif = Image.open(io.BytesIO(encode_gif(frames)))
    assert (gif.n_frames, gif.info["duration"]) == (3, 50)
    for t in range(3):
        gif.seek(t)
        np.testing.assert_allclose(np.asarray(gif.convert("RGB")), frames[t], atol=8)


@given(st.integers(1, 50), st.lists(st.integers(-60, 200)))
def test_every_counts_each_period_once_even_if_steps_fall_back(period, moves):
    steps = list(itertools.accumulate(moves, initial=1000))
    every = Every(period)
    assert sum(map(every.take, steps)) == 1 + (max(steps) - 1000) // period
