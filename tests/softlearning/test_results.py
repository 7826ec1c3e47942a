"""A trial's rows survive the loss of either file that holds them."""

import contextlib

import pytest

from softlearning_tf.experiments.results import DROPPED, Results
from tests.softlearning.support import table


def write(folder, kept, iterations):
    with contextlib.closing(Results(folder, {"seed": 0}, kept)) as results:
        for number in iterations:
            results.add({"training_iteration": number, "score": -number / 3, "=name": "-x"})


DAMAGE = {
    "deleted": None,
    "emptied": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "first row lost": lambda data: data.replace(b"-0.3333333333333333,", b"\xff"),
    "saved by a spreadsheet": lambda data: b"\xef\xbb\xbf" + data.replace(b",", b";"),
}


@pytest.mark.parametrize("file", ["result.json", "progress.csv"])
@pytest.mark.parametrize("how", DAMAGE)
def test_the_table_keeps_every_row(file, how, tmp_path):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    for folder, last in ((whole, 5), (resumed, 3)):
        folder.mkdir()
        write(folder, 0, range(1, last + 1))
    path = resumed / file
    path.write_bytes(DAMAGE[how](path.read_bytes())) if DAMAGE[how] else path.unlink()
    write(resumed, 3, [4])
    write(resumed, 4, [5])
    assert (resumed / "progress.csv").read_bytes() == (whole / "progress.csv").read_bytes()


def test_later_rows_that_only_the_table_has_are_moved_and_not_lost(tmp_path):
    write(tmp_path, 0, [1, 2, 3])
    (tmp_path / "result.json").unlink()
    write(tmp_path, 2, [])
    assert [row["training_iteration"] for row in table(tmp_path)] == ["1", "2"]
    assert '"score": "-1.0"' in (tmp_path / DROPPED).read_text()
