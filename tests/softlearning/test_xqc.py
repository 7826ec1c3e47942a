"""XQC, and what it has brought to the SAC family: n-step returns and shifted images."""

import functools
import json

import numpy as np
import pytest
import scipy.signal
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf import seeds
from dreamer_tf.engine.loop import agents
from dreamer_tf.guard.update.program import Refused
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.runs import migrations
from softlearning_tf import cli
from softlearning_tf.algorithms.replay import ReturnScale, TransitionReplay, Transitions
from softlearning_tf.algorithms.xqc import projected
from tests.faults import PLACES, Injector, check_matrix
from tests.own_envs import floats
from tests.softlearning.reference import XQCReference
from tests.softlearning.support import BOTH, CONFIG, learnt, make_agent, make_batch, train
from tests.softlearning.test_agents import settings, spaces_of
from tests.support import make_episode, noise, open_store, relative_error

ATOMS = np.linspace(-5, 5, 101)
TINY = {"num_units": 1, "policy_units": 1, "mlp_layers": 1, "critics": 1}
ACTOR = {"trains_actor": np.array(True)}
RATES = {"Q_lr": 0.03, "policy_lr": 0.02, "alpha_lr": 0.1, "lr_decay_updates": 4}


@functools.cache
def injector_of(how):
    """A learner that is traced once for all tests."""
    run = {"run_eagerly": how == "eager"}
    agent = make_agent("XQC", xla=how == "xla", run=run, reward_scale=2, initial_alpha=0.3, **RATES)
    return Injector(agent.learner)


@pytest.mark.parametrize(
    "how", ["eager", *(pytest.param(how, marks=pytest.mark.slow) for how in ("graph", "xla"))]
)
def test_updates_match_a_float64_reference(how):
    injector_of(how).clear()
    learner = injector_of(how).learner
    reference = XQCReference(learner.state()["weights"], learner.agent.config, None)
    for update, flags in enumerate([ACTOR, {} if how == "eager" else ACTOR, ACTOR]):
        draws = Noise(seeds.key(0, "update", update))
        reference.draw = lambda kind, shape, n=draws: np.float64(getattr(n, kind)(shape))
        batch = make_batch(seed=update, rows=12) | flags
        expected, metrics = reference.xqc(batch), learner.update(batch)
        assert {name: metrics[name] for name in expected} == pytest.approx(
            expected, rel=2e-4, abs=1e-4
        )
        assert ("policy_grad_norm" in metrics) == bool(flags)
    state = learner.state()
    for name, weight in reference.weights.items():
        # The next norm takes the first one's shift out again, so its gradient is rounding alone.
        if "norm0/shift" not in name and "norm1/mean" not in name:
            assert relative_error(state["weights"][name], weight) < 1e-3, name


@given(st.integers(0, 1000), st.floats(0, 1), st.floats(-20, 20))
def test_a_projection_keeps_the_mass_and_the_clipped_mean(seed, discount, reward):
    masses = np.random.default_rng(seed).dirichlet(np.full(101, 0.1), 3).astype(np.float32)
    places = np.tile(np.float32(reward + discount * ATOMS), (3, 1))
    result = projected(tf.constant(masses), tf.constant(places)).numpy()
    assert result.min() >= 0
    np.testing.assert_allclose(result.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(result @ ATOMS, (masses * places.clip(-5, 5)).sum(1), atol=1e-4)


@pytest.mark.slow
def test_values_and_kernels_stay_bounded_under_any_reward_and_rate():
    learner = make_agent("XQC", spec=BOTH, critics=1, Q_lr=1, policy_lr=1).learner
    for seed in range(30):
        metrics = learner.update(make_batch(BOTH, seed) | ACTOR | {"reward": np.full(6, 1e30, "f")})
    assert (metrics["Q_value"], metrics["clipped_atoms"]) == pytest.approx((5, 1), abs=0.01)
    kernels = [
        w for k, w in learner.state()["weights"].items() if "kernel" in k and "target" not in k
    ]
    assert len(kernels) == 2 * 4
    for kernel in kernels:
        lengths = np.linalg.norm(kernel.reshape(-1, kernel.shape[-1]), axis=0)
        np.testing.assert_allclose(lengths, 1, atol=1e-5)


@pytest.mark.slow
def test_every_module_is_named_and_a_refusal_leaves_the_statistics():
    cases = check_matrix(injector_of("graph"), make_batch(rows=12) | ACTOR)
    assert cases == 2 * (4 * len(PLACES) + 2 * 3)


@pytest.mark.slow
def test_16_bits_follow_float32_and_are_guarded():
    def injector_in(precision):
        run = {"precision": precision, "run_eagerly": True}
        return Injector(make_agent("XQC", critics=1, run=run).learner)

    batch = make_batch(rows=32) | ACTOR
    expected = injector_in("32").learner.update(batch)
    for precision, tolerance in (("16", 0.01), ("bf16", 0.08)):
        injector = injector_in(precision)
        for optimizer in injector.learner.agent.optimizers:
            optimizer.loss_scale.scale.assign(8)
        metrics = injector.learner.update(batch)
        for name in ("Q_loss", "entropy", "Q_0_grad_norm"):
            assert metrics[name] == pytest.approx(expected[name], rel=tolerance, abs=tolerance / 10)
        injector.inject("Q_0", "forward", np.inf)
        with pytest.raises(Refused, match="the output of Q_0 is not finite"):
            injector.learner.update(batch)


def divisor_after(episodes, scale=None):
    scale = scale or ReturnScale(0.9, 5)
    for rewards in episodes:
        scale.add_episode(np.array(rewards, float))
    return scale.divisor


def plain_divisor(episodes):
    returns = np.concatenate([scipy.signal.lfilter([1], [1, -0.9], r) for r in episodes])
    return max(np.sqrt(returns.var() + 1e-8), np.abs(returns).max() / 5)


@given(st.lists(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=30), min_size=1, max_size=5))
def test_the_divisor_is_the_deviation_of_recurring_returns_or_keeps_them_in_the_support(episodes):
    scale = ReturnScale(0.9, 5)
    for rewards in 2 * episodes:
        state, scale = json.dumps(scale.state()), ReturnScale(0.9, 5)
        scale.restore(json.loads(state))
        scale.add_episode(np.array(rewards))
    assert scale.divisor == pytest.approx(plain_divisor(episodes), rel=1e-6)


WAGES = [1] * 10


@pytest.mark.parametrize(
    ("spikes", "prize", "later"), [(1, 9000, 1), (1, -1e30, 1), (3, 9000, 800), (50, 9000, 1000)]
)
def test_the_divisor_recovers_from_spikes(spikes, prize, later):
    episodes = [WAGES] * 4 + [[*WAGES, prize]] * spikes + [WAGES] * later
    assert divisor_after(episodes) == pytest.approx(plain_divisor([WAGES]))


@pytest.mark.parametrize("every", [2, 30, 200])
def test_a_penalty_that_recurs_stays_within_the_support(every):
    scale = ReturnScale(0.9, 5)
    for episode in range(1, 1500):
        divisor = divisor_after([WAGES if episode % every else [-1e5]], scale)
        assert episode < 2 * every or divisor >= 1e5 / 5


@pytest.mark.parametrize(("rest", "episodes"), [(0, 3000), (1e-6, 900)])
def test_the_divisor_outlasts_a_time_without_rewards(rest, episodes):
    largest = (1 - 0.9**10) / (1 - 0.9)
    assert divisor_after([WAGES] * 20 + [[rest] * 10] * episodes) == pytest.approx(largest / 5)


@pytest.mark.parametrize(("largest", "divisor"), [(9000, 1800), (10, 3)])
def test_a_divisor_of_format_1_goes_on_as_it_was_and_then_recovers(largest, divisor):
    scale = ReturnScale(0.9, 5)
    replay = {"episodes": 7, "sums": [70, 2.0, 70 * 3.0**2, largest]}
    stored = {"guard": {"ledger": {}}, "settings": {"agent": "xqc"}, "replay": replay}
    scale.restore(migrations.upgraded(stored, 1, migrations.CHECKPOINT)["replay"])
    assert scale.divisor == pytest.approx(divisor)
    assert divisor_after([WAGES], scale) == pytest.approx(divisor, rel=0.1)
    assert divisor_after([WAGES] * 1000, scale) == pytest.approx(plain_divisor([WAGES]))


def test_a_resumed_scale_has_seen_each_episode_once_whatever_still_fits(tmp_path):
    config, expected = settings("xqc", discount=0.5), ReturnScale(0.5, 5)
    store = open_store(tmp_path / "episodes")
    for tag in range(4):
        if tag == 3:  # A checkpoint, and then one more episode before a kill.
            stored = expected.state()
        store.add(episode := make_episode(4, tag))
        expected.add_episode(episode["reward"][1:])
    store.files.flush()
    replay = TransitionReplay(open_store(tmp_path / "episodes", capacity=3), config)
    replay.restore(stored)
    rewards = replay.sample(np.random.default_rng(0))["reward"] * expected.divisor
    assert set(rewards.round()) == {3001, 3002, 3003}


@given(st.lists(st.integers(1, 8), min_size=1, max_size=6), st.integers(2, 5), st.integers(5, 40))
def test_n_step_rows_end_with_their_episode_and_take_its_discounts(lengths, steps, size):
    transitions, rows = Transitions(size, OutlierBounds(0), 0.5, steps), []
    for episode, length in enumerate(lengths):
        rewards = np.arange(len(rows), len(rows) + length, dtype=np.float32)
        # An environment may also give a discount of 0 and go on.
        ends = ((rewards == rewards[-1]) & bool(episode % 2)) | (rewards % 7 == 4)
        discounts = np.float32(np.where(ends, 0, np.where(rewards % 3, 1, 0.25)))
        seen = np.append(rewards, -1 - episode)
        columns = {"action": rewards, "reward": rewards, "discount": discounts}
        transitions.add_episode({"x": seen[:, None]}, columns)
        rows += zip([episode] * length, rewards, discounts, seen[1:], strict=True)
    batch = transitions.sample(np.arange(transitions.pool.size))
    for i, first in enumerate(batch["observations/x"][:, 0].astype(int)):
        span = [row for row in rows[first:][:steps] if row[0] == rows[first][0]]
        span = span[: next((n + 1 for n, row in enumerate(span) if row[2] == 0), steps)]
        weights = np.cumprod([1, *(0.5 * row[2] for row in span)])
        assert batch["reward"][i] == weights[:-1] @ [row[1] for row in span]
        assert batch["next_observations/x"][i, 0] == span[-1][3]
        assert batch["discounts"][i] * (not batch["is_terminal"][i]) == weights[-1]


def test_each_image_is_a_crop_of_itself_with_its_edge_repeated():
    batch = make_batch(BOTH, rows=200)
    networks = make_agent(spec=BOTH, image_shift=2).agent
    moved = networks.prepared({key: tf.constant(rows) for key, rows in batch.items()}, noise())
    places = []
    for key in ("observations/pixels", "next_observations/pixels"):
        padded = np.pad(batch[key], [(0, 0), (2, 2), (2, 2), (0, 0)], mode="edge")
        for image, result in zip(padded, moved[key].numpy(), strict=True):
            crops = {(y, x): image[y : y + 8, x : x + 8] for y in range(5) for x in range(5)}
            [place] = (place for place, crop in crops.items() if (crop == result).all())
            places.append(place)
    assert (len(set(places)), places[:200] == places[200:]) == (25, False)
    np.testing.assert_array_equal(moved["observations/angle"], batch["observations/angle"])


def test_the_defaults_are_the_published_ones_for_each_kind_of_task():
    suite, gym = settings("xqc"), settings("xqc", task="gym_Hopper-v5")
    assert (suite.action_repeat, suite.prefill, suite.discount) == (2, 10_000, 0.99)
    assert (gym.action_repeat, gym.prefill, gym.discount) == (1, 5000, 0.995)
    assert [bool(gym.update_flags(update)) for update in range(4)] == [True, False, False, True]


@pytest.mark.parametrize(
    ("flags", "updates"),
    [
        ({}, 1_000_000),  # 500,000 actions, with two updates each.
        ({"task": "gym_Hopper-v5"}, 2_000_000),
        ({"steps": 3_000_000, "updates_per_action": 0.5}, 750_000),
        ({"steps": 100}, 1_000_000),
        ({"lr_decay_updates": 0}, 0),
    ],
)
def test_rates_fall_over_the_updates_of_the_run(flags, updates):
    method = agents.build(settings("xqc", **flags, **TINY), spaces_of(x=floats(1)))
    assert method.agent.decay_updates == updates


def test_a_variants_rates_fall_over_its_epochs():
    agent = make_agent("XQC", n_epochs=120, epoch_length=25_000, n_train_repeat=2).agent
    assert agent.decay_updates == 6e6


@pytest.mark.eager
@pytest.mark.slow
def test_as_an_algorithm_of_softlearning_it_resumes_bit_for_bit(tmp_path, capsys):
    flags = ["--algorithm=XQC", f"--set={CONFIG}.n_step=2", "--checkpoint-replay-pool=True"]
    flags.append(f"--set={CONFIG}.train_every_n_steps=7")  # Three updates in each epoch.
    whole = train(tmp_path / "whole", *flags, "--checkpoint-frequency=2")
    resumed = train(tmp_path / "parts", *flags, f"--restore={whole / 'checkpoint_2'}")
    assert learnt(resumed)[-1] == learnt(whole)[-1]
    assert cli.main(["evaluate", str(resumed), "--episodes=1"]) == 0
    assert "Mean return" in capsys.readouterr().out
