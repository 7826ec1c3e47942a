"""The `plot` command, against hand-computed numbers and the data of the lines that it draws."""

import json
import math
import statistics
import subprocess
import sys
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from matplotlib.colors import to_hex

from dreamer_tf.errors import UsageError
from dreamer_tf.runs.plots.command import main
from dreamer_tf.runs.plots.config import PlotConfig
from dreamer_tf.runs.plots.curves import Curve, binned
from tests.runs.plotting import dreamer, lines, rows, write
from tests.support import LEGACY, ROOT

SCORES = ROOT.parent / "shared" / "legacy/scores"
SOFTLEARNING = ROOT / "tests/data/softlearning"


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
        np.testing.assert_allclose(np.transpose(curve[:2]), expected, atol=1e-8)


def test_seeds_at_different_steps_are_interpolated_but_not_extended(plot):
    dreamer("runs/walk/mine/0", [(0, 0), (20, 20)])
    dreamer("runs/walk/mine/1", [(10, 100), (22, 160)])

    assert lines(plot("--indir runs"))["walk"]["mine"] == [(0, 0), (10, 55), (20, 85), (22, 160)]
    apart = plot("--indir runs --aggregate none").axes[0]
    assert [line.get_ydata().tolist() for line in apart.lines] == [[0, 20], [100, 160]]
    assert not apart.collections


def test_a_baseline_with_two_scores_is_named(plot, capsys):
    write("scores/a.json", '{"walk": {"best": 1, "same": 3}}')
    write("scores/b.json", '{"walk": {"best": 2, "same": 3}}')

    assert lines(plot("--scores scores"))["walk"]["best"] == [(0, 2), (1, 2)]
    [line] = capsys.readouterr().err.splitlines()
    assert "b.json replaces the score 1 of best on walk" in line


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
        ("", ["180", "200", "0.125", "0", "1 of 2"]),
        ("--window 150 250", ["150", "250", "0.125", "0", "1 of 2"]),
        ("--window 1e6 2e6", ["1000000", "2000000", "-", "-", "0 of 2"]),
    ],
)
def test_the_table_averages_within_each_run_first(window, expected, capsys):
    dreamer("runs/walk/mine/0", [(79, 999), (80, 10), (90, 5), (90, 35), (100, 30)])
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
    flags = ["--indir", LEGACY, SOFTLEARNING, ROOT / "tests/data/curves", "--outdir", Path.cwd()]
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
        ("--indir bad", "holds no metrics.jsonl, CSV file, evaluations.npz or TensorBoard"),
        ("--indir new", "No run has logged anything yet"),
        ("--indir nan", "No run has a row with numbers for both step and test/return"),
        ("--indir tables/words.csv", "no column for step among: when, gain. Name one with"),
        ("--indir tables/bare.csv", "bare.csv has no rows"),
        ("--indir tables/two.csv", "step could be frame or step. Choose with --columns step"),
        ("--indir tables/comma.csv", "has 1,500, which could be 1500 or 1.500"),
        ("--indir tables/unit.csv", "return has '5 pts', which cannot be read as a number"),
        ("--indir tables/gain.csv", "--columns test/return COLUMN takes another"),
        ("--columns test/return gain", "--columns: nothing is called gain"),
        ("--columns loss test/return", "--columns names loss, which is not an --xaxis or --yaxis"),
        ("--step_scale rum 2", "--step_scale: nothing is called rum. Did you mean run?"),
        ("--step_scale run 0", "--step_scale cannot be"),
        ("--step_scale run 2 --xaxis episodes", "is for --xaxis step"),
        ("--same_task run walk", "--same_task: nothing is called walk. There are: run."),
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
    write("tables/words.csv", "when,gain\n1,2\n")
    write("tables/bare.csv", "step,return\n")
    write("tables/two.csv", "frame,step,reward\n2,1,5\n")
    write("tables/comma.csv", "step;return\n10;1,500\n")
    write("tables/unit.csv", "step,return\n1,2\n2,5 pts\n")
    write("tables/gain.csv", "step,gain\n1,2\n")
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
