"""Demos, images and side channels."""

import contextlib
import io
import struct
import uuid

import numpy as np
import pytest
from google.protobuf import proto
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dreamer_tf.errors import UsageError
from softlearning_tf.mlagents import demos
from softlearning_tf.mlagents.config import Document
from softlearning_tf.mlagents.curriculum import Curriculum
from softlearning_tf.mlagents.games import sensor
from softlearning_tf.mlagents.unity import codec, side_channels
from softlearning_tf.mlagents.unity.messages import Brain, Malformed, Meta, Pair
from softlearning_tf.mlagents.unity.player import image_order
from tests.mlagents.support import (
    HYBRID,
    HYBRID_SENSORS,
    SAMPLES,
    described,
    needs_samples,
    write_demo,
)

STATISTICS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520").bytes_le


@needs_samples
@pytest.mark.parametrize(
    ("name", "summary", "reward", "means", "actions"),
    [
        ("test", (2144, 22, 9.700173), 213.4, [0.355215], [0.0014, -0.001019]),
        ("testhybridvis", (25, 1, 4), 4, [0.338087, 0], [0.869325, 0.14051, -0.042832, 1, 0]),
        (
            "ExpertPyramid",
            (1751, 10, 1.62637),
            16.265,
            [0.182672, 0.184722, 0.199744, 4.140016],
            np.array([23, 971, 131, 208, 417]) / 1750,
        ),
    ],
)
def test_unitys_demos_give_the_originals_figures(name, summary, reward, means, actions):
    demo = demos.read(path := SAMPLES / f"{name}.demo")
    assert (len(demo.steps), demo.meta.episodes, demo.meta.mean_reward) == pytest.approx(summary)
    rows = demos.load(path, "original", demo.spec)
    assert len(rows["dones"]) == summary[0] - 1
    assert rows["dones"].sum() == summary[1] - 1
    assert rows["rewards"].sum() == pytest.approx(reward, abs=1e-3)
    seen = [rows[f"observations/{index}"] for index in range(len(means))]
    found = [x.mean(dtype=float) / (255 if x.ndim == 4 else 1) for x in seen]
    assert found == pytest.approx(means, abs=2e-6)
    assert rows["actions"].mean(0, dtype=float) == pytest.approx(actions, abs=2e-6)
    if name == "testhybridvis":
        assert seen[0][0, [0, -1], 0].tolist() == [[119, 144, 155], [47, 46, 46]]


@needs_samples
def test_realigned_actions_explain_the_platforms_rotation():
    demo = demos.read(SAMPLES / "test.demo")
    for pairing, low, high in [("realigned", 0.95, 1), ("aligned", 0, 0.3)]:
        rows, rotations = demo.transitions(pairing), demo.steps.observation["0"][:, 0]
        turns = np.diff(rotations)[~demo.steps.is_last[:-1]]
        assert low < abs(np.corrcoef(turns, rows["actions"][:, 0])[0, 1]) <= high


def test_pairings_and_folders(tmp_path):
    steps = write_demo(tmp_path / "a much too long name.demo", HYBRID)
    write_demo(tmp_path / "b.demo", HYBRID)
    demo = demos.read(tmp_path / "a much too long name.demo")
    assert (demo.spec, demo.meta.name) == (HYBRID, "a much too long ")
    assert (demo.meta.api_version, demo.meta.episodes, demo.meta.mean_reward) == (1, 3, 7)
    assert np.array_equal(demo.steps.extras["action_masks"], steps.extras["action_masks"])
    rows = demos.load(tmp_path, "realigned", HYBRID)
    assert rows["rewards"].tolist() == [1, 2, 3, 5, 6] * 2
    assert rows["dones"].tolist() == [0, 0, 1, 0, 0] * 2
    assert rows["is_first"].tolist() == [1, 0, 0, 1, 0] * 2
    assert (rows["observations/1"][3] == steps.observation["1"][4]).all()
    assert (rows["actions"][3] == steps.action[5]).all()
    assert (demos.load(tmp_path, "aligned", HYBRID)["actions"][4] == steps.action[5]).all()
    assert demos.load(tmp_path, "original", HYBRID)["dones"].tolist() == [0, 0, 1, 0, 0, 1] * 2
    with pytest.raises(UsageError, match=r"actions \[1\] and .*name.demo has .* actions \[2\] and"):
        demos.load(tmp_path, "realigned", described(HYBRID_SENSORS, 1, (3, 2)))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    write_demo(path := tmp_path_factory.mktemp("demo") / "sound.demo", HYBRID)
    return path


@given(st.floats(0, 1, exclude_max=True))
def test_a_demo_that_is_cut_anywhere_is_refused(sound, share):
    data = sound.read_bytes()
    (cut := sound.with_name("cut.demo")).write_bytes(data[: int(share * len(data))])
    with pytest.raises(UsageError, match="cut short"):
        demos.read(cut)


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 900), st.binary(min_size=1, max_size=6)), min_size=1))
def test_a_damaged_demo_is_refused_or_sound(sound, changes):
    data = bytearray(sound.read_bytes())
    for place, noise in changes[:3]:
        data[place : place + len(noise)] = noise
    (damaged := sound.with_name("damaged.demo")).write_bytes(data)
    with contextlib.suppress(UsageError):
        assert all(np.isfinite(x).all() for x in demos.load(damaged, "realigned", HYBRID).values())


def png(pixels):
    Image.fromarray(np.uint8(pixels)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def decoded(**observation):
    info = Pair(info={"observations": [observation]}).info
    spec = codec.read_spec(Brain(old_sizes=[2], old_is_continuous=1), info, "channels_last")
    return codec.read_steps([info], spec, "channels_last").observation["0"][0]


PIXELS = 3 * np.arange(2 * 4 * 6).reshape(2, 4, 6)
TWO = png(PIXELS[..., :3]) + png(PIXELS[..., 3:])


@pytest.mark.parametrize(
    ("shape", "more", "expected"),
    [
        ([6, 2, 4], {}, PIXELS),
        ([2, 4, 6], {}, PIXELS),
        ([2, 4, 4], {"dimension_properties": [2, 2, 1]}, PIXELS[..., :4]),
        ([2, 4, 2], {}, PIXELS[..., :2]),
        ([1, 2, 4], {}, PIXELS[..., 1:2]),
        ([2, 2, 4], {"channel_mapping": [1, 1, 1, -1, 0, -1]}, PIXELS[..., [4, 1]]),
    ],
)
def test_stacked_pngs(shape, more, expected):
    assert np.array_equal(decoded(shape=shape, compression=1, png=TWO, **more), expected)


def test_an_uncompressed_image_has_its_channels_last():
    floats = {"data": PIXELS.ravel().tolist()}
    assert (decoded(shape=[6, 2, 4], dimension_properties=[1, 2, 2], floats=floats) == PIXELS).all()


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"shape": [4, 5]}, "not of variable length"),
        ({"shape": [3, 9999, 9999]}, "not from 1 to 16,777,216"),
        ({"shape": [-1]}, "has the shape"),
        ({"shape": [3], "floats": {"data": [1]}}, "has 1 numbers"),
        ({"shape": [9, 2, 4], "compression": 1, "png": TWO}, "does not fit its 2 PNGs"),
        ({"shape": [3, 2, 4], "compression": 1, "png": TWO[:50]}, "damaged"),
        ({"shape": [3, 2, 4], "compression": 1, "png": png(np.zeros((3000, 3000)))}, "3000×3000"),
    ],
)
def test_observations_that_are_refused(observation, message):
    with pytest.raises(Malformed, match=message):
        decoded(**observation)


def test_a_demo_too_large_for_memory_or_too_new_is_refused(tmp_path):
    write_demo(path := tmp_path / "a.demo", described((sensor((64, 64, 3), "uint8"),), 1, ()))
    rest = path.read_bytes()[33:]
    for meta, message in [(Meta(steps=2**31 - 1), "GB"), (Meta(api_version=2), "format version 2")]:
        proto.serialize_length_prefixed(meta, head := io.BytesIO())
        path.write_bytes(head.getvalue().ljust(33, b"\0") + rest)
        with pytest.raises(UsageError, match=message):
            demos.read(path)


def test_the_opening_messages():
    parameters = {
        "a": 2.5,
        "b": {"sampler_type": "gaussian", "sampler_parameters": {"seed": 7}},
        "c": {"sampler_type": "multirangeuniform", "sampler_parameters": {"intervals": [[1, 2]]}},
    }
    document = Document(environment_parameters=parameters, env_settings={"seed": 40})
    data = side_channels.engine_messages(document.engine_settings)
    data += side_channels.parameter_messages(Curriculum(document, {}).values)
    engine = "2c3451e9 7e4f ea11 b238784f4387d1f7 0c000000 00000000 54000000 54000000"
    assert data.startswith(bytes.fromhex(engine))
    channel = "1e894c53 0f81 ea11 a9d0822485860400"
    assert data.endswith(
        bytes.fromhex(
            f"{channel} 0d000000 0100000061 00000000 00002040"
            f"{channel} 19000000 0100000062 01000000 07000000 01000000 0000803f 0000803f"
            f"{channel} 1d000000 0100000063 01000000 29000000 02000000 02000000 0000803f 00000040"
        )
    )


def test_statistics_and_unknown_channels():
    data = (
        bytes(16)
        + struct.pack("<ib", 1, 0)
        + STATISTICS
        + struct.pack("<ii2sfi", 14, 2, b"ab", 1.5, 2)
    )
    assert side_channels.read(data) == ([("ab", 1.5, "sum")], {uuid.UUID(int=0)})
    with pytest.raises(Malformed, match="cut short"):
        side_channels.read(data[:-1])


@settings(max_examples=300)
@given(st.integers(-9, 40), st.integers(-9, 20), st.binary(max_size=60))
def test_any_bytes_on_a_side_channel_are_read_or_refused(size, length, rest):
    with contextlib.suppress(Malformed):
        statistics, _ = side_channels.read(STATISTICS + struct.pack("<ii", size, length) + rest)
        assert len(statistics[0].name) <= length


def test_the_order_of_an_image_follows_the_package_version():
    for version in ("", "unknown", "1.9.1-preview", "3.0.0-exp.1", "4.0.0-pre.2", "4.0.0"):
        assert image_order(version) == "channels_last"
    for version in ("4.0.1", "4.0.10", "4.1.0-exp.1", "10.0.0"):
        assert image_order(version) == "channels_first"


def test_a_demo_with_no_end_is_refused(tmp_path):
    (path := tmp_path / "a.demo").symlink_to("/dev/zero")
    with pytest.raises(UsageError, match="not a file"):
        demos.read(path)
