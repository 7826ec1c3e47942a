"""Reading recorded episodes, and replaying them."""

import shutil
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf import cli
from dreamer_tf.agents.dreamer.v1.replay import SequenceReplay
from dreamer_tf.agents.dreamer.v3.replay import StreamReplay
from dreamer_tf.engine.loop.experience import Budget, Mixture
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.runs import checkpoints, storage
from dreamer_tf.runs.folder import RunFolder
from softlearning_tf.algorithms.replay import RecordedTransitions, TransitionReplay
from tests.replay.datasets.support import loaded, settings
from tests.support import ROOT, open_files

ARM = Actions.from_gym(Box(np.float32([0, -5]), np.float32([10, -4])))
SPACES = Spec.from_gym({"arm/angle": Box(-9, 9, (1,)), "gear": Discrete(3, start=1)}, ARM)


def log(**changes):
    arrays = {
        "arm/angle": np.float32([[1], [2], [3]]),
        "gear": np.array([1, 3, 2]),
        "action": np.float32([[0, 0], [10, -4.5], [2.5, -5]]),
        "reward": np.float32([0, 1, -2]),
    }
    return {key: rows for key, rows in (arrays | changes).items() if rows is not None}


def episodes_in(path, spaces=SPACES, repeat=1):
    _, dataset = loaded(path, spaces, action_repeat=repeat)
    keys = [*Budget(settings(), spaces, 1e9, OutlierBounds(0)).cache_of(dataset, 1).keys]
    return [dataset.read(entry, keys) for entry in dataset.entries]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"arm/angle": np.float64([1, 2, 3]), "reward": np.int16([[0], [1], [-2]])},
        {"arm/angle": None, "obs_arm%2Fangle": np.float16([[1], [2], [3]])},
        {"discount": np.ones(3), "gear": np.float32([1, 3, 2])},
        {"is_terminal": np.zeros(3, bool), "notes": np.array([{}, "x", None])},
        {"action": np.array([[0, 0], [10.0001, -4.5], [2.5, -5]])},
    ],
)
def test_a_log_as_people_save_it_becomes_the_rows_of_a_run(changes, tmp_path):
    (folder := tmp_path / "Monday's runs").mkdir()
    np.savez_compressed(folder / "take 1.npz", **log(**changes))
    (folder / "._take 1.npz").write_text("A Mac's twin.")
    [episode] = episodes_in(tmp_path)
    assert {key: rows.tolist() for key, rows in episode.items()} == {
        "obs_arm%2Fangle": [[1], [2], [3]],
        "gear": [1, 3, 2],
        "action": [[0, 0], [1, 0], [-0.5, -1]],
        "reward": [0, 1, -2],
        "discount": [1, 1, 1],
    }
    assert all(rows.dtype == np.float32 for rows in episode.values())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gear": None, "gears": np.ones(3)}, r"b\.npz lacks the key gear\. Did you mean gears"),
        ({"reward": np.array([0, np.nan, 1])}, r"b\.npz, reward has nan in row 1 which is not a f"),
        ({"arm/angle": np.array([1, 2, 1e39])}, r"arm/angle has 1e\+39 in row 2"),
        ({"arm/angle": np.ones((3, 2))}, r"angle has rows of the shape \(2,\), but .* \(1,\)"),
        ({"arm/angle": np.ones(4)}, r"angle has 4 rows, but action has 3"),
        ({"gear": np.array(["a", "b", "c"])}, "gear should be rows of numbers"),
        ({"gear": np.array([1, 0, 2])}, "gear has 0 in row 1 which is not a whole .* 1 to 3"),
        ({"action": [[0, 0], [1, -4], [1, -3]]}, "-3 in row 2, entry 1, .* bounds of -5 to -4"),
        ({"action": [[1, -4]] * 3}, "action has 1 in row 0, entry 0, which should be 0"),
        ({"reward": np.ones(3)}, "reward has 1 in row 0 which should be 0"),
        ({"discount": np.array([1, 2, 1])}, "discount has 2 in row 1 which is not from 0 to 1"),
        ({"discount": np.array([1, 0, 1])}, "in row 1 which ends the episode before its last row"),
        ({key: rows[:1] for key, rows in log().items()}, r"b\.npz has no step"),
    ],
)
def test_a_flaw_is_named_with_its_file_key_and_row(changes, message, tmp_path):
    np.savez(tmp_path / "a.npz", **log())
    np.savez(tmp_path / "b.npz", **log(**changes))
    with pytest.raises(UsageError, match=message):
        episodes_in(tmp_path)


def test_a_file_that_is_cut_short_newer_or_of_another_pace_is_refused(tmp_path):
    for header, message in [
        ({"version": 99}, "format version 99"),
        ({"version": 1, "action_repeat": 2}, "recorded with --action_repeat 2, but this run has 1"),
    ]:
        storage.write_arrays(path := tmp_path / "a.npz", header, log(), compress=False)
        with pytest.raises(UsageError, match=message):
            episodes_in(tmp_path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(UsageError, match=r"Cannot read .*a\.npz"):
        episodes_in(tmp_path)


@given(st.integers(0, 2**32), st.sampled_from([(), (3,), (2, 2)]), st.booleans())
def test_actions_survive_the_way_to_vectors_and_back(seed, shape, is_discrete):
    rng = np.random.default_rng(seed)
    low, width = rng.integers(-50, 50, shape), rng.integers(1, 9, shape)
    space = Box(np.array(low, np.float32), np.array(low + width - 1, np.float32), shape)
    if is_discrete:
        space = MultiDiscrete(width, start=low) if shape else Discrete(width[()], start=low[()])
    space.seed(seed)
    actions, values = Actions.from_gym(space), np.array([space.sample() for _ in range(5)])
    vectors = actions.as_vectors(values)
    assert vectors.shape == (5, actions.size)
    np.testing.assert_allclose(actions.in_units(vectors), values, atol=1e-5)


def test_with_no_task_the_spaces_come_from_the_data(tmp_path):
    image = np.zeros((3, 20, 30, 3), np.uint8)
    np.savez(tmp_path / "a.npz", **log(eye=image))
    np.savez(tmp_path / "b.npz", **log(eye=image, action=[[0, 0], [11, -4], [3, -4.25]]))
    said = []

    config, dataset = loaded(tmp_path, agent="v1", say=said.append)
    spaces = dataset.spec
    assert said[0] == "The actions go from [2.5, -5] to [11, -4]."  # Row 0 is no action.
    assert config.action_bounds == (spaces.actions.low, spaces.actions.high)
    assert config.observation_keys == ("arm/angle", "eye", "gear")
    assert episodes_in(tmp_path, spaces)[0]["eye"].shape == (3, 64, 64, 3)
    assert list(loaded(tmp_path)[1].spec.observations) == ["arm/angle", "gear"]

    np.savez(tmp_path / "a.npz", **log(action=np.array([0, 2, 1])))
    assert loaded(tmp_path / "a.npz")[1].spec.actions == Actions.from_gym(Discrete(3))
    bounded = loaded(tmp_path / "a.npz", action_bounds="[0, 4]")[1].spec.actions
    assert bounded == Actions.from_gym(Box(0, 4, ()))


def test_another_runs_actions_keep_their_meaning_under_other_bounds(tmp_path):
    np.savez(tmp_path / "a.npz", **log())
    [episode], folder = episodes_in(tmp_path / "a.npz"), RunFolder(tmp_path / "run")
    folder.path.mkdir()
    (files := open_files(folder.episodes)).add(episode)
    files.flush()
    folder.save_settings("sac", {"action_repeat": 3})
    checkpoints.Checkpoints(folder.checkpoints).save(6, {"spaces": SPACES.to_json()})
    wider = Spec(SPACES.observations, Actions.from_gym(Box(-10, 10, (2,))))
    for path in (folder.path, folder.episodes):
        [read] = episodes_in(path, wider, repeat=3)
        np.testing.assert_allclose(read["action"], log()["action"] / 10)
    config, dataset = loaded(folder.path)
    assert (config.action_repeat, dataset.spec) == (3, SPACES)
    with pytest.raises(UsageError, match="the units of its actions are unknown"):
        loaded(next(folder.episodes.iterdir()))


def test_a_range_that_was_rounded_to_float32_fits_the_true_bounds():
    actions, edge = Actions.from_gym(Box(-0.1, 0.1, (1,), np.float64)), float(np.float32(0.1))
    assert actions.within(((-edge,), (edge,))) == actions


def test_with_no_task_a_preset_does_not_decide_the_action_repeat(tmp_path):
    flags = [f"--logdir={tmp_path}", "--configs=cpu", "--dataset=log", "--offline", "--updates=1"]
    assert cli.read_config(flags).action_repeat == 1
    assert cli.read_config([*flags, "--task=dmc_walker_walk"]).action_repeat == 4


@pytest.mark.slow
@pytest.mark.eager
@pytest.mark.exports
def test_a_dataset_of_minaris_collector_holds_what_the_pendulum_did(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/data/minari", tmp_path / "minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    name = "minari:pendulum/random-v0"
    spaces = loaded(name)[1].spec
    assert (spaces.actions.low, spaces.actions.high) == ((-2,), (2,))
    env, episodes = gym.make("Pendulum-v1"), episodes_in(name, spaces)
    assert [len(episode["reward"]) for episode in episodes] == [9, 9]
    for seed, episode in enumerate(episodes):
        np.testing.assert_array_equal(episode["state"][0], env.reset(seed=seed)[0])
        for t in range(1, 9):
            seen, reward, *_ = env.step(2 * episode["action"][t])
            np.testing.assert_allclose(episode["state"][t], seen, atol=1e-6)
            assert (episode["reward"][t], episode["discount"][t]) == (pytest.approx(reward), 1)
    flags = f"--logdir {tmp_path / 'run'} --agent sac --configs debug --offline --updates 2"
    assert cli.main([*flags.split(), "--dataset", name]) == 0
    assert (tmp_path / "run/export/policy.json").exists()


WIDE = Spec.from_gym({"state": Box(-9, 9, (1000,))}, Actions.from_gym(Box(-1, 1, (1,))))
REPLAYS = {
    "v1": lambda store, config: SequenceReplay(store, 8, 4, False),
    "v3": lambda store, config: StreamReplay(store, 8, 4, 2),
    "sac": lambda store, config: RecordedTransitions(store, config),
}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """4.4 MB. Each row's state is its episode's number."""
    folder, zeros = tmp_path_factory.mktemp("large"), np.zeros(11, np.float32)
    for number in range(100):
        state = np.full((11, 1000), number, np.float32)
        np.savez_compressed(folder / f"{number}.npz", state=state, action=zeros, reward=zeros)
    return loaded(folder, WIDE)[1]


def numbers_in(batch):
    return next(rows for key, rows in batch.items() if key.endswith("state"))[..., 0].astype(int)


@pytest.mark.parametrize("agent", REPLAYS)
def test_data_of_ten_times_the_cap_is_all_replayed_within_it(agent, large):
    sizes = {"deter_size": 8, "stoch_size": 1} if agent == "v3" else {}
    config, cap, seen = settings(agent, batch_size=8, **sizes), 440_000, set()

    def opened():
        store = Budget(config, WIDE, cap, OutlierBounds(1e4)).cache_of(large, 1)
        return store, REPLAYS[agent](store, config)

    tracemalloc.start()
    store, replay = opened()
    for number in range(150):
        seen |= set(numbers_in(replay.sample(np.random.default_rng(number))).flat)
        replay.refresh({})
        replay.rotate(128)
        if number % 10 == 0:
            arrays = tracemalloc.take_snapshot().filter_traces(
                [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
            )
            assert cap / 4 < sum(trace.size for trace in arrays.traces) < 1.15 * cap
    tracemalloc.stop()
    assert len(seen) >= 99

    other_store, other = opened()
    other_store.restore(store.state())
    other.restore(replay.state())
    batches = (each.sample(np.random.default_rng(0)) for each in (replay, other))
    np.testing.assert_array_equal(*map(numbers_in, batches))


def test_the_data_fills_its_share_of_a_batch_once_the_run_has_an_episode(large, tmp_path):
    config = settings(batch_size=20)
    budget, rng = Budget(config, WIDE, 1e7, OutlierBounds(1e4)), np.random.default_rng(0)
    recorded = RecordedTransitions(budget.cache_of(large, 0.5), config)
    own = TransitionReplay(budget.store_of(open_files(tmp_path / "own")), config)
    assert own.pool.max_size + recorded.pool.max_size <= 1e7 / 4012
    mixture = Mixture(own, recorded, 20, 0.25)
    assert (numbers_in(mixture.sample(rng)) >= 0).tolist() == [True] * 20
    row = {"state": np.full(1000, -1.0), "action": np.zeros(1), "reward": 0.0, "discount": 1.0}
    own.add_episode(0, "name", {key: np.array([value, value]) for key, value in row.items()})
    assert (numbers_in(mixture.sample(rng)) >= 0).tolist() == [True] * 5 + [False] * 15


def test_every_tenth_episode_is_held_out(large):
    learnt, held_out = large.split()
    assert (len(learnt.entries), len(held_out.entries)) == (90, 10)
    assert sorted([*learnt.entries, *held_out.entries]) == large.entries
