"""Limits on what users write, the values in it, and their text in CSV files."""

import csv
import io

import pytest

from dreamer_tf import cli as dreamer
from dreamer_tf.errors import UsageError
from dreamer_tf.settings.files import parse_json, read_text, read_yaml
from softlearning_tf import cli as softlearning
from softlearning_tf.experiments.results import Results

DRY = ["run_example_dry", "examples.development", "--algorithm=SAC"]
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
        (dreamer, ['--env_kwargs={"a":' + "[" * 11 + "]" * 11 + "}"], "f", "", "10 levels"),
        (softlearning, [*DRY, f"--set=git_sha={'[' * 30}{']' * 30}"], "f", "", "20 levels"),
        (dreamer, ['--env_kwargs={"a": 1, "a": 2}'], "f", "", "a is set twice"),
        (dreamer, ["--configs=f.yaml"], "f.yaml", "seed: !!python/name:os.sep", "unknown tag"),
        (dreamer, ["--configs=f.yaml"], "f.yaml", "seed: 'open", "scalar at line 1"),
        (softlearning, ["max", "with", "exploit", "seed={[1]}"], "f", "", "seed cannot be"),
    ],
    ids=range(13),
)
def test_what_cannot_be_read_is_named(
    program, words, name, text, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(text)
    assert program.main(words) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_nested_yaml_values_are_what_they_look_like(tmp_path):
    (file := tmp_path / "a, b.yaml").write_text(
        "<<: {seed: 010}\nenv_kwargs: {a: 010, b: 08, c: 1:30, d: 2026-13-45, e: no, f: 1e-5,"
        " g: '1', h: !!int x, i: !!bool x, j: ~, k: 0xFF}"
    )
    config = dreamer.read_config([f"--configs={file}", f"--logdir={tmp_path}"])
    expected = [10, 8, "1:30", "2026-13-45", False, 1e-5, "1", "x", "x", None, 255]
    assert (config.seed, list(config.env_kwargs.values())) == (10, expected)


def test_a_name_that_is_not_utf8_becomes_a_folder(tmp_path):
    assert softlearning.main([*DRY, "--exp-name=caf\udce9", f"--local-dir={tmp_path}"]) == 0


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


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (dreamer, ["--flagfile=/dev/zero"]),
        (dreamer, ["--configs=endless.yaml"]),
        (dreamer, ["evaluate", "--flagfile=/dev/zero"]),
        (dreamer, ["plot", "--flagfile=/dev/zero"]),
        (dreamer, ["plot", "--scores=/dev/zero"]),
        (dreamer, ["plot", "--indir=metrics.jsonl"]),
        (dreamer, ["plot", "--indir=progress.csv"]),
        (softlearning, [*DRY, "--flagfile=/dev/zero"]),
        (softlearning, ["max", "--flagfile=/dev/zero"]),
        (softlearning, ["max", "with", "endless.yaml"]),
        (softlearning, ["mlagents", "endless.yaml"]),
    ],
    ids=lambda words: " ".join(words) if isinstance(words, list) else "",
)
def test_an_endless_file_is_refused(program, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dreamer_tf.runs.plots.logs._MOST_BYTES", 2**20)
    for name in ("endless.yaml", "metrics.jsonl", "progress.csv"):
        (tmp_path / name).symlink_to("/dev/zero")
    assert program.main(words) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "larger than the limit of 1 MiB" in line


def test_a_file_may_be_as_large_as_the_limit(tmp_path):
    (file := tmp_path / "f").write_bytes(b"a\r\nb\rc")
    assert read_text(file, 6) == "a\nb\nc"
    with pytest.raises(UsageError, match="larger than the limit"):
        read_text(file, 5)


@pytest.mark.parametrize("use", ["*long", "{*long : 1}"])
def test_aliases_cannot_multiply_a_long_text(use, tmp_path):
    def with_copies(count):
        (file := tmp_path / "f.yaml").write_text(f"[&long {'a' * 10**4}{f', {use}' * count}]")
        return read_yaml(file)

    assert len(with_copies(100)) == 101
    with pytest.raises(UsageError, match="1 MiB once its aliases are expanded"):
        with_copies(110)
