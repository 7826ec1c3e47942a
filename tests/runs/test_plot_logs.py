"""How `plot` reads logs that are untidy, damaged, or still being written."""

import json
import math
import os
import time
from pathlib import Path

import pytest

from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.runs.plots.command import main
from tests.runs.plotting import CSV_HEADER, dreamer, lines, rows, trial, write
from tests.support import ROOT

SOFTLEARNING = ROOT / "tests/data/softlearning"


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
        ('2,"3 or 5"\n3,nan\n4,\n', [(1, 2)], "2 rows of"),
        ("3,0\n2,0\n1,4\n", [(1, 4)], "falls back"),
    ],
    ids=["too many cells", "no numbers", "descending"],
)
def test_rows_that_are_lost_are_named(plot, capsys, rest, expected, warning):
    write("run/progress.csv", CSV_HEADER + "1,2\n" + rest)

    assert lines(plot("--indir run"))["run"]["run"] == expected
    [line] = capsys.readouterr().err.splitlines()
    assert warning in line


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
