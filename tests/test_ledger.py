"""In every system, scores, replay and recordings are what the environment's own ledger says."""

import contextlib
import csv
import json
import re
import statistics
import zlib

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf import Agent, events
from dreamer_tf.engine.driver import finished
from dreamer_tf.engine.evaluation import play
from dreamer_tf.engine.loop.recording import Recording
from dreamer_tf.engine.loop.trainer import episode_collector
from dreamer_tf.envs.config import TaskConfig
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.tasks import Task, find_task
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.replay.episode_files import episode_of
from dreamer_tf.runs import checkpoints
from dreamer_tf.runs.summary import summary
from softlearning_tf import cli
from tests import ledger
from tests.deploy.support import dreamer
from tests.mlagents.support import TINY, TINY_PPO
from tests.support import read_metrics

pytestmark = pytest.mark.eager
TASK, BATCH = "gym_tests.ledger:Ledger-v0", "py_tests.ledger:batch"
CHOICES = {
    "tail": [0.3, 1, 3],
    "no_hit": [65535, 1e9, 3e38],
    "penalty": [-100, -1e5, -1e30, 1e9],
    "crash": [0.03, 0.1],
    "longest": [3, 12],
}


@pytest.fixture(autouse=True)
def _new_book():
    ledger.new_book()


def drawn(name):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return {key: values[rng.integers(len(values))] for key, values in CHOICES.items()}


def scores(pages):
    return pytest.approx(sorted(page.score for page in pages), rel=1e-12)


def scored(count):
    """The episodes of a batch that began first. Its idle copies play on, but must not count."""
    return [page for page in ledger.BOOK if page.actions][:count]


def evaluated(folder, capsys, *flags):
    """`evaluate` prints the ledger's returns."""
    ledger.new_book()
    capsys.readouterr()
    assert dreamer("evaluate", folder, *flags, episodes=6) == 0
    printed = re.findall(r"Episode \d+: return (\S+)", capsys.readouterr().out)
    assert sorted(map(float, printed)) == pytest.approx(
        sorted(page.score for page in ledger.finished()[:6]), abs=0.051, rel=1e-12
    )


def require_pool(rows, pages, key, names):
    """A pool holds the steps of `pages`, in their order."""
    columns, wanted = rows["columns"], [page.rows() for page in pages]
    expected = {name: np.concatenate([e[name][1:] for e in wanted]) for name in wanted[0]}
    states = np.concatenate([episode["state"][:-1] for episode in wanted])
    np.testing.assert_array_equal(columns[f"observations/{key}"], states)
    actions, rewards, ends = map(columns.get, names.split())
    np.testing.assert_allclose(actions, expected["action"], atol=1e-7)
    np.testing.assert_array_equal(rewards, expected["reward"])
    np.testing.assert_array_equal(ends, expected["discount"] == 0)
    finals = [episode["state"][-1] for episode in wanted]
    np.testing.assert_array_equal(rows["finals"][f"observations/{key}"], finals)


@given(
    st.fixed_dictionaries({key: st.sampled_from(values) for key, values in CHOICES.items()}),
    st.sampled_from(["training", "evaluation"]),
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(0, 1000),
    st.sampled_from([None, None, *ledger.BATCHES]),
)
def test_collected_and_recorded_episodes(
    tmp_path_factory, options, role, repeat, copies, seed, batch
):
    ledger.new_book()
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("recorded")
    task = Task(ledger.make, repeat, observation="state", options=options)
    if batch:
        options, repeat = {**options, "kind": batch, "num_envs": copies}, 1
        task = find_task(TaskConfig(task=BATCH, env_kwargs=options), seed)
    pool = EnvironmentPool(task.open, role, copies, parallel="none", timeout=60, warn=pytest.fail)
    with contextlib.closing(pool), contextlib.closing(Recording(folder, repeat)) as recording:
        collector = episode_collector(
            pool,
            Spec.from_gym(pool.observation_spaces, pool.actions),
            lambda *_: pool.actions.random(copies, rng),
            seed,
            lambda its: (its.count,),
            Recording.keep_raw,
            episodes=12,
        )
        episodes = finished(play(collector, 12, lambda e: recording.add(e, pool.actions)))
    pages = scored(12) if batch else ledger.finished()
    assert sorted(episode.score for episode in episodes) == scores(pages)
    ledger.require_same_episodes([episode_of(e.steps) for e in episodes], pages, repeat)
    files = [dict(np.load(path)) for path in folder.glob("*.npz")]
    ledger.require_same_episodes(files, pages, repeat)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "repeat", "copies", "few_updates"),
    [
        ("v1", 2, 1, {"pretrain": 1, "train_steps": 1, "train_every": 100}),
        ("v3", 1, 2, {"train_ratio": 0.2, "batch_size": 4, "batch_length": 4, "horizon": 2}),
        ("sac", 1, 3, {"updates_per_action": 0.03}),
        ("xqc", 3, 2, {"updates_per_action": 0.06}),
    ],
)
def test_an_agents_run(agent, repeat, copies, few_updates, tmp_path, capsys):
    run, flags = tmp_path / "run", {"agent": agent, "configs": "debug", "task": TASK}
    flags |= {"env_kwargs": drawn(agent), "action_repeat": repeat, "envs": copies}
    flags |= {"steps": 300, "prefill": 150, "eval_every": 100, "eval_episodes": 4}
    assert (
        dreamer(logdir=run, **flags | few_updates, log_images=False, log_every=50, time_limit=100)
        == 0
    )
    trained, lines = ledger.finished(range(copies)), read_metrics(run)
    tested = ledger.finished(range(copies, 2 * copies))
    for kind, pages in (("train", trained), ("test", tested)):
        assert sorted(x[f"{kind}/return"] for x in lines if f"{kind}/return" in x) == scores(pages)
    files = [dict(np.load(path)) for path in run.glob("episodes/*.npz")]
    ledger.require_same_episodes(files, trained, repeat)
    means = [statistics.fmean(p.score for p in tested[n : n + 4]) for n in range(0, len(tested), 4)]
    assert checkpoints.read(run / "checkpoints/best.npz")["score"] == pytest.approx(max(means))
    assert checkpoints.Checkpoints(run / "checkpoints").newest(pytest.fail)["learner"]["updates"]
    assert not any(json.loads((run / "status.json").read_text())["counts"].values())

    evaluated(run, capsys, "--record", tmp_path / "recorded")
    files = [dict(np.load(path)) for path in tmp_path.glob("recorded/*.npz")]
    ledger.require_same_episodes(files, ledger.finished(), repeat)

    # `predict` reads an outlier as the run's own policy does.
    loaded = Agent.load(run, config={"outlier_factor": 1e4})
    first, second = (loaded.predict([x, 2, 0.1], None, None, True)[0] for x in (1e20, 1e30))
    np.testing.assert_array_equal(first, second)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        (
            "SameStep",
            {"agent": "sac", "configs": "debug", "prefill": 60, "updates_per_action": 0.03},
        ),
        ("EnvPool", {"agent": "ppo", "rollout": 60, "epochs": 1, "batch_size": 64}),
    ],
)
def test_a_run_on_a_batch_that_brings_its_own_size(kind, flags, tmp_path):
    def make():
        return ledger.batch(3, 0, kind, **drawn(kind))

    flags, told = flags | {"logdir": tmp_path, "eval_episodes": 2, "steps": 10**4}, []
    Agent(flags, make).train(150, told.append)
    trained = ledger.finished(range(3))
    assert sorted(x.score for x in told if isinstance(x, events.Episode)) == scores(trained)
    if files := [dict(np.load(path)) for path in tmp_path.glob("episodes/*.npz")]:
        ledger.require_same_episodes(files, trained)
    assert bool(files) == (flags["agent"] == "sac")
    ledger.new_book()
    assert sorted(Agent.load(tmp_path, make).evaluate(5)) == scores(scored(5))


@pytest.mark.slow
def test_an_episode_with_a_reward_that_is_not_finite_has_no_score(tmp_path, capsys):
    flags = {"agent": "sac", "configs": "debug", "task": TASK, "env_kwargs": {"broken": 3}}
    flags |= {"steps": 60, "prefill": 40, "eval_every": 1000, "eval_episodes": 6}
    flags |= {"updates_per_action": 0.1, "stop_at_return": -1e9}
    assert dreamer(logdir=tmp_path, **flags) == 0
    # The mean of the other episodes neither stops the run, nor makes a best checkpoint.
    assert [path.name for path in tmp_path.glob("checkpoints/best*")] == []
    assert summary(tmp_path)["step"] >= 60
    tested, lines = ledger.finished([1]), read_metrics(tmp_path)
    sound = [page for page in tested if np.isfinite(page.score)]
    assert sorted(x["test/return"] for x in lines if "test/return" in x) == scores(sound)
    assert sum(x.get("test/unscored", 0) for x in lines) == len(tested) - len(sound) > 0
    assert "with no score" in capsys.readouterr().out

    ledger.new_book()
    assert dreamer("evaluate", tmp_path, episodes=6, record=tmp_path.with_name("sound")) == 0
    sound = [page for page in ledger.finished() if np.isfinite(page.score)]
    printed = capsys.readouterr().out
    assert f"Mean return {statistics.fmean(page.score for page in sound):.1f}" in printed
    assert "in 4 episodes. 2 of 6 episodes had no score" in printed
    files = [dict(np.load(path)) for path in tmp_path.with_name("sound").glob("*.npz")]
    ledger.require_same_episodes(files, sound)


@pytest.mark.slow
def test_the_bounds_follow_the_data_that_a_resumed_run_learns_from(tmp_path):
    def threshold(run):
        newest = checkpoints.Checkpoints(run / "checkpoints").newest(pytest.fail)
        return OutlierBounds.from_state(newest["bounds"]).limits["state"].threshold[0]

    flags = {"agent": "sac", "configs": "debug", "prefill": 40, "eval_episodes": 0}
    flags |= {"task": "py_tests.toy:Aim", "updates_per_action": 0}
    assert dreamer(logdir=(run := tmp_path / "run"), steps=1000, **flags) == 0
    offline = "--logdir", tmp_path / "offline", "--agent=sac", "--configs=debug", "--offline"
    assert dreamer(*offline, dataset=run / "episodes", updates=1) == 0
    assert (threshold(run), threshold(tmp_path / "offline")) == (100, 100)
    assert dreamer(logdir=run, steps=1040, env_kwargs={"spread": 1000}, old_episodes="drop") == 0
    assert dreamer(*offline, dataset=run / "episodes", updates=2) == 0
    assert (threshold(run), threshold(tmp_path / "offline")) == (102400, 102400)


@pytest.mark.slow
def test_a_softlearning_variant(tmp_path, capsys):
    settings = {
        "algorithm_params.config.num_warmup_samples": 100,
        "algorithm_params.config.epoch_length": 60,
        "algorithm_params.config.eval_n_episodes": 4,
        "policy_params.config.hidden_layer_sizes": [8],
        "Q_params.config.hidden_layer_sizes": [8],
    }
    words = f"""run_example_local examples.development --algorithm SAC --task {TASK} --seed 0
        --local-dir {tmp_path} --total-steps 60 --checkpoint-replay-pool true
        --checkpoint-at-end true"""
    more = [f"--set={key}={value}" for key, value in settings.items()]
    assert cli.main([*words.split(), *more, f"--env_kwargs={json.dumps(drawn('variant'))}"]) == 0
    [trial] = (path.parent for path in tmp_path.rglob("progress.csv"))
    [row] = csv.DictReader((trial / "progress.csv").read_text().splitlines())
    tested = [page.score for page in ledger.finished([1])]
    for kind, function in (("mean", statistics.fmean), ("min", min), ("max", max)):
        assert float(row[f"evaluation/episode-reward-{kind}"]) == pytest.approx(function(tested))
    trained = ledger.finished([0])
    assert float(row["sampler/max-path-return"]) == pytest.approx(max(p.score for p in trained))
    assert not any(float(row[f"guard/{key}"]) for key in ("skips", "rollbacks", "env_faults"))
    [pool] = trial.glob("checkpoint_*/replay_pool.npz")
    require_pool(checkpoints.read(pool), trained, "observations", "action reward is_terminal")
    evaluated(trial, capsys)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["sac", "ppo"])
def test_an_mlagents_run(trainer, tmp_path, capsys):
    behavior = (TINY if trainer == "sac" else TINY_PPO) | {"time_horizon": 64, "summary_freq": 1}
    behavior["network_settings"] = behavior["network_settings"] | {"normalize": True}
    if trainer == "sac":
        more = {"save_replay_buffer": True, "buffer_size": 1000}
        behavior["hyperparameters"] = behavior["hyperparameters"] | more
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({"behaviors": {"Ledger": behavior}}))
    words = f"mlagents {tmp_path}/run.yaml --task {TASK} --results-dir {tmp_path} --run-id run"
    assert cli.main([*words.split(), "--seed=0", f"--env_kwargs={json.dumps(drawn(trainer))}"]) == 0
    lines, tag = read_metrics(tmp_path / "run/Ledger"), "Environment/Cumulative Reward"
    logged = [line[tag] for line in lines if tag in line]
    trained = ledger.finished()[: len(logged)]
    assert logged == pytest.approx([page.score for page in trained], rel=1e-12)
    assert len(trained) >= len(ledger.finished()) - 1  # The last may not have been received.
    assert not any(value for key, value in lines[-1].items() if key.startswith("Guard/s"))
    if trainer == "sac":
        pool = checkpoints.read(tmp_path / "run/Ledger/last_replay_buffer.npz")["pool"]
        require_pool(pool, trained, "0", "actions rewards dones")
    evaluated(tmp_path / "run", capsys)


@pytest.mark.slow
def test_a_run_of_max(tmp_path):
    """It has no use for rewards, so its buffer is all that there is to compare."""
    words = f"max with max_explore debug env_name={TASK} logdir={tmp_path} seed=0 env_noise_stdev=0"
    words += " model_train_freq=40 exploring_model_epochs=1 policy_explore_episodes=1"
    words += " policy_explore_horizon=2 policy_reactive_updates=1"
    assert (
        cli.main([*words.split(), f"env_kwargs={json.dumps(drawn('max') | {'no_hit': 1e9})}"]) == 0
    )
    [newest] = sorted(tmp_path.glob("checkpoints/0*.npz"))[-1:]
    buffer = checkpoints.read(newest)["buffer"]
    pages = [page.rows() for page in ledger.BOOK if page.copy == 0 and page.actions]
    states = np.concatenate([page["state"][:-1] for page in pages])
    np.testing.assert_array_equal(buffer["states"], states)
    changes = np.concatenate([np.diff(page["state"], axis=0) for page in pages])
    np.testing.assert_array_equal(buffer["deltas"], changes)
    assert not any(json.loads((tmp_path / "status.json").read_text())["counts"].values())
