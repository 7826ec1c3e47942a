"""Reward signals that are learnt: curiosity, GAIL and random network distillation.

Each gives a `reward` `[N]` after its strength, and its `update` returns TensorBoard's metrics.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import Watched, watch, weights_of
from dreamer_tf.numerics import rules, runtime
from dreamer_tf.numerics.distributions import OneHot
from dreamer_tf.numerics.layers import chained
from dreamer_tf.numerics.optimizer import Optimizer
from softlearning_tf.algorithms.pool import NEXT_OBSERVATIONS, OBSERVATIONS
from softlearning_tf.mlagents import config
from softlearning_tf.mlagents.bodies import Body, joined
from softlearning_tf.mlagents.networks import Builder, Inputs, Module, Statistics, Stored
from softlearning_tf.mlagents.policy import Policy
from softlearning_tf.mlagents.rows import DEMO

GRADIENT_CLIP = 100.0  # Of each optimiser's norm. It keeps a spike out of Adam's moments.
_EPSILON = 1e-7
_LATENT, _CAPACITY, _BETA_RATE = 128, 0.5, 0.0005  # VAIL's.


class Rows(NamedTuple):
    """Raw transitions. Only curiosity needs `following`."""

    inputs: Inputs
    actions: tf.Tensor
    dones: tf.Tensor
    following: Inputs | None = None

    @classmethod
    def of(cls, batch: Tensors, policy: Policy, prefix: str = "") -> "Rows":
        has_next = f"{prefix}{NEXT_OBSERVATIONS}0" in batch
        following = policy.raw(batch, NEXT_OBSERVATIONS) if has_next else None
        inputs = policy.raw(batch, prefix + OBSERVATIONS)
        return cls(inputs, batch[f"{prefix}actions"], batch[f"{prefix}dones"], following)


def new_optimizer(name: str, modules: Sequence[Watched], rate: float) -> Optimizer:
    fixed = ("/statistics/", "/beta/")
    weights = {k: w for k, w in weights_of(modules).items() if not any(x in k for x in fixed)}
    rule, float16 = rules.TorchAdam(), runtime.is_float16()
    return Optimizer(name, weights, rate, rule=rule, clip=GRADIENT_CLIP, float16=float16)


def _absorb(step: Step, body: Body, inputs: Inputs) -> None:
    if body.statistics:
        weights = body.statistics.weights
        merged = Statistics.merged([w.value for w in weights], inputs.vector, tf.reduce_sum)
        for weight, values in zip(weights, merged, strict=True):
            step.assign(weight, values)


class Curiosity:
    """Rewards a forward model's error, on an inverse model's features (Pathak et al., 2017)."""

    def __init__(self, settings: config.Learnt, spec: Spec, rng: np.random.Generator):
        self._strength, self._spec = settings.strength, spec
        build, network, blank = Builder(rng), settings.network_settings, Inputs.blank(spec)
        self._body = body = Body(build, network, spec, network.normalize)
        inverse, forward = (
            chained([build.hidden(f"{name}_hidden", 256), build.head(name, size)])
            for name, size in (("inverse", spec.actions.size), ("forward", network.hidden_units))
        )

        def guesses(inputs: Inputs, following: Inputs, actions: tf.Tensor) -> list[tf.Tensor]:
            """Returns the inverse model's outputs, and the forward model's errors."""
            now, then = (tf.cast(body(x), tf.float32) for x in (inputs, following))
            guessed = inverse(tf.concat([now, then], axis=1))
            return [guessed, forward(tf.concat([now, actions], axis=1)) - then]

        actions = tf.zeros([1, spec.actions.size])
        self.modules = [Module("curiosity", build, guesses, blank, blank, actions)]
        self.optimizer = new_optimizer("curiosity", self.modules, settings.learning_rate)

    def reward(self, rows: Rows) -> tf.Tensor:
        capped = tf.minimum(self._strength * self._surprise(rows)[1], 1)
        return tf.where(self.optimizer.has_stepped, capped, 0.0)

    def update(self, step: Step, rows: Rows, expert: Rows | None) -> Tensors:
        (guessed, surprise), count = self._surprise(rows), self._spec.actions.continuous
        errors = tf.reduce_sum(tf.square(guessed - rows.actions)[:, :count], axis=1)
        if branches := self._spec.actions.counts:
            errors -= OneHot(guessed[:, count:], branches).log_prob(rows.actions[:, count:])
        forward, inverse = step.mean(surprise), step.mean(errors)
        terms = {"curiosity_forward_loss": 2 * forward, "curiosity_inverse_loss": 8 * inverse}
        step.minimize(self.optimizer, terms)
        _absorb(step, self._body, rows.inputs)
        return {"Losses/Curiosity Forward Loss": forward, "Losses/Curiosity Inverse Loss": inverse}

    def _surprise(self, rows: Rows) -> tuple[tf.Tensor, tf.Tensor]:
        guessed, errors = self.modules[0].of(rows.inputs, rows.following, rows.actions)
        return guessed, 0.5 * tf.reduce_sum(tf.square(errors), axis=1)


class _Discriminator(Watched):
    """Tells the expert from the policy. VAIL's σ is learnt as its logarithm, to stay positive."""

    def __init__(self, settings: config.GAIL, spec: Spec, rng: np.random.Generator):
        super().__init__("gail")
        build, network = Builder(rng), settings.network_settings
        width = (spec.actions.size + 1) * settings.use_actions
        body = self.body = Body(build, network, spec, network.normalize, width)
        bottleneck = build.head("latent", _LATENT, 0.1, glorot=False) if settings.use_vail else None
        if bottleneck:
            self.log_sigma = build.add(Stored("log_sigma", [_LATENT]))
            self.beta = build.add(Stored("beta", []))
        head = build.head("estimate", 1, 0.2)

        def judge(inputs: Inputs, action: tf.Tensor, draws: tf.Tensor) -> list[tf.Tensor]:
            latent = hidden = body(inputs, action)
            if bottleneck:
                latent = bottleneck(hidden)
                hidden = latent + tf.exp(self.log_sigma.stored.value) * draws
            return [head(hidden)[:, 0], latent]

        self.stack, self._judge = build.layers, judge
        self.judge(Inputs.blank(spec), tf.zeros([1, width]), tf.zeros([]))

    @watch
    def judge(self, inputs: Inputs, action: tf.Tensor, draws: tf.Tensor) -> list[tf.Tensor]:
        """Returns the logit that a row is the expert's, and the latent's mean."""
        return self._judge(inputs, action, draws)

    @watch
    def squared_slope(self, inputs: Inputs, action: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
        """Returns the estimate's squared gradient, summed over every input of a row."""
        sources = [x for x in tf.nest.flatten([inputs, action]) if x.shape[1]]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            estimate = tf.sigmoid(self._judge(inputs, action, draws)[0])
        slopes = tape.gradient(estimate, sources)
        squares = [tf.reduce_sum(tf.square(x), range(1, x.shape.rank)) for x in slopes]
        return tf.reduce_sum(tf.stack(squares), axis=0)


class GAIL:
    """Rewards acting like the expert (Ho and Ermon, 2016); with `use_vail`, Peng et al., 2018."""

    def __init__(self, settings: config.GAIL, spec: Spec, rng: np.random.Generator):
        self._settings, self._network = settings, _Discriminator(settings, spec, rng)
        self.modules = [self._network]
        self.optimizer = new_optimizer("gail", self.modules, settings.learning_rate)

    def reward(self, rows: Rows) -> tf.Tensor:
        logits, _ = self._network.judge(*self._seen(rows), tf.zeros([]))
        # Without the subtraction of an estimate from 1, which XLA might fold so that it gives 0.
        doubt = tf.sigmoid(-logits) + _EPSILON * tf.sigmoid(logits)
        return -self._settings.strength * tf.math.log(doubt)

    def update(self, step: Step, rows: Rows, expert: Rows | None) -> Tensors:
        assert expert
        network, noise, count = self._network, step.noise, rows.actions.shape[0]

        def draws() -> tf.Tensor:
            return noise.normal([count, _LATENT]) if self._settings.use_vail else tf.zeros([])

        (ours, our_latent), (theirs, their_latent) = (
            network.judge(*self._seen(x), draws()) for x in (rows, expert)
        )
        right = [tf.math.log(tf.sigmoid(logits) + _EPSILON) for logits in (theirs, -ours)]
        inputs, action = tf.nest.map_structure(
            lambda a, b: b + noise.uniform(a.shape) * (a - b), self._seen(rows), self._seen(expert)
        )
        slope = tf.sqrt(network.squared_slope(inputs, action, draws()) + _EPSILON)
        terms = {
            "gail_loss": -step.mean(right[0] + right[1]),
            "gail_penalty": 10 * step.mean(tf.square(slope - 1)),
        }
        metrics = {
            "Losses/GAIL Loss": terms["gail_loss"],
            "Policy/GAIL Grad Mag Loss": terms["gail_penalty"],
            "Policy/GAIL Policy Estimate": step.mean(tf.sigmoid(ours)),
            "Policy/GAIL Expert Estimate": step.mean(tf.sigmoid(theirs)),
        }
        if self._settings.use_vail:
            beta, log_variance = network.beta.stored, 2 * network.log_sigma.stored.value
            means = 0.5 * (tf.square(our_latent) + tf.square(their_latent))
            kl = step.mean(tf.reduce_sum(tf.exp(log_variance) + means - 1 - log_variance, axis=1))
            terms["gail_kl_loss"] = beta.value * (kl - _CAPACITY)
            next_beta = tf.maximum(beta.value + _BETA_RATE * (kl - _CAPACITY), 0)
            step.assign(beta, next_beta)
            metrics |= {"Losses/GAIL KL Loss": kl, "Policy/GAIL Beta": next_beta}
        step.minimize(self.optimizer, terms)
        _absorb(step, network.body, expert.inputs)
        return metrics

    def _seen(self, rows: Rows) -> tuple[Inputs, tf.Tensor]:
        action = tf.concat([rows.actions, tf.cast(rows.dones, tf.float32)[:, None]], axis=1)
        return rows.inputs, action if self._settings.use_actions else action[:, :0]


class RND:
    """Rewards the error in predicting a random network's features (Burda et al., 2018)."""

    def __init__(self, settings: config.RND, spec: Spec, rng: np.random.Generator):
        network, self._strength = settings.network_settings, settings.strength

        def features(name: str) -> tuple[Body, Module]:
            body = Body(build := Builder(rng), network, spec, network.normalize)
            return body, Module(name, build, lambda x: joined(body(x)), Inputs.blank(spec))

        self._pairs = features("rnd"), features("rnd_target")
        self.modules = [module for _, module in self._pairs]
        self.optimizer = new_optimizer("rnd", self.modules[:1], settings.learning_rate)

    def reward(self, rows: Rows) -> tf.Tensor:
        return self._strength * self._errors(rows.inputs)

    def update(self, step: Step, rows: Rows, expert: Rows | None) -> Tensors:
        loss = step.minimize(self.optimizer, {"rnd_loss": step.mean(self._errors(rows.inputs))})
        for body, _ in self._pairs:
            _absorb(step, body, rows.inputs)
        return {"Losses/RND Loss": loss}

    def _errors(self, inputs: Inputs) -> tf.Tensor:
        learnt, frozen = (module.of(inputs) for module in self.modules)
        return tf.reduce_sum(tf.square(learnt - frozen), axis=1)


_MODULES: dict[str, Any] = {"curiosity": Curiosity, "gail": GAIL, "rnd": RND}


class RewardSignals:
    """A behaviour's signals together: the game's own, and the `learnt` ones."""

    def __init__(self, signals: config.Signals, policy: Policy, rng: np.random.Generator) -> None:
        self._signals, self._policy = signals.on, policy
        self.learnt: dict[str, Curiosity | GAIL | RND] = {
            name: _MODULES[name](settings, policy.spec, rng)
            for name, settings in self._signals.items()
            if name in _MODULES
        }

    def rewards(self, batch: Tensors) -> tf.Tensor:
        """Returns `[N, signals]`, after their strengths."""
        rows, learnt = Rows.of(batch, self._policy), self.learnt
        columns = [
            learnt[name].reward(rows) if name in learnt else signal.strength * batch["rewards"]
            for name, signal in self._signals.items()
        ]
        return tf.stack(columns, axis=1)

    def update(self, step: Step, batch: Tensors) -> Tensors:
        rows = Rows.of(batch, self._policy)
        expert = Rows.of(batch, self._policy, DEMO) if "gail" in self.learnt else None
        updates = (module.update(step, rows, expert) for module in self.learnt.values())
        return {tag: value for metrics in updates for tag, value in metrics.items()}
