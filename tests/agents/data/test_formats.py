"""Datasets as they are published, and CSV logs. Each file is written as its format's tools do."""

import json
import shutil
import subprocess
import sys
import tracemalloc
import types

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

from dreamer_tf import Agent, cli
from dreamer_tf.engine.loop.recording import Recording
from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.steps import Steps
from dreamer_tf.errors import UsageError
from dreamer_tf.replay.datasets import formats, loading
from tests.agents.data.test_logs import column, opened
from tests.support import ROOT

TASK = Spec.from_gym({"state": Box(-99, 99, (2,))}, Box(-2, 2, (2,)))
PUBLISHED = ROOT / "tests/data/published"
KEYS = "state=joint_*,action=cmd_*,episode=run_id"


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


def log(folder, *lines):
    (folder / "log.csv").write_text("\n".join(lines))
    return folder / "log.csv"


def test_a_clock_that_starts_anew_ends_an_episode_and_only_numbers_are_observed(tmp_path):
    rows = [
        "0,0.0,1,.5,1,ok,",
        "1,0.1,2,.7,2,ok,",
        "2,0.0,3,.6,3,3,",
        "3,0.1,4,.5,4,late,",
        "Total,,9",
    ]
    dataset, spec, said = opened(log(tmp_path, ",Time (s),x,action,reward,note,spare", *rows))
    assert (list(spec.observations), column(dataset, "x")) == (["x"], [[1, 2], [3, 4]])
    assert "Read as CSV, with each action in the row of the observation that it was taken" in said
    assert "Not taken as observations: note, spare." in said


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        ("x,cmd,reward 1,.5,0 2,.6,0", {}, "lacks the key action.* --dataset_keys"),
        ("x,action 1,.5 2,.6", {}, "--dataset_reward, or imitate with --offline --cloning 1"),
        ("x,action 1,.5 2,.6", {"dataset_reward": "none", "cloning": 0}, "only be imitated"),
        ("x,action,reward 1,0,5,0 2,0,6,0", {}, "in lines 2, 3. If its decimal mark is a comma"),
        ("x,x,action,reward 1,1,.5,0", {}, "two columns named x"),
        ("x,action,reward", {}, "has no row of numbers"),
        ("x,action,reward 1,.5,0", {}, "has no step"),
        ("x,action,reward 1,,0 2,.6,0 3,.7,0", {}, "action has nan or nothing in line 2 which"),
        ("x1,x2,action,reward 1,1,.5,0 2,n/a,.6,0", {}, "x2 has 'n/a' in line 3 which is not a"),
        ("x,u,reward 1,.5,0", {"dataset_keys": "action=v*"}, r"no column v\* for --dataset_keys"),
        ("x,xu,reward 1,.5,0", {"dataset_keys": "state=x*,action=xu"}, "xu to state and action"),
        ("episode,t,x,action,reward 0,2,1,.5,0 0,1,2,.6,0 0,0,3,.7,0", {}, "line 3 which falls"),
        (
            "time,x,action,reward " + " ".join(f"2024-03-05T10:00:0{n}Z,1,.5,0" for n in "321"),
            {},
            "not in the order of time",
        ),
        (
            "episode,x,action,reward,terminated " + "0,1,.5,0,0 1,2,.6,0,0 " * 11 + "0,3,.7,0,1",
            {},
            "sort the rows by episode",
        ),
        ("x,u", {"dataset_keys": "x,action=u"}, "it should name each key once"),
    ],
)
def test_a_log_that_cannot_be_read_gets_its_cause(lines, flags, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        opened(log(tmp_path, *lines.split()), **flags)


@pytest.mark.parametrize(("second", "states"), [(4, [[1, 2], [4, 6]]), (5, [[1, 1, 2], [4, 5, 6]])])
def test_rows_that_only_note_each_reset_are_no_steps(second, states, tmp_path):
    rows = f"0,1,0,0 0,1,.5,1 0,2,.6,1 1,4,0,0 1,{second},.7,1 1,6,.8,1".split()
    dataset, _, said = opened(log(tmp_path, "episode,x,action,reward", *rows))
    assert (column(dataset, "x"), "notes a reset" in said) == (states, second == 4)


@pytest.mark.parametrize("has_ids", [False, True])
def test_an_end_may_be_marked_in_the_row_before_the_last_observation(has_ids, tmp_path):
    rows = ["x,action,reward,terminated,truncated", "1,.5,1,1,0", "2,,,,", "3,.6,2,0,1", "4,,,,"]
    ids = "episode", 0, 0, 1, 1
    rows = [f"{row},{n}" for row, n in zip(rows, ids, strict=True)] if has_ids else rows
    dataset, *_ = opened(log(tmp_path, *rows))
    assert column(dataset, "x") == [[1, 2], [3, 4]]
    assert column(dataset, "discount") == [[1, 0], [1, 1]]


def test_several_columns_may_name_an_episode(tmp_path):
    rows = ["robot,trial,x,action,reward", "a,1,1,.5,0", "a,1,2,.6,0", "b,1,3,.7,0", "b,1,4,.5,0"]
    dataset, *_ = opened(log(tmp_path, *rows), dataset_keys="episode=robot,trial")
    assert column(dataset, "x") == [[1, 2], [3, 4]]
    assert "Nothing marks episodes" in opened(tmp_path)[2]


def test_a_pattern_takes_the_same_columns_of_each_file_and_none_that_followed(tmp_path):
    (tmp_path / "a.csv").write_text("q_a,q_b,q_a_next,q_b_next,action,reward\n1,2,3,4,.5,0")
    (tmp_path / "b.csv").write_text("q_b,q_a,q_a_next,q_b_next,action,reward,n\n6,5,7,8,.6,0,1")
    dataset, *_ = opened(tmp_path, dataset_keys="state=q_*")
    assert column(dataset, "state") == [[1, 2, 3, 4], [5, 6, 7, 8]]


def test_arrays_as_pandas_saves_them_are_read_without_its_index(tmp_path):
    rows = '7,"[ 1.\n -2.]","[0.5, 1e-01]",1', '8,[3. 4.],"[-0.5, 0.0]",2', "9,[5. 6.],,"
    dataset, spec, _ = opened(log(tmp_path, "Unnamed: 0,state,action,reward", *rows))
    assert (list(spec.observations), column(dataset, "state")) == (["state"], [[1, -2, 3, 4, 5, 6]])
    np.testing.assert_allclose(column(dataset, "action"), [[0, 0, 1, 1, -1, -1]], atol=1e-6)


@pytest.mark.parametrize(
    ("lines", "notice"),
    [
        ("episode,x,action,reward 0,1,.5,0 0,2,.6,0 1,3,.7,0", "is left out: line 4."),
        ("x,action,reward 1,0,0 2,.6,1 3,.7,1", "give --dataset_layout next_row"),
        ("x,action0,action1,reward 1,.5,0,0 2,.6,2,0 3,.7,1,0", "only whole numbers in column 1"),
    ],
)
def test_what_may_be_misread_is_said(lines, notice, tmp_path):
    assert notice in opened(log(tmp_path, *lines.split()))[2]


def test_files_of_a_second_format_are_named(tmp_path):
    save_d4rl(tmp_path, played([(3, True)]), False)
    assert f"without the file {log(tmp_path)}." in opened(tmp_path)[2]


def test_a_recording_of_mixed_actions_reads_back(tmp_path):
    space = Dict(gear=Discrete(3, start=1), push=Box(0, 4, (2,)))
    task = Spec.from_gym({"state": Box(-9, 9, (1,))}, space)
    vectors = np.float32([[0] * 5, [0.5, -1, 0, 0, 1], [-0.25, 1, 1, 0, 0]])
    raw = {"state": np.float32([[1], [2], [3]])}
    steps = Steps.of([0] * 3, {}, action=vectors, reward=np.arange(3.0), extras=raw)
    (recording := Recording(tmp_path, 1)).add(types.SimpleNamespace(steps=steps), task.actions)
    recording.close()
    assert column(opened(tmp_path, spaces=task)[0], "action") == [vectors.ravel().tolist()]


def test_a_layout_that_the_format_contradicts_is_refused(tmp_path):
    save_d4rl(tmp_path, played([(3, True)]), False)
    with pytest.raises(UsageError, match="--dataset_layout contradicts"):
        opened(tmp_path, dataset_layout="next_row")


def test_actions_a_little_outside_their_bounds_are_clipped_only_if_asked(tmp_path):
    path = log(tmp_path, "x,action,reward", "1,2.1,0", "2,-2.3,0", "3,1,0", "4,9999,0")
    for clip, value in ((0, r"2\.1"), (0.05, r"-2\.3")):
        with pytest.raises(UsageError, match=f"action has {value} in line .* --dataset_clip 0.1 "):
            opened(path, action_bounds="[-2, 2]", dataset_clip=clip)
    dataset, _, said = opened(path, action_bounds="[-2, 2]", dataset_clip=0.1)
    assert (column(dataset, "action"), "Clipped 2 actions" in said) == ([[0, 1, -1, 0.5]], True)


def progress(observation, action, next_observation):
    return 10 * (next_observation["x"] - observation["x"]) + action


def test_a_function_gives_each_step_its_reward(tmp_path):
    path = log(tmp_path, "x,action,reward", "1,0.5,", "2,-1.5,", "5,1,")
    dataset, *_ = opened(path, dataset_reward=f"{__name__}:progress")
    assert column(dataset, "reward") == [[0, 10.5, 28.5]]
    path = log(tmp_path, "x1,x2,action", "1,1,0.5", "2,2,-1.5")
    with pytest.raises(UsageError, match=r"returns array.* for step 1 of .*log\.csv, which is not"):
        opened(path, dataset_reward=f"{__name__}:progress")


@pytest.mark.parametrize("layout", ["same_row", "next_row"])
def test_a_mask_is_observed_and_an_action_that_it_forbids_is_a_flaw(layout, tmp_path):
    shift = layout == "next_row"
    arrays = {"state": np.arange(3.0), "reward": np.zeros(3), "action_mask": np.eye(4)[[1, 2, 3]]}
    np.savez(tmp_path / "a.npz", **arrays, action=np.roll([1, 2, 0], shift))
    dataset, spec, _ = opened(tmp_path, dataset_layout=layout, observation_keys="state")
    assert (spec.has_mask, spec.actions.counts) == (True, (4,))
    assert column(dataset, "action_mask") == [arrays["action_mask"].ravel().tolist()]

    hybrid = Spec.from_gym({"action_mask": Box(0, 1, (4,))}, Dict(a=Discrete(4), b=Box(0, 4, ())))
    for choice, problem in ((2, None), (1, "action_mask forbids"), (4, "is no whole number")):
        actions = np.roll([[4, 1], [1, choice], [0, 0]], shift, axis=0)
        np.savez(tmp_path / "a.npz", **arrays, action=actions)
        if problem:
            with pytest.raises(UsageError, match=f"row {1 + shift}, entry 1, which {problem}"):
                opened(tmp_path, spaces=hybrid, dataset_layout=layout)
        else:
            vectors = column(opened(tmp_path, spaces=hybrid, dataset_layout=layout)[0], "action")
            assert vectors == [[0] * 5 + [1, 0, 1, 0, 0] + [-0.5, 0, 0, 1, 0]]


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


@pytest.mark.slow
def test_data_lists_roles_ranges_returns_and_every_flaw_without_tensorflow(tmp_path):
    header = "run_id,joint_1,joint_2,cmd_1,reward,note"
    log(tmp_path, header, "1,1,-5,3,1,a", "1,nan,6,0.5,2,b", "2,3,7,0,10,c", "2,inf,?,1,20,d")
    (tmp_path / "more.csv").write_text(f"{header}\n1,1,1,1,,e\n1,1,1,1,1,f")
    (tmp_path / "odd.csv").write_text("x,y\n1,2")
    program = (
        "import sys; from dreamer_tf import cli; status = cli.main(sys.argv[1:]); "
        "sys.exit(9 if 'tensorflow' in sys.modules else status)"
    )
    words = "data", tmp_path, f"--dataset_keys={KEYS}", "--action_bounds=[-1,1]"
    done = subprocess.run(
        [sys.executable, "-c", program, *words], capture_output=True, text=True, cwd=ROOT
    )
    shown = " ".join(done.stdout.replace(f"{tmp_path}/", "").split())
    for part in (
        "| state | observation | joint_2 | (2,) | -5 | 7 |",
        "| episode | episode | run_id |",
        "| note | not read |",
        "from 1.0 to 30.0 in 3 episodes",
        "In log.csv, joint_1 has nan or nothing in line 3 which is not a finite number. See also "
        "line 5.",
        "In log.csv, cmd_1 has 3 in line 2 which is outside the bounds",
        "In more.csv, reward has nan or nothing in line 2",
        "odd.csv has no column joint_*",
    ):
        assert part in shown
    assert (done.returncode, done.stderr) == (2, "The data has 4 flaws, listed above.\n")


@pytest.mark.slow
@pytest.mark.no_xla
def test_a_log_with_no_rewards_is_imitated(tmp_path, capsys):
    states = np.random.default_rng(0).uniform(-1, 1, 200)
    path = log(tmp_path, "state,action", *(f"{x},{1 - x}" for x in states))
    flags = {"agent": "sac", "num_units": 16, "batch_size": 32, "policy_lr": 1e-2, "updates": 200}
    agent = Agent(
        flags | {"offline": True, "dataset": path, "cloning": 1, "logdir": tmp_path / "a"}
    )
    agent.train()
    actions, _ = agent.predict(seen := np.float32([[-0.6], [0], [0.6]]))
    np.testing.assert_allclose(actions, 1 - seen, atol=0.1)
    online = f"--logdir={agent.logdir} --task=gym_Pendulum-v1 --steps=1"
    assert cli.main(online.split()) == 2
    assert "can only be imitated" in capsys.readouterr().err
