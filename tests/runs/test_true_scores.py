"""`status` and `plot` show means of evaluations, and name whatever they leave out or mark."""

import csv
import json

import pytest

from dreamer_tf import cli
from dreamer_tf.runs import status
from dreamer_tf.runs.plots.command import main
from tests.runs.plotting import dreamer, lines, rows, trial, write

STEPS = range(1000, 20001, 1000)


def read_csv(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def log(folder, *logged):
    write(f"{folder}/metrics.jsonl", "".join(json.dumps(row) + "\n" for row in logged))


def told(capsys, *words):
    assert cli.main(["status", *words]) == 0
    return capsys.readouterr().out


def footnotes(drawn):
    return " ".join(artist.get_text().replace("\n", " ") for artist in drawn.artists)


@pytest.fixture
def short_seed(tmp_path):
    """`late` ends at 900 and `early` at 300. Returns the seed of `late` that has only begun."""
    for seed in range(3):
        dreamer(f"runs/reach/early/{seed}", [(x, 300 + seed) for x in STEPS])
        reached = STEPS[:2] if seed == 2 else STEPS
        dreamer(f"runs/reach/late/{seed}", [(x, min(900, x // 20) + seed) for x in reached])
    return str(tmp_path / "runs/reach/late/2")


@pytest.mark.parametrize("column", ["test/return", "average_return", "coverage"])
def test_status_gives_the_means_of_evaluations(column, capsys):
    returns = {1000: (0, 10, 20, 90), 2000: (40, 40, 40, 40), 3000: (70, 70, 60, 0)}
    log("runs/a", *({"step": x, column: y} for x, ys in returns.items() for y in ys))
    trial("runs/b", [(1000, 30), (2000, 60), (3000, 50)])

    assert f"{column}: 50 at step 3000; recent mean 40, best 50, first 30." in told(
        capsys, "runs/a"
    )
    assert [row[4:6] for row in rows(told(capsys, "runs"))[:2]] == [
        ["50.0", "50.0"],
        ["50.0", "60.0"],
    ]


@pytest.mark.parametrize("column", ["train/return", "episode/score"])
def test_status_never_gives_one_lucky_training_episode_as_the_best(column, capsys):
    log("run", *({"step": x, column: 100 * (x == 12) + x} for x in range(30)))

    [line] = [line for line in told(capsys, "run").splitlines() if column in line]

    # The best ten are 12 to 21, whose mean is 16.5, with a tenth of the 100.
    assert line.startswith(f"{column} (means of 10 episodes): 24.5 at step 29;")
    assert line.endswith("best 26.5, first 4.5.")


def test_episodes_with_no_score_are_counted_and_are_in_no_mean(plot, capsys):
    scored = [{"step": 1, "test/return": y} for y in (-2, -4)]
    log("runs/a", *scored, *[{"step": 1, "test/unscored": 1}] * 2, {"step": 2, "cut/unscored": 1})
    log("runs/b", {"step": 1, "test/unscored": 1})

    run = json.loads(told(capsys, "runs/a", "--json"))
    assert run["unscored"] == {"test/return": 2, "cut/return": 1}
    assert run["scores"]["test/return"]["last"] == -3
    assert "not finite: 1 left out of test/return." in told(capsys, "runs/b")
    assert "a: Episodes with no score" in told(capsys, "runs")
    assert lines(plot("--indir runs")) == {"runs": {"a": [(1, -3)]}}
    assert "Left out 2 episodes of" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("window", "mean"), [("", 900.5), ("--window 0 2e4", 517.5 + 0.5), ("--window 18e3 9e9", 900.5)]
)
def test_a_short_seed_is_named_and_left_out_of_the_table(short_seed, window, mean, capsys):
    main(f"--indir runs --table --overall --csv t.csv {window}".split())

    [warning] = capsys.readouterr().err.splitlines()
    assert f"Left {short_seed} out of late on reach: it ends at step 2000" in warning
    found = [(float(row["mean"]), row["seeds"], row["left_out"]) for row in read_csv("t.csv")]
    assert found == [(301, "3", ""), (mean, "2 of 3", short_seed)] * 2


def test_a_short_seed_is_named_and_left_out_of_the_figure(short_seed, plot, capsys):
    drawn = plot("--indir runs --overall --csv c.csv")

    expected = [(x, min(900, x // 20) + 0.5) for x in STEPS]
    assert [panel["late"] for panel in lines(drawn).values()] == [expected] * 2
    assert footnotes(drawn) == "Left out as too short: late/2 on reach."
    assert short_seed in capsys.readouterr().err
    named = {(row["method"], row["left_out"]) for row in read_csv("c.csv")}
    assert named == {("early", ""), ("late", short_seed)}


def test_a_short_seed_counts_where_it_is_asked_for(short_seed, plot, capsys):
    main(["--indir", "runs", "--table", "--window", "1800", "2000"])
    printed = capsys.readouterr()
    assert (rows(printed.out)[1][4:], printed.err) == (["101.0", "0.816", "3"], "")
    assert lines(plot("--indir runs --xlim 0 2000"))["reach"]["late"][:2] == [(1e3, 51), (2e3, 101)]
    apart = plot("--indir runs --aggregate none")
    assert (len(apart.axes[0].lines), footnotes(apart), capsys.readouterr().err) == (6, "", "")
    plot("--indir runs --table --window 0 2000 --outdir o")
    assert "Beyond step 2000, the curve of late on reach is based on few" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("a", "b", "stop", "seeds", "warnings"),
    [
        ([100], [10], "100", ["1", "0 of 1"], 1),
        ([100], [10, 10], "100", ["1", "0 of 2"], 2),
        ([100, 100], [10, 10, 10], "100", ["2", "0 of 3"], 3),
        ([100, 97], [91, 89], "100", ["2", "1 of 2"], 1),
        ([100, 100], [100, 500], "100", ["2", "2"], 1),  # One seed was trained further.
        ([100, 100, 10], [100, 500], "100", ["2 of 3", "2"], 2),
    ],
)
def test_the_window_is_that_of_the_full_length_runs(a, b, stop, seeds, warnings, plot, capsys):
    for method, ends in (("a", a), ("b", b)):
        for seed, end in enumerate(ends):
            dreamer(f"runs/walk/{method}/{seed}", [(x, x) for x in range(end + 1)])

    main(["--indir", "runs", "--table"])

    printed = capsys.readouterr()
    assert [(row[3], row[6]) for row in rows(printed.out)] == [(stop, each) for each in seeds]
    assert len(printed.err.splitlines()) == warnings
    assert lines(plot("--indir runs"))["walk"]["b"][-1] == (max(b), max(b))


def test_remedies_are_marked_in_the_figure_and_the_csv(short_seed, plot, tmp_path):
    for folder in (changed := tmp_path / "runs/reach/early/1", tmp_path / short_seed):
        status.write(folder, status.Status(remedies=["--actor_lr divided by 10"]))

    drawn = plot("--indir runs --overall --labels early Early --csv c.csv")
    main(["--indir", "runs", "--overall", "--table", "--csv", "t.csv"])

    assert [text.get_text() for text in drawn.legends[0].texts] == ["Early †", "late"]
    assert footnotes(drawn).startswith("† Remedies changed the settings of Early/1 on reach.")
    for path in ("c.csv", "t.csv"):
        marks = {(row["method"], row["remedied"]) for row in read_csv(path)}
        assert marks == {("early", str(changed)), ("late", "")}


@pytest.mark.parametrize("name", ["=1+1", "+1", "-2+3", "@SUM(1)", " =1"])
@pytest.mark.parametrize(("flags", "key"), [("--table", "mean"), ("", "y")])
def test_a_name_is_no_formula_and_a_negative_number_is_no_text(name, flags, key, plot):
    dreamer(f"runs/{name}/{name}/0", [(1, -2.5)])

    main(f"--indir runs --csv t.csv {flags}".split())

    [row] = read_csv("t.csv")
    assert (row["task"], row["method"], row[key]) == (f"'{name}", f"'{name}", "-2.5")
