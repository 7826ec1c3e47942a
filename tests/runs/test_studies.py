"""`plot` for a paper: statistics over tasks, several columns, CSV, and other programs' files."""

import csv
import gzip
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from dreamer_tf.runs.plots.command import main
from dreamer_tf.runs.plots.curves import estimate
from dreamer_tf.runs.plots.logs import Log
from tests.runs.plotting import dreamer, lines, rows, trial, write
from tests.support import ROOT

RLIABLE = json.loads((ROOT / "tests/data/rliable/figures.json").read_text())


def read_csv(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("statistic", ["mean", "median", "iqm"])
def test_the_table_and_the_curve_of_all_tasks_have_rliables_figures(statistic, plot):
    for (seed, task), score in np.ndenumerate(RLIABLE["scores"]):
        dreamer(f"runs/task{task}/mine/{seed}", [(0, 0), (10, score)])
    flags = f"--indir runs --overall --statistic {statistic} --csv"
    main(f"{flags} table.csv --table".split())
    drawn = plot(f"{flags} curves.csv")

    value, low, high = RLIABLE[statistic]
    for row, key in ((read_csv("table.csv")[-1], statistic), (read_csv("curves.csv")[-1], "y")):
        assert (row["task"], float(row[key])) == ("all tasks", pytest.approx(value, rel=1e-12))
        ends = float(row["low"]), float(row["high"])
        assert ends == pytest.approx((low, high), abs=0.04 * (high - low))
    assert lines(drawn)["all tasks"]["mine"] == [(0, 0), (10, pytest.approx(value))]


def test_one_tasks_statistic_is_over_its_seeds():
    seeds = [[1, 2, 4, 100]]
    assert [estimate(seeds, kind)[0] for kind in ("mean", "median", "iqm")] == [26.75, 3, 3]
    assert estimate([[5], [7]], "mean") == (6, 6, 6)  # Tasks are never resampled.


def test_a_task_with_more_seeds_weighs_no_more_in_the_interquartile_mean():
    few, others = [1, 7], [[2, 30], [4, 5], [3, 50]]
    assert estimate([few, *others], "iqm")[0] == (3 + 4 + 5 + 7) / 4
    assert estimate([few * 3, *others], "iqm")[0] == pytest.approx((3 + 4 + 5 + 7) / 4)


def test_a_single_seed_has_no_interval(plot, capsys):
    dreamer("runs/a/mine/0", [(1, 2), (2, 3)])

    main(["--indir", "runs", "--table", "--overall"])

    assert [row[4:] for row in rows(capsys.readouterr().out)] == [["3", "-", "-", "1"]] * 2
    assert not any(axes.collections for axes in plot("--indir runs --overall").axes)


def test_all_tasks_are_normalised_and_need_every_task(plot, capsys):
    dreamer("runs/a/mine/0", [(0, 10), (10, 30), (20, 50)])
    dreamer("runs/b/mine/0", [(5, 1), (10, 2)])
    dreamer("runs/a/partial/0", [(10, 1)])
    write("scores.json", '{"a": {"random": 10, "human": 50}, "b": {"random": 0, "human": 2}}')

    drawn = plot(
        "--indir runs --overall --scores scores.json --baselines hum --normalize random human"
    )

    assert lines(drawn)["all tasks, normalised"] == {
        "mine": [(5, (0.25 + 0.5) / 2), (10, (0.5 + 1) / 2)]
    }
    assert "partial is left out of all tasks, since it has no run on b" in capsys.readouterr().err


def test_success_rates_of_all_systems_share_a_plot_beside_their_returns(plot, capsys):
    line = {"step": 1, "train/return": 5}
    write("runs/t/sac/0/metrics.jsonl", json.dumps(line | {"train/is_success": 0.1}))
    write("runs/t/v3/0/metrics.jsonl", json.dumps(line | {"train/success": 0.2}))
    header = "total_timestep,training/episode-reward-mean,"
    header += "training/environment_infos/is_success-last-mean"
    write("runs/t/SQL/0/progress.csv", f"{header}\n1,6,0.3\n")
    unity = {"step": 1, "Environment/Cumulative Reward": 7, "Environment/is_success": 0.4}
    write("runs/t/ppo/0/metrics.jsonl", json.dumps(unity))
    flags = "--indir runs --yaxis train/return train/success"

    returns, successes = plot(flags).axes
    main(f"{flags} --table".split())

    assert (returns.get_ylabel(), successes.get_ylabel()) == ("train/return", "train/success")
    assert [line.get_ydata()[0] for line in successes.lines] == [0.3, 0.4, 0.1, 0.2]
    table = rows(capsys.readouterr().out.partition("\n")[2])
    assert [(row[0], row[5]) for row in table[1::4]] == [
        ("train/return", "7"),
        ("train/success", "0.4"),
    ]


@pytest.mark.parametrize(
    ("other", "names"),
    [
        ({"time_limit": 500}, ["mine time_limit=1000", "mine time_limit=500"]),
        ({"action_repeat": 4}, ["mine action_repeat=2", "mine action_repeat=4"]),
        ({"render_quality": "draft"}, ["mine render_quality=draft", "mine render_quality=full"]),
        ({"model_lr": 1}, ["mine"]),
    ],
)
def test_not_even_a_tree_pools_runs_under_other_rules(other, names, plot):
    usual = {"task": "walk", "time_limit": 1000, "action_repeat": 2}
    dreamer("runs/walk/mine/0", [(1, 2)], **usual)
    dreamer("runs/walk/mine/1", [(1, 4)], **usual | other)

    assert list(lines(plot("--indir runs"))["walk"]) == names


def test_a_lone_run_and_a_tasks_own_spelling_leave_a_trees_names_alone(plot):
    own = {"task": "gym_reach:Reach-v0", "model_lr": 1}
    dreamer("logs/table/gym_reach_Reach-v0/dreamer_v1/0", [(1, 2)], **own)
    dreamer("logs/table/gym_reach_Reach-v0/mine/0", [(1, 9)], **own)
    dreamer("logs/lone", [(1, 4)], **own)

    assert lines(plot("--indir logs")) == {own["task"]: {"dreamer_v1": [(1, 3)], "mine": [(1, 9)]}}


def test_tasks_with_no_step_in_common_get_no_empty_panel(plot, capsys):
    dreamer("runs/a/mine/0", [(1, 2)])
    dreamer("runs/b/mine/0", [(5, 2)])

    assert list(lines(plot("--indir runs --overall"))) == ["a", "b"]
    assert "share no step" in capsys.readouterr().err


def test_the_official_dreamer_v3s_scores_and_logs(plot, capsys):
    Path("scores").mkdir()
    for kind, score in (("proprio", 7), ("vision", 9)):
        run = {
            "task": "dmc_ball_in_cup_catch",
            "method": "dreamerv3",
            "seed": 0,
            "xs": [1],
            "ys": [score],
        }
        Path(f"scores/dmc_{kind}-dreamerv3.json.gz").write_bytes(
            gzip.compress(json.dumps([run]).encode())
        )
    for seed, name in enumerate(("metrics.jsonl", "scores.jsonl")):
        write(f"runs/{seed}th/{name}", json.dumps({"step": 1, "episode/score": seed}) + "\n")
        settings = f"logdir: /{seed}\nseed: {seed}\ntask: dmc_cup_catch\nrun: {{steps: {seed}}}\n"
        write(f"runs/{seed}th/config.yaml", settings)
    trial("runs/ours", [(1, 3)], environment=("dm_control", "ball_in_cup", "catch"))

    assert lines(plot("--indir runs --scores scores")) == {
        "dmc_cup_catch": {
            "dreamerv3 in dmc_proprio-dreamerv3 (baseline)": [(1, 7)],
            "dreamerv3 in dmc_vision-dreamerv3 (baseline)": [(1, 9)],
            "SAC": [(1, 3)],
            "official_dreamerv3": [(1, 0.5)],
        }
    }
    assert "its training returns are shown" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["metrics.jsonl", "progress.csv"])
def test_reading_takes_less_than_three_times_a_files_size(name):
    """Every cell in the file is one that is drawn."""
    points = list(enumerate(np.random.default_rng(0).normal(size=10_000).tolist(), start=10**6))
    (dreamer if name == "metrics.jsonl" else trial)("run", points)
    path, peaks = Path("run", name), []
    for _ in range(2):  # One reading may happen to pay for a table of the whole process.
        tracemalloc.start()
        curve = Log(path, ["test/return"]).curve("step", "test/return")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert list(zip(curve.xs, curve.ys, strict=True)) == points
    assert min(peaks) < 3 * path.stat().st_size
