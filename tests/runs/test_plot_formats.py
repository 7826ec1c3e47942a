"""`plot` on other programs' logs. tests/data/curves holds files that their own libraries wrote."""

import csv
import json
import random
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from dreamer_tf.errors import UsageError
from dreamer_tf.runs.plots.command import main
from tests.runs.plotting import dreamer, lines, rows, write
from tests.support import ROOT

DATA = ROOT / "tests/data/curves"
EXPECTED = json.loads((DATA / "expected.json").read_text())
POLE = "gym_CartPole-v1"


def copy(pattern, folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    return [Path(shutil.copy(path, folder)) for path in sorted(DATA.glob(pattern))]


@pytest.fixture
def points(capsys):
    """Returns `{(task, method): points}` as `--csv` writes them, and what was said beside."""

    def run(words):
        main(f"{words} --csv out/points.csv".split())
        found = {}
        with open("out/points.csv", newline="") as file:
            for row in csv.DictReader(file):
                point = float(row["x"]), float(row["y"])
                found.setdefault((row["task"], row["method"]), []).append(point)
        return found, capsys.readouterr().err

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dreamer_tf.runs.plots.figure.draw", lambda *_: None)
        patch.setattr("dreamer_tf.runs.plots.figure.save", lambda *_: ("", ""))
        yield run


@pytest.fixture
def seeds(capsys):
    """Returns the table's `{(task, method): seeds}`."""

    def run(words):
        main(f"{words} --table --window 0 1e9".split())
        table = rows(capsys.readouterr().out.partition("\n\n")[0])
        return {(row[0], row[1].removesuffix(" ‡")): int(row[6]) for row in table}

    return run


@pytest.mark.parametrize(
    ("name", "reference", "meaning"),
    [
        ("single", "ledger", "in episodes that have ended"),
        ("vec_env", "ledger", "steps of all the monitored environments"),
        ("vec_monitor", "plotted", "in episodes that have ended"),  # It does not say which ended.
    ],
)
def test_monitors_give_the_trainers_own_steps_where_they_can(name, reference, meaning, points):
    found, said = points(f"--indir {DATA / name} --yaxis train/return")

    episodes = EXPECTED[name][reference]
    steps = sorted({x for x, _ in episodes})
    expected = [(x, statistics.fmean(y for end, y in episodes if end == x)) for x in steps]
    assert list(found.values()) == [expected]
    assert said.startswith(f"{name}: r (training episodes) over the sum of l")
    assert meaning in said


def test_a_monitor_that_was_appended_to_keeps_its_order(points):
    write("a/monitor.csv", '#{"t_start": 5.0, "env_id": "A-v0"}\nr,l,t\r\n1,10,8\r\n2,5,0.1\r\n')

    assert points("--indir a")[0] == {("A-v0", "a"): [(10, 1), (15, 2)]}


@pytest.mark.parametrize(
    ("files", "column"),
    [("*", "results"), ("progress.csv", "eval/mean_reward"), ("events*", "eval/mean_reward")],
)
def test_each_log_of_stable_baselines3_gives_its_evaluations(files, column, points):
    copy(f"single/{files}", "a2c")

    found, said = points("--indir a2c")

    expected = [(step, statistics.fmean(returns)) for step, returns in EXPECTED["evaluations"]]
    np.testing.assert_allclose(*found.values(), expected, rtol=1e-7)
    [line] = said.splitlines()
    assert line.startswith(f"a2c: {column} (evaluations) over ")
    assert "(actions in all its environments)" in line


@pytest.mark.parametrize("files", ["progress.csv", "events*"])
def test_a_running_mean_is_called_so(files, points):
    copy(f"single/{files}", "a2c")

    found, said = points("--indir a2c --yaxis train/return")

    ledger, steps = EXPECTED["single"]["ledger"], range(100, 601, 100)
    expected = [(x, statistics.fmean(y for end, y in ledger if end <= x)) for x in steps]
    np.testing.assert_allclose(*found.values(), expected, rtol=1e-7)
    assert "rollout/ep_rew_mean (running means of training episodes" in said


def test_unitys_resumed_run_shares_a_panel_with_ours(points):
    logged = {"step": 1000, "Environment/Cumulative Reward": 3}
    write("mine/3DBall/metrics.jsonl", json.dumps(logged))
    write("mine/settings.json", '{"version": 1, "agent": "mlagents", "settings": {"options": {}}}')

    found, said = points(f"--indir mine {DATA / 'results'}")

    assert found == {
        ("3DBall", "first_run"): [(1e3, 10), (2e3, 20), (3e3, 130), (4e3, 140), (5e3, 150)],
        ("3DBall", "mine"): [(1000, 3)],
    }
    assert said.count("over step (decisions of all the behaviour's agents)") == 2


def test_cleanrls_training_returns_stand_in_and_are_marked(plot, capsys):
    dreamer("mine", [(800, 9)], task=POLE, action_repeat=2)
    flags = f"--indir mine {DATA / 'runs'} --step_scale dqn 2"

    main(f"{flags} --table --csv t.csv".split())
    printed, drawn = capsys.readouterr(), plot(flags)

    assert rows(printed.out)[:2] == [
        [POLE, "dreamer_v1", "720", "800", "9", "0", "1"],
        [POLE, "dqn ‡", "720", "800", "41.5", "0.5", "2"],  # At our steps, though it goes on.
    ]
    assert "‡ Training returns are shown" in printed.out
    assert "(environment steps, 2 for each action), from metrics.jsonl" in printed.err
    assert "(actions in all its environments) times 2" in printed.err
    assert [text.get_text() for text in drawn.legends[0].texts] == ["dreamer_v1", "dqn ‡"]
    assert drawn.artists[0].get_text().startswith("‡ Training returns")
    assert lines(drawn)[POLE]["dqn"] == [(400, 21.5), (800, 41.5), (1200, 61.5)]
    assert Path("t.csv").read_text().count("__dqn__") == 2
    capsys.readouterr()
    main(["--indir", "mine", str(DATA / "runs"), "--table"])
    assert "add --step_scale METHOD N" in capsys.readouterr().err


def test_no_mean_mixes_training_and_evaluation(points):
    copy("single/*", "a2c/0")
    copy("single/monitor.csv", "a2c/1")

    found, said = points("--indir a2c")

    assert [x for x, _ in found["CartPole-v1", "a2c"]] == [200, 400, 600]
    assert f"count as its seeds: {Path.cwd()}/a2c/0, {Path.cwd()}/a2c/1." in said
    assert "a2c/1/monitor.csv: no row has numbers for both step and test/return" in said


def test_any_events_are_read_by_their_tag_up_to_a_cut_or_damage(points):
    Path("own").mkdir()
    with open(path := Path("own/events.out.tfevents.1.v2"), "wb") as file:
        for step in (0, 1, 2):
            for summary in (text_pb("note", "a"), scalar_pb("gain", step + 0.5)):
                RecordWriter(file).write(Event(step=step, summary=summary).SerializeToString())
    whole, expected = path.read_bytes(), [(0, 0.5), (1, 1.5), (2, 2.5)]
    flipped = whole[:-6] + bytes([whole[-6] ^ 1]) + whole[-5:]

    for content, count, warnings in ((whole, 3, 0), (whole[:-9], 2, 0), (flipped, 2, 1)):
        path.write_bytes(content)
        found, said = points("--indir own --columns test/return gain")
        assert [*found.values()] == [expected[:count]]
        assert "over step (the log does not say what it counts)" in said
        assert said.count("Left out the rest") == warnings


def test_damaged_evaluations_and_stray_tables_are_left_out_by_name(points):
    copy("single/monitor.csv", "logs/a2c")
    Path("logs/a2c/evaluations.npz").write_bytes(b"PK")
    write("logs/prices.csv", "item,price\nbolt,2\n")
    dreamer("logs/mine", [(1, 2)], task=POLE)
    write("logs/mine/own/robot.csv", "step,reward\n1,2\n")

    found, said = points("--indir logs")

    assert list(found) == [(POLE, "a2c"), (POLE, "dreamer_v1")]
    assert "evaluations.npz: it is damaged" in said
    assert "prices.csv has no column for step" in said


@pytest.mark.parametrize(
    "text",
    [
        "step,reward,seed\n10,1,1\n20,2.5,1\n10,3,2\n20,4.5,2\n",
        "\ufeffBaseline, May\r\n\r\nSeed;Return;Env Steps\r\n"
        "2;4,5;20\r\n1;1;10\r\n;;\r\n1;2,5;20\r\n2;3;10",
        "run_id,train_return,eval/mean_reward,global_step,note\n"
        "a,0,1,10\na,0,2.5,20\nb,0,3,10\nb,0,4.5,20",
        "Wall time,Step,Value\n1.7e9,10,2\n1.8e9,20,3.5\n",
        "step,return,seed\n10,2,\n20,3.5,\n",
        "step,score,seed\n10,1,1\n20,2.5,1\nstep,score,seed\n10,3,2\n20,4.5,2\n",
    ],
    ids=[
        "published",
        "spreadsheet",
        "both returns",
        "TensorBoard's download",
        "no seeds",
        "joined",
    ],
)
def test_a_plain_table_joins_our_only_task(text, points):
    dreamer("mine", [(20, 9)], task=POLE)
    write("theirs.csv", text)

    found, said = points("--indir mine theirs.csv")

    assert found == {(POLE, "dreamer_v1"): [(20, 9)], (POLE, "theirs"): [(10, 2), (20, 3.5)]}
    assert f"It names no task, so it is shown with {POLE}." in said
    assert "Warning" not in said


def test_a_shuffled_table_of_several_tasks_and_methods_matches_a_loop(points):
    rng = random.Random(0)
    keys = [(task, method) for task in ("hop", "walk") for method in ("a", "b")]
    logged = [(*key, seed, x, rng.uniform(-9, 9)) for key in keys for seed in "12" for x in (5, 9)]
    rng.shuffle(logged)
    body = "".join(",".join(map(str, row)) + "\n" for row in logged)
    write("all.csv", f"env,algorithm,seed,frames,return\n{body}")

    found, _ = points("--indir all.csv")

    for key in keys:
        means = [
            statistics.fmean(r[4] for r in logged if (*r[:2], r[3]) == (*key, x)) for x in (5, 9)
        ]
        np.testing.assert_allclose(found.pop(key), np.transpose([(5, 9), means]))
    assert not found


def test_the_lengths_of_episodes_are_not_taken_for_steps(points):
    write("lengths.csv", "episode,steps,reward\n1,20,1\n2,35,2\n3,30,3\n")
    write("rounds.csv", "episode,step,reward\n1,20,1\n2,20,3\n1,40,5\n")

    with pytest.raises(UsageError, match=r"steps falls at episode 3.* --columns step steps"):
        points("--indir lengths.csv")
    assert points("--indir lengths.csv --columns step steps")[0]
    assert [*points("--indir rounds.csv")[0].values()] == [[(20, 2), (40, 5)]]


def test_rows_that_a_table_does_not_tell_apart_are_named(points):
    write("a.csv", "step,return,variant,seed\n1,1,x,0\n1,3,y,0\n2,9,x,\n")

    found, said = points("--indir a.csv")

    assert [*found.values()] == [[(1, 2)]]
    assert "with the same step are averaged" in said
    assert "that have no seed" in said


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("a2c/CartPole-v1_1 a2c/CartPole-v1_2", {"a2c": 2}),
        ("a2c/0 a2c/1 a2c_seed3", {"a2c": 3}),
        ("CartPole-v1/a2c/0 CartPole-v1/a2c/1", {"a2c": 2}),
        ("tb/A2C_1 tb/DQN_1", {"A2C_1": 1, "DQN_1": 1}),
        ("a2c/logs dqn/logs", {"logs from=a2c": 1, "logs from=dqn": 1}),
        ("batch/64/0 batch/128/0", {"64": 1, "128": 1}),
        ("dreamer_v1/0", {"dreamer_v1 (other program)": 1}),
    ],
)
def test_only_seeds_are_pooled(folders, expected, seeds):
    dreamer("mine", [(600, 1)], task=POLE)
    for folder in folders.split():
        copy("single/evaluations.npz", f"b/{folder}")

    found = seeds("--indir mine b")

    assert found == {(POLE, name): count for name, count in {"dreamer_v1": 1, **expected}.items()}


def test_published_tables_are_named_after_their_tasks(seeds):
    dreamer("mine", [(1, 1)], task="dmc_cup_catch")
    for name in ("cup-catch", "dog-run"):
        write(f"theirs/{name}.csv", "step,reward,seed\n1,2,1\n1,3,2\n")

    assert seeds("--indir theirs") == {("cup-catch", "theirs"): 2, ("dog-run", "theirs"): 2}
    assert seeds("--indir mine theirs theirs/dog-run.csv") == {
        ("dmc_cup_catch", "dreamer_v1"): 1,
        ("dmc_cup_catch", "theirs"): 2,
        ("dog-run", "theirs"): 2,
    }


def test_a_log_that_names_another_task_joins_ours_only_when_told(seeds):
    dreamer("mine", [(600, 1)], task="py_pole:make")
    [monitor] = copy("single/monitor.csv", "sb3")
    monitor.rename("sb3/a2c.monitor.csv")

    assert ("CartPole-v1", "a2c") in seeds("--indir mine sb3")
    together = seeds("--indir mine sb3 --same_task CartPole-v1 py_pole:make")
    assert list(together) == [("py_pole:make", "dreamer_v1"), ("py_pole:make", "a2c")]


def test_lines_of_means_give_what_their_single_episodes_would(points, capsys):
    episodes = {10: [1], 20: [2, 4, 6], 30: [10] * 4 + [20]}
    means = [
        {"step": x, "train/return": statistics.fmean(ys), "train/episodes": len(ys)}
        for x, ys in episodes.items()
    ]
    write("run/metrics.jsonl", "\n".join(map(json.dumps, means)))

    found, said = points("--indir run --yaxis train/return --bins 20")
    main(["--indir", "run", "--table", "--window", "10", "20", "--yaxis", "train/return"])

    assert found["run", "run"] == [(10, 1), (30, statistics.fmean(episodes[20] + episodes[30]))]
    assert "train/return (means of training episodes, weighted by their number)" in said
    assert rows(capsys.readouterr().out)[0][4] == "3.25"
