import json
from pathlib import Path
from typing import Annotated

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf import cli
from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.engine.loop import agents
from dreamer_tf.engine.loop.checkpoint import require_same
from dreamer_tf.errors import UsageError
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.settings.flags import CommandLine
from dreamer_tf.settings.schema import Settings, Size, Tag
from tests.support import ROOT

# The original's flags and defaults, apart from `precision`, which depends on the device.
ORIGINAL = """
logdir . seed 0 steps 5e6 eval_every 1e4 log_every 1e3 log_scalars True log_images True
gpu_growth True task dmc_walker_walk envs 1 parallel none action_repeat 2 time_limit 1000
prefill 5000 eval_noise 0 clip_rewards none deter_size 200 stoch_size 30 num_units 400 dense_act elu
cnn_act relu cnn_depth 32 pcont False free_nats 3 kl_scale 1 pcont_scale 10 weight_decay 0
weight_decay_pattern .* batch_size 50 batch_length 50 train_every 1000 train_steps 100 pretrain 100
model_lr 6e-4 value_lr 8e-5 actor_lr 8e-5 grad_clip 100 dataset_balance False discount 0.99
disclam 0.95 horizon 15 action_dist tanh_normal action_init_std 5 expl additive_gaussian
expl_amount 0.3 expl_decay 0 expl_min 0
"""


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse(line):
    return cli.read_config(line.split())


def test_every_flag_of_the_original_has_its_name_and_default():
    words = ORIGINAL.split()
    arguments = [word if i % 2 else f"--{word}" for i, word in enumerate(words)]
    assert cli.read_config(arguments).model_dump() == parse("").model_dump()


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("--pcont True", "pcont", True),
        ("--pcont", "pcont", True),
        ("--pcont --seed 1", "pcont", True),
        ("--pcont --pcont False", "pcont", False),
        ("--log_images=false", "log_images", False),
        ("--nolog_images", "log_images", False),
        ("--steps 2.5e3", "steps", 2500),
        ("--steps=1_000", "steps", 1000),
        ("-seed 3", "seed", 3),
        ("--precision 16", "precision", "16"),
        ("--weight_decay_pattern a=b", "weight_decay_pattern", "a=b"),
        ("--logdir ~/run", "logdir", Path.home() / "run"),
        ("--configs debug", "batch_size", 4),
        ("--configs debug,cpu", "batch_size", 16),
        ("--configs debug --configs cpu", "time_limit", 100),
        ("--batch_size 50 --configs debug", "batch_size", 50),
    ],
)
def test_spellings(line, name, value):
    assert getattr(parse(line), name) == value


@given(st.integers(0, 10**12), st.sampled_from(["{}", "{}.0", "{:.15e}", "{:_}"]))
def test_any_spelling_of_an_integer_is_exact(number, form):
    assert parse(f"--steps {form.format(number)}").steps == number


@given(st.sampled_from(sorted(set(DreamerConfig.model_fields) - {"logdir"})), st.text())
def test_any_text_is_accepted_or_refused_by_name(name, text):
    try:
        config = cli.read_config([f"--{name}={text}"])
        outcome = json.dumps(config.model_dump(mode="json"), allow_nan=False)
    except UsageError as error:
        outcome = str(error)
    assert name in outcome


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--model_lr nan", "--model_lr cannot be 'nan'"),
        ("--model_lr 1e39", "--model_lr"),
        ("--model_lr -1", "--model_lr"),
        ("--batch_size 0", "--batch_size cannot be '0'"),
        ("--batch_size 1.5", "--batch_size"),
        ("--steps inf", "--steps"),
        ("--steps nan", "--steps"),
        ("--steps 1e999999999", "--steps"),
        ("--steps 1e-999999999", "--steps"),
        ("--horizon 1", "--horizon"),
        ("--discount 1.01", "--discount"),
        ("--action_init_std 0", "--action_init_std"),
        ("--precision 64", "'16', 'bf16' or '32'"),
        ("--weight_decay_pattern (", "regular expression"),
        ("--pcont True --batch_length 1", "--batch_length"),
        ("--pcont maybe", "--pcont cannot be 'maybe'"),
        ("--noseed", "seed"),
        ("--logdir --seed 1", "--logdir needs a value"),
        ("--logdir=", "--logdir"),
        ("--log_dir x", "Did you mean --logdir?"),
        ("--batch-sise 4", "Did you mean --batch_size?"),
        ("--configs debgu", "Did you mean debug?"),
        ("--configs missing.yaml", "missing.yaml"),
        ("--flagfile missing", "missing"),
        ("train", "Unexpected argument 'train'"),
        ("--task dmc_walker_wlak", "Did you mean dmc_walker_walk?"),
        ("--task atari_pnog", "Did you mean atari_pong?"),
        ("--task CartPole-v1", "Did you mean gym_CartPole-v1?"),
        ("--task gym_CartPol-v1", "Did you mean CartPole-v1?"),
        ("--task gym_missing:Env-v0", "Cannot import missing"),
        ("--task py_json", "py_<module>:<function>"),
        ("--task py_json:lodas", "Did you mean loads?"),
        ("--task gym_CartPole-v1 --camera 1", "--camera is for MuJoCo"),
        ("--env_kwargs {g:1}", "JSON object"),
        ("--env_kwargs [1]", "JSON object"),
        ("--observation pixels", "--observation"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(line, message, capsys, tmp_path):
    assert cli.main(["--logdir=run", "--seed=0", *line.split()]) == 2
    [error] = capsys.readouterr().err.splitlines()
    assert message in error
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "content",
    [
        b"--steps=1e3\n--pcont\n--logdir=my run\n",
        b"\xef\xbb\xbf# a\r\n// b\r\n\r\n  --steps = 1e3 \r\n--pcont True\r\n--logdir 'my run'",
        b'--steps 1e3 --pcont \\\n\t--logdir "my run"  # pasted from a shell\n',
        b"--steps\n1e3\n--pcont\nyes\n--logdir\n'my run'\n",
    ],
)
def test_flag_files_as_people_write_them(content):
    Path("flags").write_bytes(content)
    config = parse("--steps 1 --flagfile flags")
    assert (config.steps, config.pcont, config.logdir) == (1000, True, Path("my run"))


def test_hyphens_may_join_a_flags_words():
    assert parse("--batch-size 4 --nolog-images").batch_size == 4


def test_presets_as_people_write_them():
    Path("a.yaml").write_bytes(
        b"\xef\xbb\xbf---\r\nsteps: 1e3 # few\r\npcont: yes\r\nseed: 010\r\n"
    )
    config = parse(f"--configs {Path('a.yaml').rename('A.YML')}")
    assert (config.steps, config.pcont, config.seed) == (1000, True, 10)


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("flagfile", b"--flagfile=a.yaml", "includes itself"),
        ("flagfile", "--seed=1".encode("utf-16"), "not UTF-8"),
        ("configs", b"seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("configs", b"sead: 1", "Did you mean seed?"),
        ("configs", b"seed: true", "--seed"),
        ("configs", b"seed: [1, 2]", "--seed"),
        ("configs", b"seed:1", "should hold lines"),
        ("configs", b"seed: 'open", "not valid YAML"),
    ],
)
def test_bad_files_are_named(flag, content, message):
    Path("a.yaml").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        parse(f"--{flag} a.yaml")


def test_saved_settings_rank_between_defaults_and_presets():
    saved = {"seed": 7, "batch_size": 9, "horizon": 9, "steps": 9}
    Path("settings.json").write_text(json.dumps({"version": 1, "settings": saved}))
    config = parse("--configs debug --horizon 3")
    assert (config.discount, config.seed, config.batch_size, config.horizon) == (0.99, 7, 4, 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"version": 99}', "format version 99"), ('{"vers', "Cannot read"), ("[]", "Cannot read")],
)
def test_unusable_saved_settings_are_named(content, message):
    Path("settings.json").write_text(content)
    with pytest.raises(UsageError, match=message):
        parse("")


def test_discrete_actions_choose_their_own_defaults():
    config = parse("").for_discrete_actions()
    assert (config.action_dist, config.expl) == ("onehot", "epsilon_greedy")
    with pytest.raises(UsageError, match="discrete actions"):
        parse("--action_dist tanh_normal").for_discrete_actions()


def test_the_environments_options_merge_key_by_key(tmp_path):
    (tmp_path / "a.yaml").write_text("env_kwargs: {a: 1, b: 1, c: 1}\neval_env_kwargs: {a: 0}")
    (tmp_path / "b.yaml").write_text("env_kwargs: {b: 2}")
    config = parse('--configs a.yaml,b.yaml --env_kwargs {"c":3} --eval_env_kwargs {"b":0}')
    assert config.env_kwargs == {"a": 1, "b": 2, "c": 3}
    assert config.eval_env_kwargs == {"a": 0, "b": 0}
    with pytest.raises(UsageError, match="--env_kwargs cannot be"):
        parse("--configs a.yaml --env_kwargs [1]")


def test_a_stored_runs_own_command_changes_none_of_its_settings():
    stored = RunFolder(logdir := ROOT / "tests/data/release/v1").saved_settings()
    again = parse(f"--logdir {logdir} --task gym_CartPole-v1 --configs debug").stored()
    defaults = parse("--task gym_CartPole-v1").stored()
    assert all(again[name] == defaults[name] for name in again.keys() - stored.keys())
    assert again["keep_shorter_limit"] is False
    assert again["time_limit"] == stored["time_limit"]


def test_a_run_without_a_render_quality_has_the_full_one():
    stored = RunFolder(ROOT / "tests/data/release/v1").saved_settings()
    draft = parse("--task gym_CartPole-v1 --render_quality draft")
    with pytest.raises(UsageError, match="made with --render_quality full"):
        require_same(draft, stored, draft.tagged(Tag.EPISODES), "episodes")


def test_a_users_agent_may_move_but_ours_may_not_change():
    own, ours = (agents.config_from({"agent": agent}) for agent in ("there:Agent", "sac"))
    require_same(own, {"agent": "here:Agent"}, own.tagged(Tag.WEIGHTS), "weights")
    with pytest.raises(UsageError, match="made with --agent sql"):
        require_same(ours, {"agent": "sql"}, ours.tagged(Tag.WEIGHTS), "weights")


def test_a_stored_game_keeps_the_rules_of_its_preset(tmp_path):
    RunFolder(tmp_path).save_settings("v3", parse("--agent v3 --configs atari100k").stored())
    options = parse('--env_kwargs {"difficulty":1}').environment_options
    assert options == {"repeat_action_probability": 0, "one_life": False, "difficulty": 1}


class Sample(Settings):
    logdir: str = "."
    num_rollouts: int = 1
    num_envs: int = 1
    render: bool | None = None
    ylim: tuple[float, float] | None = None
    env_args: list[str] | None = None


LINE = CommandLine(
    [Sample],
    ["small"],
    Sample.model_fields,
    aliases={"n": "num_rollouts", "dump_dir": "logdir"},
    rest="env_args",
    spaced=True,
    dashed=True,
)


@pytest.mark.parametrize(
    ("line", "flags", "words"),
    [
        ("-n3 a", {"num_rollouts": "3"}, ["a"]),
        ("-n 3 --num-e=2", {"num_rollouts": "3", "num_envs": "2"}, []),
        ("--dump-dir a", {"logdir": "a"}, []),
        ("--render a", {"render": True}, ["a"]),
        ("--render off a", {"render": False}, ["a"]),
        ("--ylim 1 2 --ylim -1e3 0 -h", {"ylim": ["-1e3", "0"], "help": True}, []),
        ("a --env-a --flagfile=b -n", {"env_args": ["--flagfile=b", "-n"]}, ["a"]),
        ("--env_args=b a", {"env_args": ["b"]}, ["a"]),
        ("--norender -- -a", {"render": False}, ["-a"]),
    ],
)
def test_the_forms_of_the_originals_parsers(line, flags, words):
    assert LINE.parse_with_words(line.split()) == (flags, words)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--num 1", "--num could be --num-envs or --num-rollouts"),
        ("--nologdir", "Unknown flag --nologdir. Did you mean --logdir"),
        ("--ylim --render", "--ylim needs a value"),
        ("--logdir a b", "Unexpected argument 'b'. --logdir takes one value"),
    ],
)
def test_a_form_that_no_original_takes_is_refused(line, message):
    with pytest.raises(UsageError, match=message):
        LINE.parse(line.split())


def test_sacreds_keys_rank_below_flags():
    words = ["with", "a", "num_envs=2", "dump_dir='x'", "ylim=None", "--num_envs=3", "--configs=b"]
    assert LINE.parse_sacred(words) == ({"num_envs": "3", "logdir": "x", "ylim": None}, ["a", "b"])
    with pytest.raises(UsageError, match="follow `with`"):
        LINE.parse_sacred(["a"])


def test_a_redefined_field_keeps_its_tags_and_a_commands_own_is_not_stored():
    class Base(Settings):
        units: Annotated[Size, Tag.WEIGHTS, Tag.SCORE] = 1
        track: Annotated[str | None, Tag.COMMAND] = None

    class Derived(Base):
        units: Size = 2
        layers: Annotated[Size | None, Tag.WEIGHTS] = None

    assert Derived.tagged(Tag.WEIGHTS) == ["units", "layers"]
    assert Derived.tagged(Tag.SCORE, Tag.COMMAND) == ["units", "track"]
    assert Derived(track="a").stored() == {"units": 2, "layers": None}
