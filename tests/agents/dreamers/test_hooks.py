"""A user's reward bonus, reconstruction loss, actor loss and learning-rate schedule."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from dreamer_tf import Agent, events
from dreamer_tf.errors import UsageError
from tests.agents.dreamers.support import (
    after_update,
    batch_for,
    both,
    differing,
    learner_for,
    method_for,
)


class Surprise(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.head = keras.layers.Dense(1)

    def call(self, latents, actions, following):
        errors = tf.square(self.head(tf.concat([latents, actions], 1))[:, 0] - following[:, 0])
        return errors, errors


class Lossless(Surprise):
    def call(self, latents, actions, following):
        return super().call(latents, actions, following)[0]


class Weighted(Surprise):
    def call(self, imagined):
        return self.head(imagined["latents"])[..., 0]


@both
def test_a_bonus_sees_each_replayed_action_with_the_state_that_it_was_taken_in(agent):
    seen, batch = [], batch_for()

    def bonus(latents, actions, following):
        seen.append((latents, following))
        return actions[:, 0]

    metrics = learner_for(agent, reward_bonus=bonus).update(batch)
    assert metrics["reward_bonus"] == pytest.approx(batch["action"][:, [1, 3], 0].mean(), 1e-5)
    latents, following = (np.reshape(x, (2, 3, -1)) for x in seen[1 if agent == "v1" else -1])
    np.testing.assert_array_equal(latents[:, 1:], following[:, :-1])


@both
def test_a_bonus_adds_to_the_reward_of_the_action_that_earns_it(agent):
    seen = []

    def loss(imagined):
        seen.append(imagined)
        return imagined["returns"]

    for bonus in ({}, {"reward_bonus": lambda latents, actions, following: 3 * actions[:, 0]}):
        learner_for(agent, actor_loss=loss, disclam=0, **bonus).update(batch_for())
    plain, paid = seen[1], seen[3]
    expected = 3 * np.clip(paid["actions"][..., 0], -1, 1)
    np.testing.assert_allclose(paid["returns"] - plain["returns"], expected, atol=1e-4)


@both
def test_a_bonus_trains_its_own_weights_and_not_the_world_model(agent):
    (_, plain), (metrics, paid) = (
        after_update(learner_for(agent, reward_grad=False, reward_bonus=x))
        for x in (None, Surprise)
    )
    assert differing(plain, paid) == {"actor", "value"}
    assert paid["reward_bonus/surprise/dense/kernel"].any()
    assert metrics["reward_bonus_loss"] == metrics["reward_bonus"] > 0


def dynamics_gradients(imagined):
    return -imagined["weights"] * imagined["returns"]


def reinforce(imagined):
    advantages = tf.stop_gradient(imagined["returns"] - imagined["values"])
    return -imagined["weights"] * (imagined["log_probs"] * advantages + 3e-4 * imagined["entropy"])


@pytest.mark.parametrize(
    ("agent", "usual", "other"),
    [("v1", dynamics_gradients, reinforce), ("v3", reinforce, lambda x: -x["entropy"])],
)
def test_an_actor_loss_can_repeat_the_usual_one_or_train_the_actor_otherwise(agent, usual, other):
    ours, same, changed = (
        after_update(learner_for(agent, actor_loss=x))[1] for x in (None, usual, other)
    )
    assert (differing(ours, same), differing(ours, changed)) == (set(), {"actor"})


@both
def test_under_another_reconstruction_loss_the_decoder_learns_but_shapes_no_latent(agent):
    def gradients(**settings):
        return after_update(learner_for(agent, **settings))[1]

    nothing = gradients(reconstruction_loss=lambda latents, embeddings, batch: tf.zeros([]))
    assert differing(nothing, gradients(rec_scale=0)) == {"state_decoder"}
    assert differing(nothing, gradients()) == {"state_encoder", "rssm"}
    own = gradients(reconstruction_loss=lambda latents, embeddings, batch: embeddings[..., 0])
    assert differing(nothing, own) == {"state_encoder"}


def test_a_scalar_loss_can_leave_out_padding_and_what_follows_an_end():
    batch = batch_for()
    metrics = learner_for(
        "v1",
        extra_loss=lambda latents, batch: tf.reduce_sum(tf.cast(batch["valid"], tf.float32)),
        actor_loss=lambda imagined: tf.reduce_sum(imagined["weights"][0]),
        pcont=False,
    ).update(batch)
    assert metrics["extra_loss"] == batch["valid"].sum() < batch["valid"].size
    assert metrics["actor_loss"] == (batch["valid"] & ~batch["is_terminal"]).sum()


def test_a_schedule_scales_each_step_and_a_negative_factor_counts_as_0():
    def steps(learner):
        for _ in range(2):
            before = learner.state()["weights"]["value/hout/bias"]
            learner.update(batch_for())
            yield learner.state()["weights"]["value/hout/bias"] - before

    learner = learner_for("v1", lr_schedule=lambda updates: 1 - 0.75 * updates)
    usual = np.ravel([*steps(learner_for("v1"))])
    np.testing.assert_allclose(np.ravel([*steps(learner)]), usual * [1, 0.25], rtol=1e-4)
    assert not np.any([*steps(learner)])


@pytest.mark.slow
@pytest.mark.eager
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_other_agents_follow_a_schedule_of_keras(name):
    config = {"agent": name, "configs": "debug", "task": "gym_Pendulum-v1", "eval_episodes": 0}
    config |= {"time_limit": 8, "lr_schedule": keras.optimizers.schedules.CosineDecay(0.0, 5)}
    agent = Agent(config | ({"rollout": 8, "envs": 1} if name == "ppo" else {"prefill": 8}))
    updates, weights = [], []
    for steps in (8, 16):
        agent.train(steps, lambda event: updates.append(isinstance(event, events.Update)))
        trained = (w for model in agent.models.values() for w in model.trainable_weights)
        weights.append(np.concatenate([np.ravel(w) for w in trained]))
        assert any(updates) or steps == 8
        updates.clear()
    np.testing.assert_allclose(*weights, atol=1e-6)
    assert len(Agent.load(agent.logdir).evaluate(1)) == 1  # That needs no schedule.


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward_bonus": lambda latents: 0}, r"called with \(latents, actions, next_latents\)"),
        ({"reward_bonus": lambda a, b, c: np.zeros(3)}, "TensorFlow's operations, not NumPy's"),
        ({"reward_bonus": lambda a, b, c: a}, r"a bonus of shape \[3\], but it gives \[3, 11\]"),
        ({"reward_bonus": Lossless}, "a bonus and a loss"),
        ({"actor_loss": lambda imagined: 1.0}, "a scalar tensor or one of shape"),
        ({"reward_bonus": lambda a, b, c: a[:, 0], "bonus_lr": 1}, "--bonus_lr has no effect"),
        ({"actor_loss": Weighted}, "has weights, which nothing trains"),
        ({"lr_schedule": lambda updates: 1 if updates < 5 else 0.1}, "tf.where in place of if"),
        ({"lr_schedule": lambda updates: 1 / updates}, "one finite factor"),
        ({"lr_schedule": lambda n: tf.numpy_function(np.cos, [n], tf.float32)}, "XLA cannot"),
    ],
    ids=range(10),
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(UsageError, match=message):
        method_for("v1", **settings)
