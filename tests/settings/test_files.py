"""Limits on what users write, and their text in CSV files."""

import csv
import io

import pytest

from dreamer_tf import cli as dreamer
from dreamer_tf.settings.files import parse_json
from softlearning_tf import cli as softlearning
from softlearning_tf.algorithms.experiments.results import Results

DEEP = "[" * 5000 + "]" * 5000


def test_json_may_have_twenty_levels():
    assert parse_json("[" * 20 + "1" + "]" * 20)
    with pytest.raises(ValueError, match="20 levels"):
        parse_json('{"a":' * 21 + "1" + "}" * 21)


@pytest.mark.parametrize(
    ("program", "words", "name", "text", "message"),
    [
        (dreamer, ["--flagfile=f"], "f", "#" * 2**21, "limit of 1 MiB"),
        (dreamer, ["--configs=f.yaml"], "f.yaml", f"env_kwargs: {DEEP}", "20 levels"),
        (dreamer, ["--logdir=."], "settings.json", DEEP, "20 levels"),
        (dreamer, [f"--observation_keys={DEEP}"], "f", "", "20 levels"),
        (dreamer, ["plot", "--scores=f.json"], "f.json", DEEP, "20 levels"),
        (softlearning, ["max", "with", "f.yaml"], "f.yaml", "seed: &a [*a]", "20 levels"),
        (
            softlearning,
            ["run_example_dry", "examples.development", f"--set=a={DEEP}"],
            "f",
            "",
            "150 brackets",
        ),
    ],
    ids=range(7),
)
def test_too_much_is_refused(program, words, name, text, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(text)
    assert program.main(words) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_accents_print_in_an_ascii_locale(monkeypatch):
    monkeypatch.setattr("sys.stdout", screen := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert softlearning.main(["max", "print_config", "with", "exploit", "dump_dir=é"]) == 0
    screen.seek(0)
    assert "logdir = '\\xe9'" in screen.read()


def test_text_stays_text_in_a_table(tmp_path):
    results = Results(tmp_path, {}, 0)
    for iteration in (1, 2):
        results.add({"training_iteration": iteration, "=key": -1, "name": '@a,"b"\n'})
    results.close()
    with (tmp_path / "progress.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["training_iteration", "'=key", "name"]
    assert rows == [[iteration, "-1", '\'@a,"b"\n'] for iteration in "12"]
