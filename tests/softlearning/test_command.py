import contextlib
import json
import shutil
import subprocess
import sys
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf.errors import UsageError
from dreamer_tf.runs import ray_tune
from softlearning_tf import cli, get_parser
from softlearning_tf.experiments import examples
from softlearning_tf.experiments.plan import _resources_per_trial, claim, make_plan
from tests.softlearning.support import CONFIG, LEGACY, WITHOUT_TENSORBOARD, launch, table, trials_in
from tests.support import ROOT

DRY = ["run_example_dry", "examples.development", "--algorithm", "SAC"]


def parsed(*words):
    return get_parser().parse_args(words)


def plan_of(args):
    return make_plan("examples.development", examples.load("examples.development"), args, print)


def planned(*words):
    return plan_of(parsed("--algorithm=SAC", *words)).trials


@pytest.mark.parametrize(
    ("words", "value"), [("y Yes t TRUE on 1", True), ("n No f False OFF 0", False)]
)
def test_booleans_have_the_originals_spellings(words, value):
    for word in words.split():
        assert parsed("--checkpoint-at-end", word).checkpoint_at_end is value
        assert parsed(f"--include-dashboard={word}").include_dashboard is value


def test_prefixes_and_either_joining_of_words_parse():
    args = parsed("--exp", "a b", "--total_steps=5", "--check-numerics", "off", "--confirm-remote")
    assert (args.exp_name, args.total_steps, args.check_numerics) == ("a b", 5, "off")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


PARSER = get_parser()


@given(JSON)
def test_set_takes_any_json_value(value):
    assert PARSER.parse_args([f"--set=a.b={json.dumps(value)}"]).set == [(("a", "b"), value)]


@given(st.text("[]{}(),:'\" =.-1ea\\", max_size=12))
def test_set_gives_a_value_or_a_usage_error_for_any_text(text):
    with contextlib.suppress(UsageError):
        [(key, _)] = PARSER.parse_args([f"--set=a={text}"]).set
        assert key == ("a",)


def test_a_flag_file_from_windows_reads_like_the_command_line(tmp_path):
    text = f"# Mine\r\n--domain Hopper\r\n\r\n  --set={CONFIG}.tau=1e-2 \r\n--exp-name=é\r\n"
    (file := tmp_path / "my flags").write_text(text, encoding="utf-8-sig")
    typed = parsed("--domain=Hopper", f"--set={CONFIG}.tau=0.01", "--exp-name=é")
    assert parsed("--flagfile", str(file)) == typed


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run_exmaple_local"], "Did you mean run_example_local?"),
        (["run_example_local", "examples.developmnt"], "Did you mean examples.development?"),
        (["launch_example_gce", "examples.development"], "`ray job submit"),
        (["simulate_policy", "nowhere"], "nowhere is not a checkpoint folder"),
        (DRY[:2], "--algorithm is required"),
        ([*DRY[:3], "sca"], "--algorithm cannot be 'sca'"),
        ([*DRY, "--totl-steps=5"], "Did you mean --total-steps?"),
        ([*DRY, "--fail-fast", "maybe"], "--fail-fast cannot be 'maybe'"),
        ([*DRY, f"--set={CONFIG}.tua=0.1"], f"Unknown key {CONFIG}.tua. Did you mean tau?"),
        ([*DRY, "--set=run_params.sed=1"], "Unknown key run_params.sed. Did you mean seed?"),
        ([*DRY, "--set=tau=1"], "Unknown key tau"),
        ([*DRY, f"--set={CONFIG}.tau=2"], f"{CONFIG}.tau cannot be 2"),
        ([*DRY, f"--set={CONFIG}.epoch_length=0"], "epoch_length cannot be 0"),
        ([*DRY, f"--grid={CONFIG}.tau=0.1"], "--grid needs a list"),
        ([*DRY, f"--set={CONFIG}=null"], "broke a part of the variant"),
        ([*DRY, "--set=run_params=null"], "run_params cannot be None"),
        ([*DRY, "--set=environment_params.training.kwargs.env=<Mine>"], "Register the environ"),
        ([*DRY, "--domain=.x:Foo"], "Cannot import .x"),
        ([DRY[0], "examples.multi_goal", "--domain=Hopper"], "has one task"),
        ([*DRY, "--restore=auto"], "needs an --exp-name"),
        ([*DRY, "--domain=Hoper", "--task=v5"], "Did you mean Hopper-v5?"),
        ([*DRY, "--domain=Pusher2d"], "Pusher2d is not part of this port"),
        ([*DRY, "--universe=robosuite"], "robosuite is not part of this port"),
        ([*DRY, "--set=policy_params.class_name=RealNVPPolicy"], "RealNVPPolicy is not part"),
        ([*DRY, "--set=replay_pool_params.class_name=UnionPool"], "UnionPool is not part"),
        ([*DRY, "--set=sampler_params.class_name=RemoteSampler"], "RemoteSampler is not part"),
    ],
)
def test_bad_input_gets_one_line(words, message, capsys):
    assert cli.main(words) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_dry_run_counts_trials_writes_nothing_and_needs_no_tensorflow(tmp_path):
    words = [*DRY, f"--local-dir={tmp_path}", "--num-samples=2", f"--grid={CONFIG}.tau=0.1,0.2,1"]
    code = f"import sys, softlearning_tf.cli as c; c.main({words})"
    code += "; assert 'tensorflow' not in sys.modules"
    out = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert out.endswith("Number of trials: 6\n")
    assert not list(tmp_path.iterdir())


def test_a_grid_crosses_its_values_and_repeats_get_the_next_seeds():
    trials = planned("--seed=5", "--num-samples=2", f"--grid={CONFIG}.tau=[0.1, 1e-2]")
    variants = [trial.variant for trial in trials]
    found = [(v["run_params"]["seed"], v["algorithm_params"]["config"]["tau"]) for v in variants]
    assert found == [(5, 0.1), (5, 0.01), (6, 0.1), (6, 0.01)]
    assert len({trial.folder for trial in trials}) == 4


@pytest.mark.parametrize(
    ("flags", "epochs", "length"),
    [
        ("--domain=HalfCheetah --task=v3", 120, 25_000),
        ("--domain=Swimmer --task=v3", 1, 1000),
        ("--domain=MountainCarContinuous", 1, 10_000),
        ("--domain=Hopper --task=v3 --total-steps=60000", 3, 25_000),
        (f"--set={CONFIG}.total_steps=5e4", 50, 1000),
        ("--universe=dm_control --domain=quadruped --task=run", 400, 25_000),
    ],
)
def test_run_lengths_follow_the_task(flags, epochs, length):
    config = planned(*flags.split())[0].variant["algorithm_params"]["config"]
    assert (config["n_epochs"], config["epoch_length"]) == (epochs, length)


def test_a_grid_reaches_below_a_computed_value_and_no_repeat_is_a_copy():
    trials = planned("--grid=environment_params.evaluation.kwargs.g=5,10")
    found = [trial.variant["environment_params"]["evaluation"]["kwargs"] for trial in trials]
    assert found == [{"g": 5}, {"g": 10}]
    trials = planned("--grid=run_params.seed=0,1", "--num-samples=2")
    assert [trial.variant["run_params"]["seed"] for trial in trials] == [0, 1, 2, 3]


def test_commands_that_start_together_get_folders_of_their_own(tmp_path):
    args = parsed("--algorithm=SAC", f"--local-dir={tmp_path}")
    first, second = plan_of(args), plan_of(args)
    assert claim(first, args)
    assert claim(second, args) == (second.folder != first.folder)
    assert all(claim(plan_of(args), args) for _ in range(3))


def test_auto_remembers_the_checkpoint_and_the_seeds_that_a_sweep_began_with(tmp_path):
    flags = [f"--local-dir={tmp_path}", "--exp-name=a", "--num-samples=2"]
    first = plan_of(parsed("--algorithm=SAC", *flags, f"--restore={LEGACY / 'checkpoint_4'}"))
    first.folder.mkdir(parents=True)
    (first.folder / "experiment.json").write_text(json.dumps({"version": 2, **first.record}))
    again = [(trial.folder, trial.restore) for trial in planned(*flags, "--restore=auto")]
    assert again == [(trial.folder, LEGACY / "checkpoint_4") for trial in first.trials]


def test_a_name_cannot_leave_the_folder(tmp_path):
    [trial] = planned(f"--local-dir={tmp_path}", "--exp-name=/../..", "--trial-name-template=../x")
    assert trial.folder.resolve().parents[4] == tmp_path


def test_the_resource_flags_override_the_json_only_when_given(capsys):
    assert cli.main([*DRY, '--resources-per-trial={"cpu": 7, "gpu": 1}', "--trial-gpus=0.5"]) == 0
    resources = json.loads(capsys.readouterr().out.split("\n", 1)[1].rpartition("Number")[0])
    assert resources["resources_per_trial"] == {
        "cpu": 7,
        "gpu": 0.5,
        "extra_cpu": 0,
        "extra_gpu": 0,
    }


def test_a_trial_on_ray_takes_a_gpu_if_there_is_one(monkeypatch):
    ray = types.SimpleNamespace(
        nodes=lambda: [{"Alive": True, "Resources": {"CPU": 8, "GPU": 2}}],
    )
    monkeypatch.setitem(sys.modules, "ray", ray)
    resources = ray_tune._with_defaults(_resources_per_trial(parsed()))
    assert (resources["cpu"], resources["gpu"]) == (4, 1)


OWN_EXAMPLE = """
import examples.utils
from ray import tune

def get_parser():
    parser = examples.utils.get_parser()
    parser.add_argument("--gain", type=int)
    return parser

def get_variant_spec(args):
    twice = tune.sample_from(lambda spec: 2 * spec.config.gain)
    return {"gain": args.gain, "twice": twice, "run_params": {"seed": 3}}

def get_trainable_class(args):
    def train(variant, reporter):
        for step in range(2):
            reporter(score=variant["twice"] + step)
    return train
"""


@pytest.mark.slow
def test_a_users_own_example_runs_from_the_current_folder(tmp_path):
    (tmp_path / "mine.py").write_text(WITHOUT_TENSORBOARD + OWN_EXAMPLE)
    words = ["mine", "--gain=4", "--local-dir=out", "--exp-name=a", "--restore=auto"]
    for expected in ("Iteration 2", "It had already finished."):
        process = launch("run_example_local", *words, "--upload-dir=far [1]", cwd=tmp_path)
        output, _ = process.communicate()
        assert (process.returncode, expected in output) == (0, True), output
    scores = [[row["score"] for row in table(trial)] for trial in trials_in(tmp_path)]
    assert scores == [["8", "9"]] * 2


def test_simulate_policy_opens_an_environment_that_an_example_registers(tmp_path, monkeypatch):
    trial = shutil.copytree(LEGACY, tmp_path / "old")
    variant = (trial / "params.json").read_text()
    (trial / "params.json").write_text(variant.replace("Pendulum", "Swing"))
    (tmp_path / "swing.py").write_text(
        "from examples.development import *\nimport gymnasium\n"
        "gymnasium.register('Swing-v0', 'gymnasium.envs.classic_control:PendulumEnv')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    words = ["simulate_policy", str(trial / "checkpoint_4"), "-n1", "-l2"]
    assert (cli.main(words), cli.main([*words, "--example=swing"])) == (2, 0)
