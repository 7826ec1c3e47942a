"""The two promises: public names and flags stay, and stored runs open.

`python -m tests.test_release` prints the present surface. Only additions may go into its file.
"""

import contextlib
import inspect
import io
import json
import re
import shutil
import sys

import flag_tables
import imageio.v2 as imageio
import numpy as np
import pytest
import tensorflow as tf

import dreamer_tf
import softlearning_tf
from dreamer_tf import cli as dreamer
from dreamer_tf.api.world_model import WorldModel
from dreamer_tf.registry import AGENTS
from dreamer_tf.runs import checkpoints, status, storage, trackers
from dreamer_tf.settings import presets
from softlearning_tf import cli as softlearning
from softlearning_tf.experiments.variant import Variant
from softlearning_tf.exploration import environments
from softlearning_tf.exploration.buffer import Buffer
from softlearning_tf.exploration.config import CAR
from softlearning_tf.mlagents import demos
from softlearning_tf.mlagents.config import Document
from tests.mlagents.support import command
from tests.support import ROOT, flat, snapshot

pytestmark = pytest.mark.no_xla
STORED = ROOT / "tests/data/release"
LATER = ROOT / "tests/data/later"
RECENT = ROOT / "tests/data/571b119"
NEWEST = ROOT / "tests/data/0.2.0"
EXPERIMENT = "sac/gym/Pendulum/v0/2026-12-26T11-39-38-stored"
TRIAL = f"{EXPERIMENT}/trial_0_seed=0_2026-12-26_11-39-38"
GO_ON = (
    "run_example_local examples.development --algorithm SAC --seed 0 --local-dir sac "
    "--exp-name stored --restore auto --trial-name-template trial --total-steps 30 "
    "--set policy_params.config.hidden_layer_sizes=[4] "
    "--set Q_params.config.hidden_layer_sizes=[4] "
    "--set algorithm_params.config.num_warmup_samples=10 "
    "--set sampler_params.config.max_path_length=10"
)
FEWER = "--updates_per_action=0.2"
EXPORTS = pytest.mark.exports
HELPS = {
    dreamer: [
        "",
        "--agent=v3",
        "--agent=ppo",
        "--agent=sac",
        "--agent=sql",
        "--agent=xqc",
        "evaluate",
        "export",
        "sweep",
        "plot",
        "status",
        "imagine",
        "--agent=own:Agent",
    ],
    softlearning: ["run_example_local", "simulate_policy", "max", "mlagents", "evaluate", "export"],
}


def flags_of(program, words):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        assert program.main([*words.split(), "--helpfull"]) == 0
    return re.findall(r"^  (?:-\w(?: \S+)?, ?)?--(?:\[no\])?([\w-]+)", text.getvalue(), re.M)


def signatures(package):
    for name in package.__all__:
        yield name
        yield from members_of(name, getattr(package, name))


def members_of(name, thing):
    for key, member in vars(thing).items() if inspect.isclass(thing) else [("", thing)]:
        function = getattr(member, "__func__", getattr(member, "fget", member))
        if inspect.isfunction(function) and (key == "__init__" or not key.startswith("_")):
            parameters = inspect.signature(function).parameters.values()
            plain = [p.replace(annotation=p.empty) for p in parameters if p.name[0] != "_"]
            yield f"{name}.{key}".rstrip(".") + str(inspect.Signature(plain))


def keys_of(model):
    schema = model.model_json_schema()
    return {
        key for part in (schema, *schema["$defs"].values()) for key in part.get("properties", ())
    }


def surface():
    names = {
        "dreamer_tf": signatures(dreamer_tf),
        "dreamer_tf.events": (
            f"{name}.{field}"
            for name in dreamer_tf.events.__all__
            for field in getattr(dreamer_tf.events, name).__dataclass_fields__
        ),
        "WorldModel": (x for x in members_of("WorldModel", WorldModel) if "__init__" not in x),
        "softlearning_tf": signatures(softlearning_tf),
        "dreamer commands": dreamer._COMMANDS,
        "softlearning commands": softlearning._COMMANDS,
        "variant keys": keys_of(Variant),
        "mlagents keys": keys_of(Document),
        **{
            f"{agent} presets": presets.names(agent)
            for agent in ("v1", "v3", "ppo", "sac", "sql", "xqc", "max")
        },
    }
    for program, commands in HELPS.items():
        title = program.__name__.partition("_")[0]
        names |= {f"{title} {words} flags": flags_of(program, words) for words in commands}
    return {" ".join(title.split()): sorted(set(listed)) for title, listed in names.items()}


def test_the_public_surface_is_the_pinned_one():
    assert surface() == json.loads((STORED.parent / "surface.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "program", "resume", "sign", "score"),
    [
        pytest.param("v1", dreamer, "--logdir v1", "Load checkpoint after", "9.0", marks=EXPORTS),
        ("v3", dreamer, "--logdir v3", "Load checkpoint after", "10.3"),
        pytest.param("max", softlearning, "max --logdir max", "from step 40", "0.0", marks=EXPORTS),
        (
            "mlagents",
            softlearning,
            "mlagents --results-dir . --run-id mlagents --resume",
            "from step 67",
            "8.7",
        ),
    ],
)
@pytest.mark.eager
def test_a_stored_run_resumes_and_scores_as_it_did(
    name, program, resume, sign, score, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / name, name)
    other = softlearning if program is dreamer else dreamer  # Either takes any system's folder.
    assert other.main(["evaluate", name, "--episodes=3", "--policy=deterministic"]) == 0
    assert f"Mean return {score}," in capsys.readouterr().out
    assert program.main(resume.split()) == 0
    shown = capsys.readouterr()
    assert (sign in shown.out, "starts empty" in shown.out, shown.err) == (True, False, "")
    if name == "max":  # Most policies score 0. These are the actions of that release's export.
        states = np.float32([[-0.5, 0], [-0.45, 0.002], [-0.55, -0.002]])
        model = tf.saved_model.load("max/export/capture_flag")
        actions = model.serving_default(states)["action"]
        np.testing.assert_allclose(actions[:, 0], [0.0398066, 0.1283472, -0.1139899], atol=1e-5)
    if name == "v1":
        old, new = (tf.saved_model.load(str(root / "v1/export")) for root in (STORED, tmp_path))
        states = [
            model.serving_default(tf.ones([1, 4]), model.initial_state(1))["state"]
            for model in (old, new)
        ]
        assert np.allclose(*states, atol=1e-6)


@pytest.mark.slow
@pytest.mark.eager
def test_a_stored_trial_goes_on_and_scores_as_it_did(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "sac", "sac")
    assert softlearning.main(["evaluate", "--logdir", TRIAL, "--episodes=1"]) == 0
    assert "Mean return -57.1," in capsys.readouterr().out
    assert softlearning.main(GO_ON.split()) == 0
    old, new = ((root / TRIAL / "result.json").read_text() for root in (STORED, tmp_path))
    assert new.startswith(old)
    last = json.loads(new.removeprefix(old))
    assert (last["total_timestep"], last["sampler"]["pool-size"]) == (30, 40)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pixels_v1", "pixels_v3", "sql"])
def test_a_stored_checkpoint_acts_as_it_did(name, tmp_path):
    program, words = dreamer, [f"--checkpoint={STORED}/single/{name}.npz"]
    if name == "sql":
        program, words = softlearning, [f"{STORED}/single/sql"]
    assert program.main(["export", *words, f"--export_dir={tmp_path}"]) == 0
    model = tf.saved_model.load(str(tmp_path))
    inputs = {
        key: np.full([1, *form["shape"]], 200 if form["dtype"] == "uint8" else 2, form["dtype"])
        for key, form in json.loads((tmp_path / "policy.json").read_text())["inputs"].items()
    }
    state = {} if name == "sql" else {"state": model.initial_state(1)}
    outputs = model.serving_default(**inputs, **state)
    for key, expected in json.loads((STORED / "single/outputs.json").read_text())[name].items():
        np.testing.assert_allclose(outputs[key][0], expected, rtol=1e-3, atol=1e-7)


@pytest.mark.slow
def test_a_stored_incident_of_dreamer_replays(capsys):
    assert dreamer.main(["diagnose", str(STORED / "single/incident_v1")]) == 0
    assert "Reproduced: the output of state_encoder" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.eager
def test_a_stored_run_of_xqc_scores_as_it_did_and_goes_on_with_its_recording(tmp_path, capsys):
    run = shutil.copytree(LATER / "xqc", tmp_path / "xqc")
    assert status.read(run).outcome == "finished"
    records = [run / f"{name}.json" for name in ("wandb", "mlflow")]
    ids = [storage.read_json(path, trackers.TRACKER, dict)["id"] for path in records]
    assert ids == ["b7876d3ce1684d24a139e14c5519f81e", "512fbd80f21e48abbde46531d44867e1"]
    assert dreamer.main(["evaluate", str(run), "--episodes=1"]) == 0
    assert "Mean return -78.3," in capsys.readouterr().out
    assert dreamer.main([f"--logdir={run}", f"--dataset={LATER / 'recorded'}"]) == 0
    assert "Load checkpoint" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.eager
def test_a_stored_run_of_self_play_resumes_with_its_lesson_and_snapshots(tmp_path, capsys):
    shutil.copytree(LATER / "poca", tmp_path / "poca")
    player = ["--games", "Duel", "--agents", "2"]
    assert command(tmp_path, "--run-id=poca", "--resume", player=player) == 0
    assert "lesson b: constant, value 2.0." in capsys.readouterr().out
    old, new = (checkpoints.read(root / "poca/Duel/checkpoint.npz") for root in (LATER, tmp_path))
    assert len(new["self_play"]["snapshots"]) == 2
    for key in ("learner", "self_play"):
        assert flat(new[key]) == flat(old[key])


@pytest.fixture
def release():
    """The folder of stored runs that `recent` copies, unless a test has this as a parameter."""
    return RECENT


def name_of(value):
    return getattr(value, "name", None)


def trial_in(runs):
    [trial] = runs.glob("trials/*/*/*/*/trial_0*")
    return trial


both_releases = pytest.mark.parametrize("release", [RECENT, NEWEST], ids=name_of)


@pytest.fixture
def recent(release, tmp_path, monkeypatch):
    """A copy of a release's runs, as the current folder."""
    monkeypatch.chdir(runs := shutil.copytree(release, tmp_path / "runs"))
    monkeypatch.syspath_prepend(runs)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return runs


@pytest.mark.parametrize(
    ("release", "name"),
    [(x, name) for x in (RECENT, NEWEST) for name in json.loads((x / "actions.json").read_text())],
    ids=name_of,
)
def test_a_releases_run_acts_as_it_did_and_stays_as_it_was(release, name, recent):
    before, known = snapshot(recent), json.loads((release / "actions.json").read_text())[name]
    agent = dreamer_tf.Agent.load(trial_in(recent) if name == "trials" else name, allow_code=True)
    actions, _ = agent.predict(known["observations"], deterministic=True)
    np.testing.assert_allclose(actions, known["actions"], rtol=1e-4, atol=1e-5)
    assert snapshot(recent) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "name", "updates", "flags"),
    [
        (RECENT, "v1", 5, ""),
        (RECENT, "v3", 5, ""),
        (RECENT, "sac", 10, ""),
        (RECENT, "sql", 2, FEWER),  # These four have the schedule of SAC.
        (RECENT, "xqc", 2, FEWER),
        (RECENT, "hindsight", 2, FEWER),
        (RECENT, "aside", 2, f"{FEWER} --outlier_factor=1e4"),  # It was 0.
        (NEWEST, "v1", 1, ""),
        (NEWEST, "v3", 1, ""),
        (NEWEST, "xqc", 2, ""),
    ],
    ids=name_of,
)
@pytest.mark.eager
def test_a_releases_run_learns_on_from_its_episodes(name, updates, flags, recent, capsys):
    old = checkpoints.read(max(recent.glob(f"{name}/checkpoints/*-step30.npz")))
    episodes = snapshot(recent / name / "episodes", times=False)
    assert dreamer.main([f"--logdir={name}", "--steps=40", "--allow_code", *flags.split()]) == 0
    new = checkpoints.read(max(recent.glob(f"{name}/checkpoints/*-step40.npz")))
    assert new["learner"]["updates"] == old["learner"]["updates"] + updates
    assert episodes.items() < snapshot(recent / name / "episodes", times=False).items()
    assert capsys.readouterr().err == ""


@pytest.mark.slow
@pytest.mark.eager
@pytest.mark.parametrize("release", [NEWEST], ids=name_of)
def test_a_releases_run_of_ppo_learns_on(recent, capsys):
    assert dreamer.main(["--logdir=ppo", "--steps=40"]) == 0
    paths = (max(recent.glob(f"ppo/checkpoints/*-step{step}.npz")) for step in (30, 40))
    assert [checkpoints.read(path)["learner"]["updates"] for path in paths] == [6, 8]
    assert capsys.readouterr().err == ""


@pytest.mark.slow
@pytest.mark.eager
def test_an_offline_run_of_571b119_learns_on_from_its_dataset(recent, capsys):
    dataset = snapshot(recent / "dataset")
    assert dreamer.main(["--logdir=offline", "--updates=12"]) == 0
    assert (
        checkpoints.read(recent / "offline/checkpoints/000002-step12.npz")["learner"]["updates"]
        == 12
    )
    shown = capsys.readouterr()
    assert ("30 steps in 3 episodes" in shown.out, "Load checkpoint" in shown.out) == (True, True)
    assert (snapshot(recent / "dataset"), shown.err) == (dataset, "")


@pytest.mark.slow
@pytest.mark.eager
@both_releases
def test_a_releases_trial_learns_on_from_its_pool(release, recent):
    assert softlearning.main(GO_ON.replace("--local-dir sac", "--local-dir trials").split()) == 0
    old, new = ((trial_in(root) / "result.json").read_text() for root in (release, recent))
    last = json.loads(new.removeprefix(old))
    assert (last["total_timestep"], last["sampler"]["pool-size"]) == (30, 40)


@pytest.mark.slow
@both_releases
def test_a_releases_run_of_max_explores_on(recent, capsys):
    assert softlearning.main(["max", "with", "n_exploration_steps=42", "--logdir=max"]) == 0
    shown = capsys.readouterr()
    assert ("from step 40" in shown.out, shown.err) == (True, "")
    assert status.read(recent / "max").step == 42


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "trainer", "behavior"),
    [(RECENT, "ppo", "Pole"), (RECENT, "sac", "Pendulum"), (NEWEST, "ppo", "Pole")],
    ids=name_of,
)
@pytest.mark.eager
def test_a_releases_run_of_mlagents_learns_on(release, trainer, behavior, recent, capsys):
    config, name = recent / f"{trainer}.yaml", f"mlagents_{trainer}"
    config.write_text(config.read_text().replace("max_steps: 40", "max_steps: 80"))
    assert command(recent, config, f"--run-id={name}", "--resume") == 0
    old, new = (
        checkpoints.read(root / name / behavior / "checkpoint.npz") for root in (release, recent)
    )
    assert new["learner"]["updates"] > old["learner"]["updates"] > 0
    shown = capsys.readouterr()
    assert ("from step 4" in shown.out, "starts empty" in shown.out, shown.err) == (True, False, "")


def test_a_stored_incident_of_ppo_replays(capsys):
    assert dreamer.main(["diagnose", str(NEWEST / "incident")]) == 0
    assert "Reproduced: " in capsys.readouterr().out


def test_a_stored_incident_demo_and_buffer_open(tmp_path, capsys):
    assert softlearning.main(["diagnose", str(STORED / "incident")]) == 0
    assert "Reproduced: the output of ensemble is not finite" in capsys.readouterr().out
    assert len(demos.read(STORED / "pole.demo").transitions("realigned")["dones"]) == 10
    buffer = Buffer.load(STORED / "max/40.buffer", {"env_name": CAR, "squash_actions": False})
    assert buffer.size == 40
    for path in STORED.glob("**/healthy/*.npz"):
        assert checkpoints.read(path)["learner"]["updates"] == 0


@pytest.mark.parametrize(
    ("program", "words", "message"),
    [
        (dreamer, "evaluate max --envs 2", "--envs is only for runs that `dreamer` has trained"),
        (dreamer, "export mlagents --checkpoint best", "no best checkpoint"),
        (dreamer, "--logdir mlagents", "holds a run of mlagents"),
        (softlearning, "max with exploit --logdir v1", "holds a run of v1"),
        (softlearning, "evaluate", "checkpoint in"),
        (softlearning, "mlagents --results-dir . --run-id v1 --force", "holds a run of v1"),
        (softlearning, f"mlagents --results-dir . --run-id {TRIAL} --force", "of SAC or SQL"),
        (dreamer, f"--logdir {EXPERIMENT}", "holds a run of SAC or SQL"),
        (dreamer, f"--logdir {TRIAL}", "holds a run of SAC or SQL"),
        (softlearning, f"evaluate {EXPERIMENT}", "checkpoint_1?"),
    ],
)
def test_a_command_refuses_another_systems_run(
    program, words, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "runs"))
    assert program.main(words.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "change", "program", "words", "message"),
    [
        ("v1/settings.json", {"version": 99}, dreamer, "export v1", "version 99"),
        ("v1/settings.json", {"version": 1.9}, dreamer, "export v1", "an integer"),
        ("v1/export/policy.json", {"version": 99}, dreamer, "export v1", "version 99"),
        (
            f"{TRIAL}/checkpoint_1/trial.json",
            {"version": 99},
            softlearning,
            f"export {TRIAL}",
            "version 99",
        ),
        (
            f"{EXPERIMENT}/experiment.json",
            {"version": 99},
            dreamer,
            "plot --indir sac",
            "version 99",
        ),
        (f"{EXPERIMENT}/experiment.json", {"version": 99}, softlearning, GO_ON, "version 99"),
        (f"{EXPERIMENT}/experiment.json", {"version": "1"}, softlearning, GO_ON, "an integer"),
        (f"{EXPERIMENT}/experiment.json", {"entropy": ...}, softlearning, GO_ON, "lacks 'entropy'"),
        ("mlagents/settings.json", {"settings": {}}, softlearning, "evaluate mlagents", "it lacks"),
    ],
    ids=range(9),
)
def test_a_newer_or_broken_record_is_refused(
    file, change, program, words, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(runs := shutil.copytree(STORED, tmp_path / "runs"))
    record = json.loads((runs / file).read_text()) | change
    (runs / file).write_text(json.dumps({k: v for k, v in record.items() if v is not ...}))
    assert program.main(words.split()) == 2
    assert message in capsys.readouterr().err


def test_both_commands_give_the_version_with_which_the_changelog_begins(capsys):
    assert [program.main(["--version"]) for program in (dreamer, softlearning)] == [0, 0]
    version = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1]
    assert capsys.readouterr().out == 2 * f"dreamer-tf {version}\n"


@pytest.mark.parametrize("program", [dreamer, softlearning], ids=["dreamer", "softlearning"])
def test_the_help_fits_on_one_screen_and_names_every_command(program, capsys):
    assert program.main(["--help"]) == 0
    lines = (shown := capsys.readouterr().out).splitlines()
    assert (len(lines) <= 24, max(map(len, lines)) <= 80) == (True, True)
    words = set(re.findall(r"[\w-]+", shown))
    assert {name for name in program._COMMANDS if not name.startswith("launch_")} <= words
    if program is dreamer:
        flags = re.findall(r"^  --(\w+)", shown, re.M)
        assert (len(flags), {*flags} <= {*flags_of(dreamer, "")}) == (10, True)
        assert {*AGENTS, "--helpfull"} <= words


def test_the_page_of_flags_names_every_flag_of_the_agents_and_their_commands():
    named = set(re.findall(r"`(?:--)?(\w+)", flag_tables.page()))
    for words in {*HELPS[dreamer], "max"} - {"--agent=own:Agent"}:
        flags = flags_of(softlearning if words == "max" else dreamer, words)
        assert set(flags) - named <= {"help"}, words


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "checkpoint"),
    [
        (TRIAL, f"{TRIAL}/checkpoint_1"),
        ("max", "max/checkpoints/000001-step40.npz"),
        ("mlagents", "mlagents/Pole/Pole-67.npz"),
    ],
)
def test_every_system_takes_a_checkpoint_a_policy_and_a_video(
    run, checkpoint, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(STORED)
    monkeypatch.setitem(environments._BASES, CAR, (environments._BASES[CAR][0], 10))  # Steps.
    means = []
    for policy in ("mode", "sample"):
        video = tmp_path / f"{policy}.mp4"
        flags = [f"--checkpoint={checkpoint}", f"--policy={policy}", f"--video={video}"]
        assert dreamer.main(["evaluate", run, "--episodes=1", *flags]) == 0
        frames = imageio.mimread(video, memtest=False)
        assert len(frames) > 5
        means.append(np.mean(frames, axis=0))
    # The noise moves the body elsewhere, but the car by less than a pixel. test_verbs.py sees that.
    assert run == "max" or not np.array_equal(*means)


def test_spellings_that_no_help_lists_stay(capsys):
    assert softlearning.main(["max", "print_config", "with", "exploit", "--dump_dir=x"]) == 0
    assert "logdir = 'x'" in capsys.readouterr().out
    assert softlearning.main(["mlagents", "record"]) == 0
    assert softlearning.main(["simulate_policy", "-n1", "-l1", "-r{}", "absent"]) == 2
    assert "absent is not a checkpoint" in capsys.readouterr().err
    assert softlearning.main(["run_example_dry", "examples.development", "--algorithm=SAC"]) == 0
    for name in ("development.main", "development.variants", "multi_goal.main"):
        assert callable(sys.modules[f"examples.{name}"].get_variant_spec)
    assert sys.modules["examples.utils"].get_parser is softlearning_tf.get_parser


def test_only_evaluate_and_export_take_a_folder_after_their_flags(monkeypatch, capsys):
    monkeypatch.chdir(STORED)
    for words in ("--epi 1 mlagents", "mlagents --logdir absent --episodes 1"):
        assert dreamer.main(["evaluate", *words.split()]) == 0
        assert capsys.readouterr().out.endswith("in 1 episode.\n")
    assert dreamer.main(["sweep", "--seeds", "0", "1"]) == 2
    assert "Unexpected argument '1'" in capsys.readouterr().err


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
