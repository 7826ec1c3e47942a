"""Logs as loggers write them: joined episodes, names for ends, stray arrays, glitches and links."""

import tempfile
import types

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from dreamer_tf.engine.loop.recording import Recording
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.steps import Steps
from dreamer_tf.errors import RunError, UsageError
from tests.replay.datasets.support import column, opened

MOTOR = Actions.from_gym(Box(-2, 2, (1,)))
# Three episodes in a row. The second ends by a time limit, and the others for real.
JOINED = {
    "state": np.arange(9.0)[:, None],
    "action": np.array([0, 1, -2, 0, 2, 0, 1, 0, -1.0])[:, None],
    "reward": np.array([0, 1, 2, 0, 3, 0, 4, 5, 6.0]),
}
FIRST, REAL, LIMIT = (np.isin(range(9), rows) for rows in ([0, 3, 5], [2, 8], [4]))
LAST = REAL | LIMIT


@pytest.mark.parametrize("has_task", [False, True])
@pytest.mark.parametrize(
    ("marks", "done", "last_discounts"),
    [
        ({"terminated": REAL, "truncated": LIMIT}, None, [0, 1, 0]),
        ({"terminated": REAL, "truncated": LAST}, None, [0, 1, 0]),
        ({"terminals": REAL[:, None] * 1.0, "timeouts": LIMIT * 1}, None, [0, 1, 0]),
        ({"is_first": FIRST, "is_last": LAST, "is_terminal": REAL}, None, [0, 1, 0]),
        ({"Done": LAST, "terminal": REAL}, None, [0, 1, 0]),
        ({"dones": LAST, "TimeLimit.truncated": LIMIT}, None, [0, 1, 0]),
        ({"done": LAST, "discount": ~REAL}, None, [0, 1, 0]),
        ({"done": LAST, "timeouts": LIMIT, "discount": ~LAST}, None, [0, 1, 0]),
        ({"is_last": LAST, "is_terminal": REAL, "discount": ~LAST}, None, [0, 1, 0]),
        ({"is_first": FIRST, "discount": ~(REAL | FIRST)}, None, [0, 1, 0]),
        ({"episode": np.array(list("aaabbcccc")), "terminated": REAL}, None, [0, 1, 0]),
        ({"terminals": LAST, "episode": 7}, None, [0, 0, 0]),
        ({"done": LAST}, "terminal", [0, 0, 0]),
        ({"done": LAST}, "timeout", [1, 1, 1]),
        ({"truncated": LAST}, None, [1, 1, 1]),
        ({"is_last": LAST}, None, [1, 1, 1]),
        ({"is_first": FIRST, "done": np.zeros(9)}, None, [1, 1, 1]),
    ],
)
def test_every_mark_splits_a_file_and_only_a_real_end_has_no_future(
    marks, done, last_discounts, has_task, tmp_path
):
    np.savez_compressed(tmp_path / "log.npz", **JOINED, **marks)
    task = Spec.from_gym({"state": Box(-9, 9, (1,))}, MOTOR)
    dataset, spaces, said = opened(tmp_path, spaces=has_task and task, dataset_done=done)
    assert (list(spaces.observations), "6 steps in 3 episodes" in said) == (["state"], True)
    assert column(dataset, "state") == [[0, 1, 2], [3, 4], [5, 6, 7, 8]]
    assert column(dataset, "action") == [[0, 0.5, -1], [0, 1], [0, 0.5, 0, -0.5]]
    assert column(dataset, "reward") == [[0, 1, 2], [0, 3], [0, 4, 5, 6]]
    a, b, c = last_discounts
    assert column(dataset, "discount") == [[1, 1, a], [1, b], [1, 1, 1, c]]
    assert f"Terminated: {last_discounts.count(0)}. Truncated: {a + b + c}." in said
    assert "no effect" not in said


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"done": LAST}, r"log\.npz, done ends an episode in row 2, .* --dataset_done terminal"),
        ({"done": LAST, "discount": np.full(9, 0.99)}, "--dataset_done"),
        ({"timeouts": LAST * 30}, "timeouts has 30 in row 2 which is neither true nor false"),
        ({"terminated": True}, "terminated should be rows of numbers"),
        ({"is_first": FIRST, "terminal": REAL, "discount": ~LAST}, "row 4 .* terminal is false"),
        ({"is_last": np.roll(LAST, -1)}, "action has -2 in row 2 .* off by one"),
        ({"is_last": LAST, "action": np.roll(JOINED["action"], -1)}, "action has 1 in row 0"),
        ({"is_last": LAST, "action": 1.0 * (np.arange(9) > 4)}, "action has 1 in row 5"),
        ({"is_last": LAST, "state": np.where(LIMIT, np.nan, 0)}, "state has nan in row 4"),
    ],
)
def test_what_is_unclear_or_off_by_one_is_refused_by_its_row_in_the_file(
    changes, message, tmp_path
):
    np.savez(tmp_path / "log.npz", **JOINED | changes)
    with pytest.raises(UsageError, match=message):
        opened(tmp_path)


def test_a_real_end_beats_the_loggers_own_discount_and_a_last_reset_is_no_episode(tmp_path):
    arrays = JOINED | {"is_terminal": REAL, "discount": np.full(9, 0.5)}
    np.savez(tmp_path / "log.npz", **{key: rows[:4] for key, rows in arrays.items()})
    dataset, _, said = opened(tmp_path, dataset_done="timeout")
    assert column(dataset, "discount") == [[1, 0.5, 0]]
    assert "log.npz has a discount of 0.5, which multiplies --discount." in said
    assert "--dataset_done has no effect" in said


def test_stray_arrays_are_inputs_only_if_the_user_or_the_task_asks(tmp_path):
    ramp, is_busy = np.arange(9.0), np.arange(9) == 1
    stray = {"next_waypoint": ramp, "nextState": ramp, "camera/timestamp_ns": ramp, "time": ramp}
    stray |= {"utc": 1.7e9 + ramp, "done": is_busy}
    np.savez(tmp_path / "a.npz", **JOINED, **stray | {"done": REAL}, time_left=ramp, is_last=LAST)
    _, spaces, said = opened(tmp_path, dataset_done="terminal")
    assert list(spaces.observations) == ["state", "time_left"]
    assert "observations: camera/timestamp_ns, nextState, next_waypoint, time, utc." in said

    np.savez(tmp_path / "a.npz", **JOINED, **stray, is_last=LAST)
    keys = ["done", "next_waypoint", "time"]
    task = Spec.from_gym(dict.fromkeys(keys, Box(0, 9, ())), MOTOR)
    for asked in ({"observation_keys": keys}, {"spaces": task}):
        dataset, spaces, said = opened(tmp_path, **asked)
        assert list(spaces.observations) == keys
        assert column(dataset, "done") == [[0, 1, 0], [0, 0], [0, 0, 0, 0]]
        assert "done is an observation" in said


def save_actions(folder, actions):
    """Twenty files of twenty steps, so that step n is in row n % 20 + 1 of file n // 20."""
    for number, part in enumerate(np.split(actions, 20)):
        action = np.concatenate([np.zeros_like(part[:1]), part])
        np.savez(folder / f"{number:02}.npz", state=np.ones(21), action=action, reward=np.zeros(21))


def actions_with(usual, changes):
    rng = np.random.default_rng(0)
    actions = {
        "even": rng.uniform(-2, 2, 400),
        "tiny": rng.uniform(-0.01, 0.01, 400),
        "pulse width": rng.uniform(1490, 1510, 400),
        "zero": np.zeros(400),
        "jitter": rng.normal(0, 1e-3, 400),
        "saturated": np.tanh(rng.normal(6, 0.5, 400)),
        "bang-bang": rng.choice([-2.0, 2.0], 400, p=[0.02, 0.98]),
        "long tail": rng.laplace(0, 1, 400) ** 3,
        "choices": rng.integers(3, size=400),
    }[usual]
    actions[list(changes)] = list(changes.values())
    return actions


@pytest.mark.parametrize(
    ("usual", "changes"),
    [
        ("even", {66: -9999}),
        ("even", {66: 50}),
        ("even", {66: -9999, 67: -9999, 300: 9999}),
        ("tiny", {66: 1}),
        ("pulse width", {66: 65535}),
        ("zero", {66: -9999, 5: 1, 90: 1}),
        ("bang-bang", {66: 999}),
        ("choices", {66: 99}),
        ("choices", {66: -9999}),
    ],
)
def test_a_lone_wild_action_is_refused_by_file_and_row(usual, changes, tmp_path):
    save_actions(tmp_path, np.stack([actions_with(usual, {}), actions_with(usual, changes)], 1))
    with pytest.raises(UsageError, match=rf"03\.npz, action has {changes[66]} in row 7, entry 1,"):
        opened(tmp_path)
    assert opened(tmp_path, action_bounds="[-1e5, 1e5]")[0].rows == 420


@pytest.mark.parametrize(
    ("usual", "changes"),
    [
        ("zero", {}),
        ("zero", {66: 255}),
        ("zero", {66: 1, 80: 0.01}),
        ("zero", {66: 5000, 80: 5000}),
        ("jitter", dict.fromkeys([3, 66, 80, 200], 1)),
        ("saturated", {66: -1}),
        ("bang-bang", {}),
        ("long tail", {}),
    ],
)
def test_sparse_and_saturated_actions_keep_their_range(usual, changes, tmp_path):
    save_actions(tmp_path, actions := actions_with(usual, changes))
    _, spaces, said = opened(tmp_path)
    assert np.ravel(spaces.actions.bounds) == pytest.approx([actions.min(), actions.max()])
    assert ("4 rows are that far" in said) == (usual == "jitter")


def test_links_are_followed_once_and_hidden_folders_are_skipped(tmp_path):
    for number, name in enumerate(["data/monday", "data/.Trash/old", "elsewhere", "unrelated"]):
        (tmp_path / name).mkdir(parents=True)
        np.savez(tmp_path / name / "a.npz", state=[number] * 2, action=[0, 1.0], reward=[0, 1])
    links = {"data/tuesday": "elsewhere", "data/twice": "elsewhere", "elsewhere/back": "data"}
    links |= {
        "data/up": ".",
        "data/z.npz": "elsewhere/a.npz",
        "data/gone": "no",
        "data/o": "data/o",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    dataset, _, said = opened(tmp_path / "data", tmp_path / "elsewhere")
    assert column(dataset, "state") == [[0, 0], [2, 2]]
    assert "gone is broken" in said
    assert column(opened(tmp_path / "data/.Trash")[0], "state") == [[1, 1]]


def test_joined_files_are_unpacked_and_a_single_episode_keeps_its_images(tmp_path, monkeypatch):
    images = np.arange(9, dtype=np.uint8).reshape(9, 1, 1, 1) * np.ones((64, 64, 3), np.uint8)
    for name in "ab":
        arrays = JOINED | {"is_first": FIRST, "eye": images}
        np.savez_compressed(
            tmp_path / name, **{k: np.concatenate([x] * 10) for k, x in arrays.items()}
        )
    np.savez(tmp_path / "c", **{key: rows[:3] for key, rows in arrays.items()})
    dataset, spaces, _ = opened(tmp_path)
    for name in "ab":
        (tmp_path / f"{name}.npz").unlink()
    for index in np.random.default_rng(0).permutation(60):
        episode = dataset.read(dataset.entries[index], ["eye"])
        expected = np.split(images, [3, 5])[index % 3]
        np.testing.assert_array_equal(episode["eye"], expected, strict=True)
    assert [len(part.entries) for part in dataset.split()] == [55, 6]
    np.testing.assert_array_equal(dataset.read(dataset.entries[60], ["eye"])["eye"], images[:3])
    (tmp_path / "c.npz").rename(tmp_path / "d.npz")
    with pytest.raises(UsageError, match=r"Cannot read .*c\.npz"):
        dataset.read(dataset.entries[60], ["eye"])

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(RunError, match=r"Cannot unpack the dataset into .*gone.* TMPDIR"):
        opened(tmp_path, spaces=spaces)


def record(folder, *rewards):
    """One episode for each reward, of a task that observes something named `done`."""
    recording = Recording(folder, 1)
    for reward in rewards:
        rows = {"action": np.eye(2)[[1, 1]], "reward": np.array([0.0, reward])}
        steps = Steps.of([0, 0], {}, **rows, extras={"done": np.ones((2, 1))})
        recording.add(types.SimpleNamespace(steps=steps), Actions.from_gym(Discrete(2)))
    recording.close()
    return recording


def test_a_recording_adds_only_what_its_folder_lacks(tmp_path):
    first = record(tmp_path, 1, 1, 2, 3)
    (tmp_path / "episode-000003.npz").rename(tmp_path / "best.npz")
    (tmp_path / "episode-000004.npz").rename(tmp_path / "episode-000009.npz")
    second = record(tmp_path, 1, 2, 4)
    assert [(each.earlier, each.copies) for each in (first, second)] == [(0, 0), (9, 2)]
    dataset, spaces, _ = opened(tmp_path)
    assert column(dataset, "reward") == [[0, 2], [0, 1], [0, 1], [0, 3], [0, 4]]
    assert (list(spaces.observations), len(list(tmp_path.iterdir()))) == (["done"], 5)


@pytest.mark.parametrize("layout", ["same_row", "next_row"])
def test_a_mask_is_observed_and_an_action_that_it_forbids_is_a_flaw(layout, tmp_path):
    shift = layout == "next_row"
    arrays = {"state": np.arange(3.0), "reward": np.zeros(3), "action_mask": np.eye(4)[[1, 2, 3]]}
    np.savez(tmp_path / "a.npz", **arrays, action=np.roll([1, 2, 0], shift))
    dataset, spec, _ = opened(tmp_path, dataset_layout=layout, observation_keys="state")
    assert (spec.has_mask, spec.actions.counts) == (True, (4,))
    assert column(dataset, "action_mask") == [arrays["action_mask"].ravel().tolist()]

    hybrid = Spec.from_gym({"action_mask": Box(0, 1, (4,))}, Dict(a=Discrete(4), b=Box(0, 4, ())))
    for choice, problem in ((2, None), (1, "action_mask forbids"), (4, "is not a whole")):
        actions = np.roll([[4, 1], [1, choice], [0, 0]], shift, axis=0)
        np.savez(tmp_path / "a.npz", **arrays, action=actions)
        if problem:
            with pytest.raises(UsageError, match=f"row {1 + shift}, entry 1, which {problem}"):
                opened(tmp_path, spaces=hybrid, dataset_layout=layout)
        else:
            vectors = column(opened(tmp_path, spaces=hybrid, dataset_layout=layout)[0], "action")
            assert vectors == [[0] * 5 + [1, 0, 1, 0, 0] + [-0.5, 0, 0, 1, 0]]


def test_a_recording_of_mixed_actions_reads_back(tmp_path):
    space = Dict(gear=Discrete(3, start=1), push=Box(0, 4, (2,)))
    task = Spec.from_gym({"state": Box(-9, 9, (1,))}, space)
    vectors = np.float32([[0] * 5, [0.5, -1, 0, 0, 1], [-0.25, 1, 1, 0, 0]])
    raw = {"state": np.float32([[1], [2], [3]])}
    steps = Steps.of([0] * 3, {}, action=vectors, reward=np.arange(3.0), extras=raw)
    (recording := Recording(tmp_path, 1)).add(types.SimpleNamespace(steps=steps), task.actions)
    recording.close()
    assert column(opened(tmp_path, spaces=task)[0], "action") == [vectors.ravel().tolist()]
