"""Flag files mean the same to all three grammars: Dreamer's, `plot`'s and softlearning's."""

import contextlib
import os
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf import cli
from dreamer_tf.errors import UsageError
from dreamer_tf.runs.plots import config as plot_config
from dreamer_tf.settings.files import with_flag_files
from softlearning_tf.experiments.flags import get_parser
from softlearning_tf.exploration import command as max_command
from softlearning_tf.mlagents import command as mlagents_command

READERS = {
    "seed": cli.read_config,
    "cols": lambda words: plot_config.read_config(["--indir", ".", *words]),
    "num_samples": lambda words: get_parser().parse_args(["--algorithm=SAC", *words]),
}
each_grammar = pytest.mark.parametrize("flag", READERS)


@pytest.fixture(autouse=True)
def _at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def value(flag, *words):
    return getattr(READERS[flag](list(words)), flag)


@each_grammar
@pytest.mark.parametrize(
    "text",
    ["--{}=7", "\ufeff# mine\r\n\r\n  --{}\t7  # seven\r\n", "--{} \\\r\n  '7'", "--{} = 7 \n"],
)
def test_a_file_stands_where_it_is_named(flag, text):
    Path("mes clés").write_bytes(text.format(flag).encode())
    assert value(flag, f"--{flag}=3", "--flagfile", "~/mes clés") == 7
    assert value(flag, "--flagfile=mes clés", f"--{flag}=3") == 3


@each_grammar
def test_files_nest_ten_deep(flag):
    Path("0").write_text(f"--{flag}=7")
    for level in range(1, 11):
        Path(str(level)).write_text(f"--flagfile={level - 1}")
    assert value(flag, "--flagfile=9") == 7
    with pytest.raises(UsageError, match="at most 10 deep"):
        value(flag, "--flagfile=10")


@each_grammar
@pytest.mark.parametrize(
    ("word", "message"),
    [("=a", "includes itself"), ("=absent", "absent"), ("", "needs a value"), ("=", "needs a")],
)
def test_bad_files_are_named(flag, word, message):
    Path("a").write_text("--flagfile b")
    Path("b").write_text("--flagfile a")
    with pytest.raises(UsageError, match=message):
        value(flag, f"--flagfile{word}")


def words_of(text):
    Path("f").write_text(text)
    return list(with_flag_files(["--flagfile=f"]))


@pytest.mark.parametrize(
    "text",
    [
        "--set a.d='[1, 2]'",
        "--set=a.d='[1, 2]'",
        '--logdir=~/"my run"',
        r"--logdir=my\ run",
        '--exp-name "a --b" --seed=1',
        r'--env_kwargs "{\"g\": 1}"',
        "--env_kwargs '{\n  \"g\": 1\n}'",
        "with max_explore debug",
        "--set 'a=[1,\n2]'",
        "--logdir run#2",
        "--logdir=''",
    ],
)
def test_quoting_is_the_shells(text):
    assert words_of(text) == shlex.split(text)


@given(st.lists(st.text("ab '\"#\\$[{é", max_size=6), max_size=4))
def test_any_words_survive_the_shells_quoting(words):
    assert words_of(shlex.join(words)) == words


@pytest.mark.parametrize(
    "line",
    ["--logdir=my run", '--env_kwargs={"g": [1, 2]}', r"--logdir=a\b", "--logdir=l'été d'avant"],
)
def test_a_value_with_a_line_to_itself_needs_no_quotes(line):
    assert words_of(f"# --seed 1 \\\n{line}  # It's mine.\n") == [line]


def test_spaces_beside_an_equals_sign_mean_nothing():
    assert words_of("--a =1 --b= 2 --c = 3 --d= --e") == ["--a=1", "--b=2", "--c=3", "--d=", "--e"]


def test_a_players_arguments_end_with_the_file_and_are_not_expanded(monkeypatch):
    runs = []
    monkeypatch.setattr(mlagents_command.system, "train", runs.append)
    Path("c.yaml").write_text("default_settings: {trainer_type: sac}")
    Path("f").write_text("--env-args level1")
    mlagents_command.main(["c.yaml", "--flagfile=f", "--seed=3"])
    mlagents_command.main(["c.yaml", "--seed=3", "--env-args", "--flagfile=f"])
    found = [(run.seed, list(run.document.env_settings.env_args)) for run in runs]
    assert found == [(3, ["level1"]), (3, ["--flagfile=f"])]


def test_an_open_quote_is_named_and_long_gaps_are_quick():
    with pytest.raises(UsageError, match="line 2: the quotation mark is not closed"):
        words_of(f"--seed{' ' * 10**6}1\n--logdir='my run\n--seed=1")


@pytest.mark.parametrize("filler", [" ", "a", r"\a", "a'a"])
def test_a_long_line_that_ends_in_quotes_is_read_at_once(filler):
    words = words_of(f"--logdir={filler * 200_000} 'my run'")
    assert words[-1].endswith("my run")


def test_a_file_may_hold_all_of_a_max_command():
    Path("lr=1, b.yaml").write_text("seed: 5")
    Path("f").write_text("with max_explore debug 'lr=1, b.yaml'\n--dump_dir out")
    config = max_command.read_config(["--flagfile=f"])
    assert (config.mode, config.seed, config.logdir) == ("max_exploration", 5, Path("out"))


def test_softlearning_negates_flags_and_does_not_lose_an_abbreviated_file():
    assert get_parser().parse_args(["--nocheckpoint_at_end"]).checkpoint_at_end is False
    with pytest.raises(UsageError, match="in full"):
        get_parser().parse_args(["--flagf", "f"])


@each_grammar
@pytest.mark.parametrize(
    ("copies", "last", "message"),
    [(9, "", "more than 1,000 times"), (2, "#" * 10**4, "1 MiB in all")],
    ids=["often", "much"],
)
def test_files_that_multiply_each_other_are_refused(flag, copies, last, message):
    for level in range(8):
        Path(f"f{level}").write_text(f"--flagfile=f{level + 1}\n" * copies)
    Path("f8").write_text(last)
    with pytest.raises(UsageError, match=message):
        value(flag, "--flagfile=f0")


def test_the_limit_holds_for_a_whole_command_line_and_no_longer():
    Path("f").write_text("--seed=1 #" + "é" * 300_000)
    for _ in range(2):
        assert value("seed", "--flagfile=f") == 1
    with pytest.raises(UsageError, match="1 MiB in all"):
        value("seed", "--flagfile=f", "--flagfile=f")


@contextlib.contextmanager
def piped(text):
    """Yields the name of a pipe, as the shell's `<(...)` does."""
    outlet, inlet = os.pipe()
    with open(outlet, "rb"):
        with open(inlet, "w") as file:
            file.write(text)
        yield f"/dev/fd/{outlet}"


@each_grammar
def test_a_pipe_serves_as_a_file(flag):
    with piped(f"--{flag}=7") as name:
        assert value(flag, f"--flagfile={name}") == 7


def test_a_pipe_gives_a_sweep_its_own_flags_and_the_trainers(monkeypatch):
    calls = []
    monkeypatch.setattr(cli.sweep, "run", lambda *given: calls.append(given))
    with piped("--seeds 7 --batch_size 3") as name:
        assert cli.main(["sweep", f"--flagfile={name}"]) == 0
    [(flags, options)] = calls
    assert (list(options.seeds), int(flags["batch_size"])) == ([7], 3)
