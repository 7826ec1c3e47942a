"""The `plot` command, against hand-computed numbers and the data of the lines that it draws."""

import json
import math
import os
import re
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from matplotlib.colors import to_hex

from dreamer_tf.errors import UsageError
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.runs.plots.command import main
from dreamer_tf.runs.plots.config import PlotConfig
from dreamer_tf.runs.plots.curves import Curve, binned
from tests.runs.plotting import CSV_HEADER, dreamer, lines, rows, trial, write
from tests.support import LEGACY, ROOT

SCORES = ROOT.parent / "shared" / "legacy/scores"
SOFTLEARNING = ROOT / "tests/data/softlearning"
RELEASE = ROOT / "tests/data/release"


def test_bins_are_averaged_within_a_run_and_then_over_seeds(plot):
    dreamer("runs/walk/mine/0", [(5, 1), (10, 2), (15, 4), (16, 10), (25, 20), (27, 7)])
    dreamer("runs/walk/mine/1", [(5, 3), (15, 9), (20, 5), (26, 7)])

    drawn = plot("--indir runs --bins 10")

    # The seeds' bins are 1, 3, 15, 7 and 3, 9, 5, 7. Two seeds lie at mean ± deviation.
    assert lines(drawn) == {"walk": {"mine": [(5, 2), (15, 6), (25, 10), (27, 7)]}}
    band = set(map(tuple, drawn.axes[0].collections[0].get_paths()[0].vertices.tolist()))
    assert band == {(5, 1), (5, 3), (15, 3), (15, 9), (25, 5), (25, 15), (27, 7)}


@hypothesis.seed(0)
@hypothesis.given(
    runs=st.lists(
        st.lists(st.tuples(st.integers(-20, 80), st.floats(-1e3, 1e3)), min_size=1),
        min_size=1,
        max_size=3,
    ),
    width=st.integers(1, 30),
    unit=st.sampled_from([1, 0.1, 1e4]),
)
@hypothesis.example(runs=[[(0, 0.0), (3, 1.0), (4, 2.0)]], width=1, unit=0.1)
def test_bins_match_a_walk_over_whole_numbers(runs, width, unit):
    every_x = [x for run in runs for x, _ in run]
    curves = [Curve(np.array(run)[:, 0] * unit, np.array(run)[:, 1]) for run in runs]

    for run, curve in zip(runs, binned(curves, width * unit), strict=True):
        expected = [
            (min(edge, max(every_x)) * unit, statistics.fmean(inside))
            for edge in range(min(every_x), max(every_x) + width, width)
            if (inside := [y for x, y in run if edge - width < x <= edge])
        ]
        np.testing.assert_allclose(np.transpose(curve), expected, atol=1e-8)


def test_seeds_at_different_steps_are_interpolated_but_not_extended(plot):
    dreamer("runs/walk/mine/0", [(0, 0), (20, 20)])
    dreamer("runs/walk/mine/1", [(10, 100), (30, 200)])

    assert lines(plot("--indir runs"))["walk"]["mine"] == [(0, 0), (10, 55), (20, 85), (30, 200)]
    apart = plot("--indir runs --aggregate none").axes[0]
    assert [line.get_ydata().tolist() for line in apart.lines] == [[0, 20], [100, 200]]
    assert not apart.collections


@pytest.mark.parametrize("writer", [dreamer, trial])
@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ([(1, 2), (1, 4), (2, 5)], [(1, 3), (2, 5)]),
        ([(1, 2), (2, math.nan), (3, None), (4, ""), (5, math.inf), (6, 1)], [(1, 2), (6, 1)]),
        ([(1, 1), (2, 2), (3, 3), (4, 4), (2, 7), (2, 9), (3, 6)], [(1, 1), (2, 8), (3, 6)]),
    ],
    ids=["several episodes", "no numbers", "resumed"],
)
def test_untidy_rows(plot, writer, points, expected):
    writer("run", points)

    [panel] = lines(plot("--indir run")).values()

    assert list(panel.values()) == [expected]


def test_other_lines_that_run_ahead_are_no_sign_of_resuming(plot):
    logged = [{"step": 4, "loss": 1}, {"step": 1, "test/return": 0}, {"step": 8, "loss": 2}]
    write("run/metrics.jsonl", "\n".join(map(json.dumps, logged)))

    assert lines(plot("--indir run --yaxis loss"))["run"]["run"] == [(4, 1), (8, 2)]


@pytest.mark.parametrize(
    ("name", "start", "last"),
    [
        ("metrics.jsonl", '{"step": 1, "test/return": 5}\n', '{"step": 20, "test/return": 75}'),
        ("progress.csv", CSV_HEADER + "1,5\n", "20,75\n"),
    ],
)
def test_a_half_written_line_is_ignored_wherever_it_ends(name, start, last, capsys):
    for length in range(len(last) + 1):
        write(f"run/{name}", start + last[:length])
        with RunFolder(Path("run")).writing():
            main(["--indir", "run", "--table", "--window", "0", "99"])
        printed = capsys.readouterr()
        assert float(rows(printed.out)[0][4]) == (40 if length == len(last) else 5)
        assert not printed.err


def finished(path, text):
    write(path, text)
    os.utime(path, (0, 0))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metrics.jsonl", '{"step": 1, "test/return": 5}\n{"step": 20, "test/return": 75}'),
        ("progress.csv", CSV_HEADER + "1,5\n20,75"),
        ("progress.csv", "test/return , step\n5, 1\n75, 20"),
    ],
)
def test_a_finished_file_needs_no_final_line_end(plot, name, text, capsys):
    with RunFolder(Path("run")).writing():
        finished(f"run/{name}", text)

    assert lines(plot("--indir run"))["run"]["run"] == [(1, 5), (20, 75)]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("rest", "expected"), [("", [(1, 5), (20, 7)]), ("5", [(1, 5)])])
def test_a_new_file_with_no_lock_is_finished_if_it_stays_as_it_is(
    plot, monkeypatch, rest, expected
):
    def go_on_writing(seconds):
        with open("run/progress.csv", "a") as file:
            file.write(rest)

    monkeypatch.setattr(time, "sleep", go_on_writing)
    write("run/progress.csv", CSV_HEADER + "1,5\n20,7")

    assert lines(plot("--indir run"))["run"]["run"] == expected


@pytest.mark.parametrize(
    "text",
    ["step,test/return,loss\n10,1,0\n20,2,0\n30,7", "test/return,step\n1,10\n2,20\n75,3"],
    ids=["cells are missing", "the step falls back"],
)
def test_a_row_that_a_crash_has_cut_is_not_misread(plot, text):
    finished("run/progress.csv", text)

    assert lines(plot("--indir run"))["run"]["run"] == [(10, 1), (20, 2)]


@pytest.mark.parametrize(
    ("rest", "expected", "warning"),
    [
        ("2,3,5\n3,4\n", [(1, 2), (3, 4)], "line 3 of"),
        ('2,"3,5"\n3,nan\n4,\n', [(1, 2)], "2 rows of"),
        ("3,0\n2,0\n1,4\n", [(1, 4)], "falls back"),
    ],
    ids=["too many cells", "no numbers", "descending"],
)
def test_rows_that_are_lost_are_named(plot, capsys, rest, expected, warning):
    write("run/progress.csv", CSV_HEADER + "1,2\n" + rest)

    assert lines(plot("--indir run"))["run"]["run"] == expected
    [line] = capsys.readouterr().err.splitlines()
    assert warning in line


@pytest.mark.parametrize(("end", "flags", "count"), [(50, "", 1), (95, "", 0), (50, "none", 0)])
def test_a_mean_that_loses_a_seed_on_its_way_is_named(plot, capsys, end, flags, count):
    dreamer("runs/walk/mine/0", [(0, 0), (100, 1)])
    dreamer("runs/walk/mine/1", [(0, 0), (end, 1)])

    plot("--indir runs --aggregate", flags or "std")

    assert capsys.readouterr().err.count("Beyond step 50, the mean of mine on walk") == count


def test_a_baseline_with_two_scores_is_named(plot, capsys):
    write("scores/a.json", '{"walk": {"best": 1, "same": 3}}')
    write("scores/b.json", '{"walk": {"best": 2, "same": 3}}')

    assert lines(plot("--scores scores"))["walk"]["best"] == [(0, 2), (1, 2)]
    [line] = capsys.readouterr().err.splitlines()
    assert "b.json replaces the score 1 of best on walk" in line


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


def test_a_table_without_the_samplers_column_gets_the_warm_up_of_its_settings(plot):
    trial("run", [(100, 5)], num_warmup_samples=30)

    assert lines(plot("--indir run"))["Hopper-v5"]["SAC"] == [(130, 5)]


def test_steps_without_the_warm_up_are_named_beside_dreamers(plot, capsys):
    dreamer("run", [(1, 2)])

    alone = plot("--xaxis total_timestep --indir", SOFTLEARNING)
    assert lines(alone)["Pendulum-v0"]["SAC"][0] == (1000, -1321.002)
    assert not capsys.readouterr().err
    plot("--xaxis total_timestep --indir run", SOFTLEARNING)
    assert "total_timestep leaves out the warm-up" in capsys.readouterr().err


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


def test_damaged_lines_and_empty_runs_are_left_out_with_a_warning(plot, capsys):
    write("runs/walk/mine/0/metrics.jsonl", '{"step": 1, "te\n{"step": 2, "test/return": 3}\n')
    dreamer("runs/walk/mine/1", [])

    assert lines(plot("--indir runs")) == {"walk": {"mine": [(2, 3)]}}
    damaged, empty = capsys.readouterr().err.splitlines()
    assert "line 1 of" in damaged
    assert "mine/1/metrics.jsonl" in empty


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(plot):
    dreamer("runs/a", [(1, 2), (3, 4)], task="walk")
    trial("runs/b", [(1, 5), (3, 6)])
    write("scores.json", '{"walk":\n{"best": 9}}')
    write("flags", "--indir runs \\\n  --scores scores.json  # Published.\n--labels 'walk' 'A b'\n")
    for path in filter(Path.is_file, Path().rglob("*")):
        write(path, "\ufeff" + path.read_text().replace("\n", "\r\n"))

    assert lines(plot("--flagfile flags")) == {
        "Hopper-v5": {"SAC": [(1, 5), (3, 6)]},
        "A b": {"dreamer_v1": [(1, 2), (3, 4)], "best": [(0, 9), (1, 9)]},
    }


def test_both_programs_share_the_panel_of_a_gymnasium_task(plot):
    dreamer("runs/a", [(1, 2)], task="gym_Hopper-v5")
    trial("runs/b", [(1, 5)])
    assert lines(plot("--indir runs")) == {
        "gym_Hopper-v5": {"SAC": [(1, 5)], "dreamer_v1": [(1, 2)]}
    }


def test_the_manuals_examples(capsys):
    dreamer("logdir/a", [(5e5, 1), (9.5e5, 7)], task="dmc_walker_walk")
    write("scores/baselines.json", '{"dmc_walker_walk": {"dreamer": 900, "d4pg": 950}}')
    commands = re.findall(r"^dreamer plot (.*)", (ROOT / "docs/plots.md").read_text(), re.M)
    for command in commands:
        main(shlex.split(command, comments=True))
    assert Path("plots/logdir/curves.png").is_file()
    assert re.search(r"dreamer_v1 +\| +900000 \| 1000000 \| +7 ", capsys.readouterr().out)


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
        "hop": {"dreamer_v1": [(1, 1)]},
        "walk": {"dreamer_v1 horizon=15": [(1, 15)], "dreamer_v1 horizon=5": [(1, 70)]},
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


def test_regular_expressions_select_tasks_methods_and_baselines(plot):
    for folder in ("walk/dreamer", "walk/other", "hop/dreamer"):
        dreamer(f"runs/{folder}/0", [(1, 2)])
    write("scores/final.json", '{"walk": {"d4pg": 9, "a3c": 1, "x": null}, "run": {"d4pg": 3}}')
    curves = [
        {"task": "walk", "method": "dreamer", "xs": [1, 2, 3], "ys": [y, 2 * y, None]}
        for y in (10, 30)
    ]
    write("scores/curves.json", json.dumps(curves))

    drawn = plot("--indir runs --tasks al --methods ^d --scores scores --baselines 4 dream")

    assert lines(drawn) == {
        "walk": {
            "d4pg": [(0, 9), (1, 9)],
            "dreamer (baseline)": [(1, 20), (2, 40)],
            "dreamer": [(1, 2)],
        }
    }
    assert [line.get_linestyle() for line in drawn.axes[0].lines] == ["--", "-", "-"]
    assert list(lines(plot("--scores scores/final.json"))) == ["run", "walk"]


@pytest.mark.skipif(not SCORES.is_dir(), reason="The published scores are not beside the checkout.")
def test_the_published_scores(capsys):
    runs = json.loads((SCORES / "dreamer.json").read_text())
    at = [run["ys"][run["xs"].index(1005000)] for run in runs if run["task"] == "dmc_walker_walk"]

    main(["--scores", str(SCORES), "--tasks", "walker_walk", "--table", "--window", "1e6", "1.1e6"])

    printed = {row[1]: row[4:] for row in rows(capsys.readouterr().out)}
    assert printed["d4pg_100m"] == ["968.3", "-", "-"]
    expected = pytest.approx([np.mean(at), np.std(at), 5], abs=0.051)
    assert list(map(float, printed["dreamer (baseline)"])) == expected


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        ("--window 80 100", ["80", "100", "35.0", "15.0", "2"]),  # Of 20 and 50.
        ("", ["90", "100", "37.5", "12.5", "2"]),  # Of 25 and 50.
        ("--window 150 250", ["150", "250", "0.125", "0", "1 of 2"]),
        ("--window 1e6 2e6", ["1000000", "2000000", "-", "-", "0 of 2"]),
    ],
)
def test_the_table_averages_within_each_run_first(window, expected, capsys):
    dreamer("runs/walk/mine/0", [(79, 999), (80, 10), (90, 20), (100, 30)])
    dreamer("runs/walk/mine/1", [(95, 50), (200, 0.125)])

    main(f"--indir runs --table {window}".split())

    assert rows(capsys.readouterr().out) == [["walk", "mine", *expected]]
    assert not Path("plots").exists()


def test_layout_flags(plot, capsys):
    for task in "abc":
        dreamer(f"runs/{task}/_one/0", [(0, 0), (1e6, 5)])
    dreamer("runs/c/two/0", [(0, 0), (1e6, 5)])

    drawn = plot(
        "--indir runs --cols 2 --size 3 2 --xlim 0 1e6 --ylim -1e3 0 --xticks 3 --xlabel Steps "
        "--palette red blue --colors two #123456 --labels two Second twoo typo"
    )

    assert drawn.get_size_inches().tolist() == [6, 4]
    assert [axes.get_xlabel() for axes in drawn.axes] == ["", "Steps", "Steps"]
    assert [axes.get_ylabel() for axes in drawn.axes] == ["test/return", "", "test/return"]
    last = drawn.axes[2]
    assert (last.get_xlim(), last.get_ylim()) == ((0, 1e6), (-1e3, 0))
    assert [tick.get_text() for tick in last.get_xticklabels()] == ["0", "500k", "1M"]
    assert [to_hex(line.get_color()) for line in last.lines] == ["#ff0000", "#123456"]
    assert [text.get_text() for text in drawn.legends[0].texts] == ["_one", "Second"]
    assert "twoo. Did you mean two?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "folder"), [("", "plots/runs"), ("--table --outdir out --subdir False", "out")]
)
def test_files_are_written_and_labels_are_not_mathtext(flags, folder):
    broken = r"$\nothing{$"
    dreamer(f"runs/{broken}/{broken}/0", [(1, 2), (2, 3)])

    main(["--indir", "runs/", "--xlabel", broken, "--ylabel", broken, *flags.split()])

    assert Path(folder, "curves.png").read_bytes().startswith(b"\x89PNG")
    assert Path(folder, "curves.pdf").read_bytes().startswith(b"%PDF")


def test_tensorflow_and_pyplot_are_not_imported():
    script = (
        "import sys; from dreamer_tf.runs.plots.command import main; main(sys.argv[1:]);"
        "assert not {'tensorflow', 'keras', 'pandas', 'matplotlib.pyplot'} & set(sys.modules)"
    )
    flags = ["--indir", LEGACY, SOFTLEARNING, "--outdir", Path.cwd()]
    subprocess.run([sys.executable, "-c", script, *flags], cwd=ROOT, check=True)


def test_help_lists_every_flag(capsys):
    main(["--help"])

    shown = capsys.readouterr().out.replace("[no]", "")
    assert all(f"--{name}:" in shown for name in PlotConfig.model_fields)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--indir", "--indir needs a value"),
        ("--indir nowhere", "nowhere does not exist"),
        ("--indir bad", "holds no metrics.jsonl or progress.csv"),
        ("--indir new", "No run has logged anything yet"),
        ("--indir nan", "No run has a row with numbers for both step and test/return"),
        ("--indir excel", "separated by commas, and not by semicolons"),
        ("--yaxis test/retrun", "column test/retrun. Did you mean test/return?"),
        ("--xaxis qqq", "There are: step, test/return"),
        ("--bin 3", "Unknown flag --bin. Did you mean --bins?"),
        ("--bins -1", "--bins cannot be '-1'"),
        ("--bins 1 2", "--bins takes one value"),
        ("--subdir maybe", "True or False"),
        ("--xlim 0", "two numbers"),
        ("--ylim 5 1", "first number should be below"),
        ("--labels a", "pairs of a name and a value"),
        ("--tasks (", "valid regular expression"),
        ("--methods x", "--methods x matches none of: run"),
        ("--colors run gren", "gren is not a colour. Did you mean green?"),
        ("--palette virids", "Did you mean viridis?"),
        ("--normalize a b", "--normalize is for --overall"),
        ("--overall --scores bad/flat.json --normalize a", "two names"),
        ("--statistic mode", "'mean', 'median' or 'iqm'"),
        ("--yaxis test/return los", "the --yaxis column los"),
        ("--csv run/progress.csv", "another name than progress.csv"),
        ("--csv . --table", "Is a directory"),
        ("--csv bad/flags/a.csv --table", "Cannot write to --csv"),
        ("--scores bad/plain.json.gz", "Not a gzipped file"),
        ("--window 0 1", "--window needs --table"),
        ("--baselines d4pg", "give a score file"),
        ("--scores nowhere", "Cannot read nowhere"),
        ("--scores run", "holds no .json file"),
        ("--scores bad/cut.json", "not valid JSON"),
        ("--scores bad/flat.json", "not a score file"),
        ("--scores bad/uneven.json", "not a score file"),
        ("--flagfile bad/flags", "includes itself"),
        ("--outdir bad/flags", "Cannot write to --outdir"),
    ],
)
def test_bad_input_is_named_in_one_line(flags, message):
    dreamer("run", [(1, 2)])
    dreamer("new", [])
    dreamer("nan", [(1, math.nan)])
    write("excel/progress.csv", "step;test/return\n1;2,5\n")
    write("bad/cut.json", "{")
    write("bad/plain.json.gz", "[]")
    write("bad/flat.json", '{"walk": 3}')
    write("bad/uneven.json", '[{"task": "a", "method": "b", "xs": [1], "ys": []}]')
    write("bad/flags", "--flagfile bad/flags")

    with pytest.raises(UsageError) as raised:
        main(f"--indir run {flags}".split())

    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("words", [[], ["logdir"]])
def test_a_missing_indir_is_named(words):
    with pytest.raises(UsageError, match="--indir"):
        main(words)
