"""Which task and method `plot` gives each run."""

from pathlib import Path

import pytest

from dreamer_tf.runs.folder import RunFolder
from tests.runs.plotting import dreamer, lines, trial, write
from tests.support import LEGACY, ROOT

SOFTLEARNING = ROOT / "tests/data/softlearning"
RELEASE = ROOT / "tests/data/release"


@pytest.mark.parametrize(
    ("run", "column", "expected"),
    [
        ("sac", "test/return", {"Pendulum-v0": {"SAC": [30]}}),  # 10 to warm up, then 20.
        ("max", "average_return", {"MagellanSparseMountainCar-v0": {"max": [20, 40]}}),
        ("mlagents", "Policy/Entropy", {"gym_CartPole-v1": {"mlagents": [50]}}),
        ("mlagents/Pole", "Policy/Entropy", {"gym_CartPole-v1": {"mlagents": [50]}}),
    ],
)
def test_every_system_has_its_task_and_counts_the_warm_up(plot, run, column, expected):
    drawn = lines(plot("--indir", RELEASE / run, "--yaxis", column))

    steps = {t: {m: [x for x, _ in xy] for m, xy in panel.items()} for t, panel in drawn.items()}
    assert steps == expected


def test_behaviours_are_not_averaged_as_if_they_were_seeds(plot):
    for seed in (0, 1):
        dreamer(f"runs/soccer/mine/{seed}/Goalie", [(1, seed)])
        dreamer(f"runs/soccer/mine/{seed}/Striker", [(1, 10 + seed)])
        RunFolder(Path(f"runs/soccer/mine/{seed}")).save_settings("mlagents", {"options": {}})

    assert lines(plot("--indir runs")) == {
        "Goalie": {"mine": [(1, 0.5)]},
        "Striker": {"mine": [(1, 10.5)]},
    }
    assert lines(plot("--indir runs/soccer/mine/0"))["Striker"] == {"0": [(1, 10)]}


def test_runs_of_max_share_a_panel_only_with_those_of_their_environment(plot):
    for name, environment, score in [("a", "Ant", 1), ("b", "Ant", 3), ("c", "Car", 9)]:
        dreamer(f"runs/x/{name}", [(1, score)])
        settings = {"env_name": environment, "seed": score, "n_exploration_steps": score}
        RunFolder(Path(f"runs/x/{name}")).save_settings("max", settings)

    assert lines(plot("--indir runs")) == {"Ant": {"max": [(1, 2)]}, "Car": {"max": [(1, 9)]}}


def test_both_programs_share_the_panel_of_a_gymnasium_task(plot):
    dreamer("runs/a", [(1, 2)], task="gym_Hopper-v5")
    trial("runs/b", [(1, 5)])
    assert lines(plot("--indir runs")) == {
        "gym_Hopper-v5": {"SAC": [(1, 5)], "dreamer_v1": [(1, 2)]}
    }


def test_the_originals_files(plot):
    assert lines(plot("--indir", LEGACY / "plain", SOFTLEARNING)) == {
        "Pendulum-v0": {"SAC": [(3000, -1321.002), (4000, -1122.955), (5000, -124.77106)]},
        "plain": {"plain": [(120, 2.6270809173583984)]},
    }
    assert list(lines(plot("--indir", LEGACY))["dreamer"]) == ["pcont", "plain"]


def test_runs_that_differ_only_in_seed_belong_together_at_any_depth(plot):
    dreamer("runs/a", [(1, 10)], task="walk", seed=0, horizon=15, steps=5)
    dreamer("runs/x/y/z/b", [(1, 20)], task="walk", seed=1, horizon=15, steps=9)
    dreamer("runs/c", [(1, 70)], task="walk", seed=0, horizon=5, steps=5)
    dreamer("runs/d", [(1, 1)], task="hop", seed=0, horizon=5, steps=5)
    Path("runs/x/loop").symlink_to(Path("runs").resolve())

    assert lines(plot("--indir runs runs/a/metrics.jsonl")) == {
        "hop": {"dreamer_v1 horizon=5": [(1, 1)]},
        "walk": {"dreamer_v1 horizon=15": [(1, 15)], "dreamer_v1 horizon=5": [(1, 70)]},
    }


def test_a_name_means_the_same_on_every_task(plot):
    runs = ("a", 5, 1), ("a", 15, 2), ("b", 5, 3), ("c", 15, 4), ("d", 9, 7)
    for task, horizon, score in runs:
        dreamer(f"runs/{score}", [(1, score)], task=task, horizon=horizon, discount=ord(task) / 100)
    trial("runs/ours", [(1, 5)])
    write("runs/theirs.csv", "task,method,step,return\nb,SAC,1,6\n")

    assert lines(plot("--indir runs")) == {
        "Hopper-v5": {"SAC": [(1, 5)]},
        "a": {"dreamer_v1 horizon=15": [(1, 2)], "dreamer_v1 horizon=5": [(1, 1)]},
        "b": {"dreamer_v1 horizon=5": [(1, 3)], "SAC (other program)": [(1, 6)]},
        "c": {"dreamer_v1 horizon=15": [(1, 4)]},
        "d": {"dreamer_v1": [(1, 7)]},
    }


@pytest.mark.parametrize("indir", ["runs", "runs/walk", "runs/walk/mine", "."])
def test_a_tree_names_its_methods_from_any_level(plot, indir):
    dreamer("runs/walk/mine/0", [(1, 2)])
    dreamer("elsewhere/.hidden", [(1, 4)], task="walk", precision="16")
    Path("runs/walk/mine/1").symlink_to(Path("elsewhere/.hidden").resolve())

    assert lines(plot("--indir", indir)) == {"walk": {"mine": [(1, 3)]}}


def test_a_tree_with_its_own_name_for_the_task_keeps_its_methods_apart(plot):
    dreamer("runs/w/old/1", [(1, 2)], task="walk")
    dreamer("runs/w/new/1", [(1, 4)], task="walk")

    assert lines(plot("--indir runs")) == {"walk": {"new": [(1, 4)], "old": [(1, 2)]}}


@pytest.mark.parametrize("columns", ["", "--xaxis total_timestep --yaxis test/return"])
def test_a_sweep_shares_a_panel_with_dreamer(plot, columns):
    catch = ("dm_control", "ball_in_cup", "catch")
    for name, seed, tau, score in [("a", 0, 0.1, 2), ("b", 1, 0.1, 4), ("c", 0, 0.2, 9)]:
        trial(f"sweep/{name}", [(1, score)], seed, tau, catch)
    write("sweep/experiment.json", "{}")
    trial("sweep/tune/a", [(1, 1000)], 0, 0.1, catch)
    dreamer("run", [(1, 7)], task="dmc_cup_catch")

    assert lines(plot(f"--indir sweep run {columns}")) == {
        "dmc_cup_catch": {"SAC tau=0.1": [(1, 3)], "SAC tau=0.2": [(1, 9)], "dreamer_v1": [(1, 7)]}
    }
