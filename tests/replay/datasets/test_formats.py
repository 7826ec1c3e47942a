"""Each format of dataset, written as its own tools write it."""

import json
import shutil
import tracemalloc

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box
from hypothesis import given, settings
from hypothesis import strategies as st

from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.replay.datasets import formats, loading
from tests.replay.datasets.support import KEYS, column, log, opened
from tests.support import ROOT

TASK = Spec.from_gym({"state": Box(-99, 99, (2,))}, Box(-2, 2, (2,)))
PUBLISHED = ROOT / "tests/data/published"


def played(ends, seed=0):
    """Episodes by length and whether the end is real. A state has one row more than the rest."""
    rng = np.random.default_rng(seed)
    return [
        {
            "state": rng.uniform(-9, 9, (length + 1, 2)).astype("f4"),
            "action": rng.uniform(-2, 2, (length, 2)).astype("f4"),
            "reward": rng.normal(size=length).astype("f4"),
            "terminated": (np.arange(length) == length - 1) & is_real,
            "truncated": (np.arange(length) == length - 1) & (not is_real),
        }
        for length, is_real in ends
    ]


def steps_of(episodes):
    """One row for each step, of all episodes."""
    parts = [x | {"state": x["state"][:-1], "next_state": x["state"][1:]} for x in episodes]
    parts = [x | {"episode": np.full(len(x["reward"]), n)} for n, x in enumerate(parts)]
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def save_npz(folder, episodes, has_next):
    np.savez(
        folder / "a.npz",
        **{k: x for k, x in steps_of(episodes).items() if has_next or k != "next_state"},
    )
    return {"dataset_layout": "same_row"}


def save_d4rl(folder, episodes, has_next):
    steps = steps_of(episodes)
    names = {"observations": "state", "actions": "action", "rewards": "reward"}
    names |= {"terminals": "terminated", "timeouts": "truncated", "infos/qpos": "state"}
    with h5py.File(folder / "a.hdf5", "w") as file:
        for name, key in (
            names | ({"next_observations": "next_state"} if has_next else {})
        ).items():
            file.create_dataset(name, data=steps[key], compression="gzip")
        file["metadata/algorithm"] = np.bytes_("SAC")
    return {}


def save_robomimic(folder, episodes, has_next):
    with h5py.File(folder / "a.hdf5", "w") as file:
        for number, episode in enumerate(episodes, start=9):  # By name, demo_10 comes first.
            demo = file.create_group(f"data/demo_{number}")
            demo.update({"actions": episode["action"], "rewards": episode["reward"]})
            demo.update({"obs/state": episode["state"][:-1], "states": episode["state"][1:]})
            demo.update({"next_obs/state": episode["state"][1:]} if has_next else {})
            # The task is done in passing too, and the demonstration goes on.
            demo["dones"] = np.append(
                np.ones(len(episode["reward"]) - 1, int), episode["terminated"][-1]
            )
        file["mask/train"] = np.array(["demo_9"], "S")
    return {}


def save_lerobot(folder, episodes, has_next):
    (folder / "meta").mkdir()
    (folder / "data/chunk-000").mkdir(parents=True)
    (folder / "meta/info.json").write_text(json.dumps({"codebase_version": "v3.0", "features": {}}))
    steps = steps_of(episodes)
    table = {
        "observation.state": list(steps["state"]),
        "action": list(steps["action"]),
        "next.reward": steps["reward"],
        "next.done": steps["terminated"],
        "episode_index": steps["episode"],
        "frame_index": np.concatenate([np.arange(len(x["reward"])) for x in episodes]),
    } | ({"next.observation.state": list(steps["next_state"])} if has_next else {})
    pq.write_table(pa.table(table), folder / "data/chunk-000/file-000.parquet")
    return {"dataset_done": "terminal"}


def save_parquet(folder, episodes, has_next):
    steps = {key: list(x) if x.ndim > 1 else x for key, x in steps_of(episodes).items()}
    table = pa.table(steps).drop_columns([] if has_next else ["next_state"])
    pq.write_table(table, folder / "a.parquet")
    return {}


def save_csv(folder, episodes, has_next):
    """As a German spreadsheet saves it, with the last observation in a row of its own."""
    lines = ["\ufeffArm 2", "", "Run ID;Joint 10;Joint 9;cmd_b;cmd_a;Reward;terminated;Note"]
    for number, x in enumerate(episodes):
        length = len(x["reward"])
        for t in range(length + has_next):
            step = [*x["action"][t], x["reward"][t]] if t < length else [""] * 3
            is_end = t == length + has_next - 1 and x["terminated"][-1]
            cells = [f"run {number}", *x["state"][t, ::-1], *step, is_end, "fine"]
            lines.append(";".join(map(str, cells)).replace(".", ","))
    (folder / "a.CSV").write_text("\r\n".join(lines))
    return {"dataset_keys": KEYS}


def save_next_rows(folder, episodes, has_next):
    """Replay's own layout, in a CSV file whose first rows have empty cells."""
    lines = ["state_0,state_1,action_0,action_1,reward,discount,step,is_first"]
    for x in expected(episodes, has_next):
        for t, (state, action, *others) in enumerate(zip(*x.values(), strict=True)):
            step = [*(2 * action), *others] if t else ["", "", "", 1]
            lines.append(",".join(map(str, [*state, *step, t, int(not t)])))
    (folder / "a.csv").write_text("\n".join(lines))
    return {"dataset_layout": "next_row"}


def expected(episodes, has_next):
    """What replay must hold, by a loop over the steps."""
    for x in episodes:
        rows = [(x["state"][0], np.zeros(2), 0, 1)]
        for t, is_real in enumerate(x["terminated"]):
            is_known = has_next or t + 1 < len(x["reward"])
            if is_known or is_real:
                state = x["state"][t + is_known]
                rows.append((state, x["action"][t] / 2, x["reward"][t], 1 - is_real))
        if rows[1:]:
            columns = map(np.float32, zip(*rows, strict=True))
            yield dict(zip(("state", "action", "reward", "discount"), columns, strict=True))


@pytest.mark.parametrize(
    "save",
    [save_npz, save_d4rl, save_robomimic, save_lerobot, save_parquet, save_csv, save_next_rows],
)
@settings(max_examples=12, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 4), st.booleans()), max_size=4), st.booleans(), st.booleans()
)
def test_every_layout_gives_the_same_episodes(save, tmp_path_factory, ends, has_next, is_split):
    episodes, folder = played([(3, False), *ends]), tmp_path_factory.mktemp("layout")
    flags = save(folder, episodes, has_next)
    with pytest.MonkeyPatch.context() as patch:
        for module in ("loading", "checks") if is_split else ():  # Blocks end within episodes.
            patch.setattr(f"dreamer_tf.replay.datasets.{module}.BLOCK_BYTES", 20)
        patch.setattr(formats, "_CHUNK", 2 if is_split else 99)
        dataset, spec, _ = opened(folder, action_bounds="[-2, 2]", **flags)
    assert spec.outline == TASK.outline
    for entry, rows in zip(dataset.entries, expected(episodes, has_next), strict=True):
        for key, values in dataset.read(entry, list(rows)).items():
            np.testing.assert_array_equal(values, rows[key], strict=True)


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_folder_that_lerobot_wrote_gives_each_frame_with_its_step(version, tmp_path):
    shutil.copytree(PUBLISHED / f"lerobot_{version}", root := tmp_path / "ramp")
    with pytest.raises(UsageError, match=r"episode 0, next\.done ends .* --dataset_done terminal"):
        opened(root)
    dataset, spec, _ = opened(root, dataset_done="terminal", action_bounds="[-1, 1]")
    assert list(spec.observations) == ["state", "top", "wrist"]
    frames = [[0, 1, 2, 3, 3], [4, 5, 6], [7, 8, 9, 10, 11, 11]]
    assert column(dataset, "reward") == [[0, 0, 1, 2, 3], [0, 4, 5], [0, 7, 8, 9, 10, 11]]
    assert column(dataset, "discount") == [[1, 1, 1, 1, 0], [1, 1, 1], [1, 1, 1, 1, 1, 0]]
    for entry, numbers in zip(dataset.entries, frames, strict=True):
        rows = dataset.read(entry, ["state", "top", "wrist", "action"])
        assert rows["state"][:, 0].tolist() == rows["wrist"][:, 9, 9, 0].tolist() == numbers
        assert (16 * rows["action"][1:, 0]).tolist() == numbers[:-1]
        colours = [(20 * n, 100, 50) for n in numbers]
        np.testing.assert_allclose(rows["top"].mean(axis=(1, 2)), colours, atol=5)

    (video := sorted(root.rglob("*.mp4"))[0]).write_bytes(b"version https://git-lfs.github.com")
    with pytest.raises(UsageError, match=f"Cannot read {video}"):
        opened(root, dataset_done="terminal")
    assert len(opened(root, dataset_done="terminal", observation="state")[0].entries) == 3


def test_files_that_robomimic_and_d4rl_wrote_give_their_steps():
    dataset, spec, said = opened(PUBLISHED / "robomimic.hdf5")
    assert list(spec.observations) == ["state", "wrist"]
    frames = [[*range(5)], [*range(4, 8)], [*range(7, 13)]]
    assert [rows[::2] for rows in column(dataset, "state")] == frames
    assert [rows[:: 64 * 64 * 3] for rows in column(dataset, "wrist")] == frames
    assert column(dataset, "reward") == [[0, *numbers[:-1]] for numbers in frames]
    assert column(dataset, "discount") == [[1, 1, 1, 1, 0], [1] * 4, [1] * 5 + [0]]
    assert "dones is also true within episodes" in said

    dataset, *_ = opened(PUBLISHED / "d4rl.hdf5", time_limit=6)
    assert column(dataset, "reward") == [[0, 0, 1, 2, 3], [0, 4, 5, 6, 7, 8], [0, 10, 11]]
    assert [rows[-1] for rows in column(dataset, "discount")] == [0, 1, 0]


def test_no_transition_leads_across_an_end_that_d4rl_does_not_mark(tmp_path):
    save_d4rl(tmp_path, episodes := played([(3, False), (2, True), (3, False), (2, False)]), True)
    with h5py.File(tmp_path / "a.hdf5", "a") as file:
        del file["timeouts"]
    assert column(opened(tmp_path)[0], "state") == [x["state"].ravel().tolist() for x in episodes]
    with h5py.File(tmp_path / "a.hdf5", "a") as file:
        del file["next_observations"]
    with pytest.raises(UsageError, match=r"timeouts is missing\. Give the --time_limit"):
        opened(tmp_path)
    states = [x["state"].ravel().tolist() for x in expected(episodes, False)]
    assert column(opened(tmp_path, time_limit=3)[0], "state") == states


def test_files_of_a_second_format_are_named(tmp_path):
    save_d4rl(tmp_path, played([(3, True)]), False)
    assert f"Skipped the file {log(tmp_path)}:" in opened(tmp_path)[2]


def test_a_layout_that_the_format_contradicts_is_refused(tmp_path):
    save_d4rl(tmp_path, played([(3, True)]), False)
    with pytest.raises(UsageError, match="--dataset_layout contradicts"):
        opened(tmp_path, dataset_layout="next_row")


def test_a_file_past_a_limit_is_refused_before_it_is_read(tmp_path):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        for name in ("observations", "actions", "rewards"):
            file.create_dataset(name, (10**13, 2), "f4", chunks=(9, 2))
    with pytest.raises(UsageError, match=r"observations takes 80000\.0 GB, and the limit for one"):
        opened(tmp_path)
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(UsageError, match="larger than the limit of 1 GiB"):
        opened(tmp_path / "a.csv")


def test_a_long_load_shows_progress_and_takes_less_than_twice_the_data(
    tmp_path, monkeypatch, capsys
):
    rng, rows = np.random.default_rng(0), np.arange(200_000)
    arrays = {"observations": rng.random((len(rows), 17), "f4"), "timeouts": rows % 100 == 99}
    arrays |= {"actions": rng.random((len(rows), 6), "f4"), "rewards": rng.random(len(rows), "f4")}
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.update(arrays)
    monkeypatch.setattr(loading, "_QUIET_SECONDS", 0)
    tracemalloc.start()
    dataset, *_ = opened(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (dataset.rows, len(dataset.entries)) == (len(rows), 2000)
    assert formats.BLOCK_BYTES < peak < 2 * sum(array.nbytes for array in arrays.values())
    assert "Loading the dataset: file 1 of 1" in capsys.readouterr().out
