"""A stored run starts no code that its user has not named.

The runs are those of the first release, changed to name a module or a player that leaves a mark
and then fails, so that no test waits for training.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from learning_mlagents import free_port

from dreamer_tf import Agent, RunError, cli
from dreamer_tf.runs import checkpoints
from softlearning_tf import cli as softlearning
from tests.softlearning import support as sac
from tests.test_release import STORED, TRIAL

MODULE = "open('ran', 'w').close()\nimport what_is_not_installed\n"
PLAYER = "#!/bin/sh\ntouch ran\n"
TASK = {"task": "py_stranger:make", "env_kwargs": {"size": 1}}
NAMED = '--task py_stranger:make --env_kwargs {"size":1}'


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    """A new user, in a folder with a stranger's code."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    Path("stranger.py").write_text(MODULE)
    Path("game").write_text(PLAYER)
    Path("game").chmod(0o755)


def edit(path, keys, changes):
    """Of a JSON file or a checkpoint, below `keys`."""
    path = Path(path)
    node = tree = checkpoints.read(path) if path.suffix == ".npz" else json.loads(path.read_text())
    for key in keys.split():
        node = node[key]
    node.update(changes)
    checkpoints.write(path, tree) if path.suffix == ".npz" else path.write_text(json.dumps(tree))


def dreamer_run(settings=TASK, files=("settings.json", "checkpoints/000002-step71.npz")):
    shutil.copytree(STORED / "v1", "run")
    for file in files:
        edit(f"run/{file}", "settings", settings)


def checkpoint_alone():
    dreamer_run(files=["checkpoints/000002-step71.npz"])


def sweep():
    dreamer_run()
    shutil.move("run", "run_")
    shutil.copytree("run_", "run/py_stranger_make/dreamer/0")


def original_folder():
    dreamer_run()
    shutil.rmtree("run/checkpoints")
    Path("run/variables.pkl").touch()


def sac_run():
    shutil.copytree(STORED / TRIAL, "run")
    for role in ("training", "evaluation"):
        changes = {"domain": "stranger:Mine", "kwargs": {"size": 1}}
        edit("run/checkpoint_1/params.json", f"environment_params {role}", changes)


def sac_factory_run():
    sac_run()
    for role in ("training", "evaluation"):
        changes = {"universe": "py", "domain": "stranger", "task": "make"}
        edit("run/checkpoint_1/params.json", f"environment_params {role}", changes)


def max_run(settings=None):
    shutil.copytree(STORED / "max", "run")
    for file in ("settings.json", "checkpoints/000001-step40.npz"):
        edit(f"run/{file}", "settings", settings or {"env_name": "stranger:Mine-v0"})


def max_factory_run():
    max_run({"env_name": TASK["task"], "env_kwargs": TASK["env_kwargs"]})


def unity_run(task=None):
    shutil.copytree(STORED / "mlagents", "run")
    edit("run/settings.json", "settings options", {"task": task})
    player = {"env_path": "game", "env_args": ["--size", "1"], "base_port": free_port()}
    edit("run/settings.json", "settings document env_settings", player)


def gym_run():
    unity_run("gym_stranger:Mine-v0")


def gym_factory_run():
    shutil.copytree(STORED / "mlagents", "run")
    edit("run/settings.json", "settings options", TASK)


def runs_it(words):
    """Whether that command started the code."""
    program, *rest = words.split()
    {"dreamer": cli, "softlearning": softlearning}[program].main(rest)
    ran = Path("ran").exists()
    Path("ran").unlink(missing_ok=True)
    return ran


MLAGENTS = "softlearning mlagents --results-dir . --run-id run"


@pytest.mark.parametrize(
    ("make", "words", "shown"),
    [
        (dreamer_run, "dreamer --logdir run", 'task="py_stranger:make", env_kwargs={"size": 1}'),
        (dreamer_run, "dreamer --logdir run --task py_stranger:make", '{"size": 1}'),
        (dreamer_run, 'dreamer --logdir run --env_kwargs {"size":1}', "stranger.py"),
        (checkpoint_alone, "dreamer evaluate run", "py_stranger:make"),
        (original_folder, "dreamer export run", "py_stranger:make"),
        (sweep, "dreamer sweep --logdir run --tasks py_stranger:make", '{"size": 1}'),
        (sac_run, "softlearning evaluate run", '"stranger:Mine-v0", kwargs={"size": 1}'),
        (sac_run, "softlearning export run", "stranger:Mine"),
        (sac_run, "softlearning simulate_policy run/checkpoint_1", "stranger:Mine"),
        (max_run, "softlearning max --logdir run", "stranger:Mine-v0"),
        (max_run, "softlearning evaluate run", "stranger:Mine-v0"),
        (max_run, "softlearning export run", "stranger:Mine-v0"),
        (unity_run, "softlearning evaluate run", 'game", env_args=["--size", "1"]'),
        (unity_run, f"{MLAGENTS} --resume", "game"),
        (unity_run, f"{MLAGENTS} --resume --env game", "--size"),
        (unity_run, f"{MLAGENTS} --inference", "game"),
        (
            unity_run,
            "softlearning mlagents record --results-dir . --run-id run --demo a.demo",
            "game",
        ),
        (sac_factory_run, "softlearning evaluate run", '"py_stranger:make", kwargs={"size": 1}'),
        (max_factory_run, "softlearning evaluate run", '{"size": 1}'),
        (max_factory_run, "softlearning export run", '{"size": 1}'),
        (max_factory_run, "softlearning max --logdir run --env_name py_stranger:make", "size"),
        (gym_factory_run, "softlearning evaluate run", '{"size": 1}'),
        (gym_factory_run, f"{MLAGENTS} --resume --task py_stranger:make", '{"size": 1}'),
        (gym_run, "softlearning evaluate run", "gym_stranger:Mine-v0"),
        (gym_run, f"{MLAGENTS} --resume run/configuration.yaml", "gym_stranger:Mine-v0"),
    ],
)
def test_stored_code_is_refused_until_it_has_been_allowed_once(make, words, shown, capsys):
    make()
    assert not runs_it(words)
    [line] = capsys.readouterr().err.splitlines()
    assert shown in line
    assert "--allow_code" in line
    assert runs_it(f"{words} --allow_code")
    assert runs_it(words)


@pytest.mark.parametrize(
    ("make", "naming"),
    [
        (dreamer_run, f"dreamer --logdir run {NAMED}"),
        (max_run, "softlearning max --logdir run with env_name=stranger:Mine-v0"),
        (unity_run, f"{MLAGENTS} --resume --env game --env-args --size 1"),
        (gym_run, f"{MLAGENTS} --resume --task gym_stranger:Mine-v0"),
    ],
)
@pytest.mark.parametrize("has_home", [True, False])
def test_naming_the_code_always_works_and_is_remembered_if_it_can_be(
    make, naming, has_home, tmp_path
):
    make()
    if not has_home:
        (tmp_path / "state").touch()  # Not even root can make a folder there.
    assert runs_it(naming)
    assert runs_it(naming)
    assert runs_it(f"{naming.split()[0]} evaluate run") == has_home


def test_a_users_file_names_code_too():
    dreamer_run()
    Path("mine.yaml").write_text(json.dumps(TASK))
    assert runs_it("dreamer --logdir run --configs mine.yaml")


def test_the_record_covers_those_arguments_alone_though_the_user_may_change_them():
    dreamer_run(TASK | {"env_kwargs": {"size": 2}})
    assert runs_it(f"dreamer --logdir other {NAMED}")
    assert not runs_it("dreamer evaluate run")
    assert runs_it("dreamer evaluate run --allow_code")
    assert runs_it('dreamer evaluate run --eval_env_kwargs {"size":3}')


def test_a_module_of_the_same_name_in_another_folder_is_other_code(monkeypatch, capsys):
    dreamer_run()
    before = sys.path.copy()
    assert runs_it(f"dreamer --logdir run {NAMED}")
    sys.path[:] = before
    monkeypatch.chdir("run")
    assert not runs_it("dreamer evaluate .")
    assert "Cannot import stranger" in capsys.readouterr().err
    Path("stranger.py").write_text(MODULE)
    assert not runs_it("dreamer evaluate .")
    assert "run/stranger.py" in capsys.readouterr().err


def test_a_run_cannot_allow_itself():
    dreamer_run(TASK | {"allow_code": True})
    assert not runs_it("dreamer --logdir run")
    assert not runs_it("dreamer evaluate run")
    with pytest.raises(RunError):
        Agent.load("run/checkpoints/000002-step71.npz").evaluate()
    assert not Path("ran").exists()


def test_an_allowed_task_does_not_vouch_for_a_players_arguments():
    gym_run()
    assert runs_it("softlearning evaluate --allow-code run")
    assert not runs_it(f"{MLAGENTS} --resume --env game")


def test_nothing_is_imported_from_the_current_folder_for_a_built_in_task(monkeypatch):
    shutil.copytree(STORED / TRIAL, "run")
    monkeypatch.delitem(sys.modules, "examples", raising=False)
    Path("examples.py").write_text(MODULE)
    assert softlearning.main(["evaluate", "run", "--episodes=1"]) == 0
    assert not Path("ran").exists()


@pytest.mark.parametrize("path", ["run", "run/checkpoints/000002-step71.npz"])
@pytest.mark.parametrize("method", ["train", "evaluate"])
def test_python_needs_the_same_consent(path, method):
    def make_env(**options):
        raise RunError(f"opened with {options}")

    dreamer_run()
    for factory in (None, make_env):
        with pytest.raises(RunError, match="allow_code"):
            getattr(Agent.load(path, factory), method)()
    with pytest.raises(RunError, match="opened with"):
        getattr(Agent.load(path, make_env, allow_code=True), method)()
    assert not runs_it("dreamer evaluate run")  # That allowed the factory, and not the stored task.
    with pytest.raises(RunError, match="what_is_not_installed"):
        getattr(Agent.load(path, allow_code=True), method)()


def test_a_stored_record_still_counts(tmp_path, capsys):
    """It is that of a module which is absent, since a file's path differs with the machine."""
    dreamer_run()
    Path("stranger.py").unlink()
    assert not runs_it("dreamer evaluate run")
    assert "--allow_code" in capsys.readouterr().err
    shutil.copytree(STORED.with_name("later") / "state", tmp_path / "state")
    assert not runs_it("dreamer evaluate run")
    assert "Cannot import stranger" in capsys.readouterr().err


def test_a_newer_record_is_refused_and_a_damaged_one_counts_for_nothing(tmp_path, capsys):
    dreamer_run()
    assert runs_it("dreamer evaluate run --allow_code")
    newer = json.dumps({"version": 2})
    for text, message in (("{", "--allow_code"), (newer, "format version 2")):
        for path in tmp_path.glob("state/dreamer-tf/allowed/*"):
            path.write_text(text)
        assert not runs_it("dreamer evaluate run")
        assert message in capsys.readouterr().err


@pytest.mark.exports
@pytest.mark.slow
@pytest.mark.eager
def test_an_own_trial_needs_no_flag_and_anyones_exports_without_its_code(tmp_path, monkeypatch):
    options = "--set=environment_params.training.kwargs"
    flags = ["--domain=tests.own_envs:Arm", "--task=v0", "--total-steps=20", f"{options}.bonus=1"]
    rescaled = [
        f"{options}.observation_keys=[joints]",
        f"{options}.rescale_observation_range=[0,5]",
    ]
    trial = sac.train(tmp_path / "runs", *flags, *rescaled)
    assert softlearning.main(["evaluate", str(trial), "--episodes=1"]) == 0

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    assert softlearning.main(["evaluate", str(trial), "--episodes=1"]) == 2
    edit(
        trial / "checkpoint_1/params.json", "environment_params training", {"domain": "stranger:A"}
    )
    assert softlearning.main(["export", str(trial), "--export-dir=again"]) == 0
    assert not Path("ran").exists()
    models = [tf.saved_model.load(str(folder)) for folder in (trial / "export", "again")]
    first, again = (m.serving_default(np.full((1, 2, 3), 0.3))["env_action"] for m in models)
    np.testing.assert_array_equal(first, again)
