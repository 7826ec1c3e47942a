"""The runs that each release stored open, act as they did, and learn on."""

import json
import shutil
import sys

import numpy as np
import pytest
import tensorflow as tf

import dreamer_tf
from dreamer_tf import cli as dreamer
from dreamer_tf.runs import checkpoints, status, storage, trackers
from softlearning_tf import cli as softlearning
from softlearning_tf.exploration.buffer import Buffer
from softlearning_tf.exploration.config import CAR
from softlearning_tf.mlagents import demos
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
            "8.667",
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
    actions, _ = agent.predict(known["observations"], None, deterministic=True)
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
