"""What a resumed run may change, in the systems that keep their originals' commands."""

import re
import signal
import time

import gymnasium as gym
import numpy as np
import pytest

from dreamer_tf import cli as dreamer
from dreamer_tf.runs.console import Console
from softlearning_tf import cli
from softlearning_tf.mlagents import export
from tests.mlagents.support import write_config
from tests.softlearning.support import CONFIG, LOCAL, trials_in

pytestmark = [pytest.mark.slow, pytest.mark.no_xla]


class Wide(gym.Env):
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, width=2, reward=1, repeats=True):
        self.observation_space = gym.spaces.Box(0, 1, (width,))
        self._reward, self._repeats = reward, repeats

    def reset(self, *, seed=None, options=None):
        self._rng = np.random.default_rng(seed if self._repeats else None)
        return self._rng.random(self.observation_space.shape), {}

    def step(self, action):
        return self._rng.random(self.observation_space.shape), self._reward, False, False, {}


class Cursed(Wide):
    """The first episode of its copy number `cursed` hangs, and so does any with that seed."""

    made, cursed, seed = 0, 0, None

    def __init__(self):
        super().__init__()
        self._is_cursed, Cursed.made = Cursed.made == Cursed.cursed, Cursed.made + 1

    def reset(self, *, seed=None, options=None):
        if self._is_cursed and Cursed.seed is None:
            Cursed.seed = seed
        if seed is not None and seed == Cursed.seed:
            time.sleep(30)
        return super().reset(seed=seed)


gym.register("ResumedCursed-v0", Cursed, max_episode_steps=7)
for _name in ("Wide", "Twin"):
    gym.register(f"Resumed{_name}-v0", Wide, max_episode_steps=7)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs a system until step 10, or resumes it, which then stops at once."""
    monkeypatch.setattr(export, "has_onnx", lambda: False)
    monkeypatch.setattr(
        Console, "progress", lambda _, step, __: step >= 10 and signal.raise_signal(signal.SIGTERM)
    )
    run = tmp_path / "run"

    def start(name, task="Wide", options="{}", *more):
        task, options = f"gym_Resumed{task}-v0", f"--env_kwargs={options}"
        if name == "max":
            words = [
                "max",
                "with",
                "random_explore",
                "debug",
                f"env_name={task}",
                f"dump_dir={run}",
            ]
        elif name == "sac":
            saved = [path for trial in trials_in(run) for path in trial.glob("checkpoint_*")]
            words = [*LOCAL, f"--task={task}", f"--local-dir={run}"]
            words += [f"--set={CONFIG}.num_warmup_samples=30"]  # So that it makes no update.
            words += [f"--restore={min(saved)}"] if saved else []
        else:
            words = ["mlagents", write_config(tmp_path), f"--task={task}", f"--results-dir={run}"]
            words += ["--resume"] * run.exists()
        return cli.main([*map(str, words), options, *more])

    return start


@pytest.mark.eager
@pytest.mark.parametrize("name", ["sac", "max", "mlagents"])
def test_options_may_change_if_asked_but_not_the_task_or_its_spaces(name, start, capsys):
    assert start(name) == 128 + signal.SIGTERM
    capsys.readouterr()
    assert start(name, "Twin") == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "ResumedWide-v0" in line
    assert "ResumedTwin-v0" in line
    assert start(name, "Wide", '{"width": 3}', "--old_episodes=keep") == 2
    assert re.search(r"was trained on|\[3\].* but the weights.*\[2\]", capsys.readouterr().err)
    assert start(name, options='{"reward": 2}') == 2
    assert "Give --old_episodes keep" in capsys.readouterr().err
    dropping = start(name, "Wide", '{"reward": 2}', "--old_episodes=drop")
    shown = capsys.readouterr()
    if name == "sac":  # It goes on in a new folder.
        assert (dropping, "pool is left out" in shown.out) == (128 + signal.SIGTERM, True)
    else:
        assert (dropping, "drop cannot work" in shown.err) == (2, True)
    assert start(name, "Wide", '{"reward": 2}', "--old_episodes=keep") == 128 + signal.SIGTERM


@pytest.mark.parametrize("repeats", ["true", "false"])
def test_max_goes_on_with_its_open_episode_only_if_that_repeats(repeats, start, capsys):
    for _ in range(2):
        assert start("max", options=f'{{"repeats": {repeats}}}') == 128 + signal.SIGTERM
    assert ("does not repeat" in capsys.readouterr().out) == (repeats == "false")


@pytest.mark.eager
@pytest.mark.parametrize("cursed", [0, 1], ids=["training", "evaluation"])
@pytest.mark.parametrize("name", ["dreamer", "sac", "max"])
def test_a_resumed_run_does_not_repeat_the_episode_that_hung(
    name, cursed, tmp_path, monkeypatch, capsys
):
    program, words = {
        "dreamer": (dreamer, "--agent=sac --configs=debug --steps=30 --prefill=28 --env_timeout=1"),
        "sac": (cli, "--exp-name=a --restore=auto --max-failures=0 --set=run_params.env_timeout=1"),
        "max": (cli, "max with exploit debug benchmark_utility=True env_timeout=1"),
    }[name]
    task = "env_name=" if name == "max" else "--task="
    folder = "--local-dir" if name == "sac" else "--logdir"
    words = [
        *[*LOCAL, "--total-steps=7"] * (name == "sac"),
        *words.split(),
        f"{task}gym_ResumedCursed-v0",
    ]
    words.append(f"{folder}={tmp_path}")
    Cursed.made, Cursed.cursed, Cursed.seed = 0, cursed, None
    assert program.main(words) == 1
    assert "gave no answer" in capsys.readouterr().err
    assert program.main(words) == 0


def test_mlagents_films_the_first_episode_that_is_not_lost(start, tmp_path, monkeypatch):
    assert start("mlagents") == 128 + signal.SIGTERM
    step, rewards = Wide.step, iter([np.nan])
    monkeypatch.setattr(Wide, "step", lambda *a: (step(*a)[0], next(rewards, 1), False, False, {}))
    monkeypatch.setattr(Wide, "metadata", {"render_modes": ["rgb_array"]})
    monkeypatch.setattr(Wide, "render", lambda _: np.zeros((16, 16, 3), np.uint8))
    words = [f"{tmp_path}/run/ppo", "--episodes=1", f"--video={tmp_path}/a.mp4"]
    assert cli.main(["evaluate", *words]) == 0
    assert (tmp_path / "a.mp4").stat().st_size
