"""The SAC family in float64, formula by formula, with an Adam for each network. No product code."""

import math

import numpy as np
import tensorflow as tf


class Reference:
    """`draw(kind, shape)` gives the next random numbers."""

    def __init__(self, weights, config, draw):
        self.weights = {k: tf.Variable(v.astype(np.float64)) for k, v in weights.items()}
        self.moments = dict.fromkeys(weights, (0.0, 0.0, 0))
        self.config, self.draw = config, draw

    def mlp(self, name, *inputs):
        x = tf.concat(inputs, axis=-1)
        for layer in ("h0", "h1", "hout"):
            x = x @ self.weights[f"{name}/{layer}/kernel"] + self.weights[f"{name}/{layer}/bias"]
            x = x if layer == "hout" else tf.maximum(x, 0)
        return x

    def values(self, s, a, suffix=""):
        return tf.stack([self.mlp(f"Q_{i}{suffix}", s, a)[..., 0] for i in range(2)])

    def act(self, s):
        mean, rho = tf.split(self.mlp("policy", s), 2, axis=-1)
        sigma = tf.math.log(1 + tf.exp(rho)) + 1e-5
        u = mean + sigma * self.draw("normal", mean.shape)
        density = tf.exp(-0.5 * ((u - mean) / sigma) ** 2) / (sigma * math.sqrt(2 * math.pi))
        return tf.tanh(u), tf.reduce_sum(tf.math.log(density * tf.cosh(u) ** 2), axis=-1)

    def descend(self, module, rate, loss):
        """Returns the loss, and the gradients by name."""
        own = {k: w for k, w in self.weights.items() if k.startswith(f"{module}/")}
        own = {k: w for k, w in own.items() if not k.endswith(("mean", "variance"))}
        with tf.GradientTape() as tape:
            value = loss()
        gradients = tape.gradient(value, own)
        for name, gradient in gradients.items():
            m, v, t = self.moments[name]
            m, v, t = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2, t + 1
            self.moments[name] = m, v, t
            own[name].assign_sub(rate * (1 - 0.999**t) ** 0.5 / (1 - 0.9**t) * m / (v**0.5 + 1e-7))
        return float(value), gradients

    def fit_critics(self, batch, s, future, reduce):
        c, a = self.config, batch["action"].astype(np.float64)
        y = c.reward_scale * batch["reward"].astype(np.float64)
        y += batch["discounts"] * (1 - batch["is_terminal"]) * future.numpy()
        before = self.values(s, a).numpy()
        for i in range(2):
            self.descend(f"Q_{i}", c.Q_lr, lambda i=i: reduce((self.values(s, a)[i] - y) ** 2 / 2))
        return {"Q_value": before.mean(), "Q_loss": ((before - y) ** 2 / 2).mean()}

    def move_targets(self, tau):
        for name, target in self.weights.items():
            if "_target" in name:
                target.assign(tau * self.weights[name.replace("_target", "")] + (1 - tau) * target)

    def sac(self, batch):
        c, (s, s2) = self.config, states(batch)
        log_alpha = self.weights["temperature/alpha/log"]
        alpha = math.exp(log_alpha.numpy())
        a2, log_pi = self.act(s2)
        future = tf.reduce_min(self.values(s2, a2, "_target"), axis=0) - alpha * log_pi
        metrics = self.fit_critics(batch, s, future, tf.reduce_mean)

        def actor_loss():
            nonlocal log_pi
            a, log_pi = self.act(s)
            join = {"mean": tf.reduce_mean, "min": tf.reduce_min}[c.actor_Q]
            return tf.reduce_mean(alpha * log_pi - join(self.values(s, a), axis=0))

        metrics["policy_loss"], _ = self.descend("policy", c.policy_lr, actor_loss)
        log_pi = self.act(s)[1] if c.alpha_policy == "new" else log_pi
        gap = log_pi.numpy() - batch["action"].shape[1]
        metrics["alpha_loss"], _ = self.descend(
            "temperature", c.alpha_lr, lambda: tf.reduce_mean(-tf.exp(log_alpha) * gap)
        )
        self.move_targets(float(batch["tau"]))
        return metrics | {"alpha": math.exp(log_alpha.numpy())}

    def sql(self, batch):
        c, (s, s2) = self.config, states(batch)
        (rows, d), count = batch["action"].shape, c.value_n_particles
        total = 0
        for a in 2 * self.draw("uniform", (count, d)) - 1:
            total += tf.exp(tf.reduce_min(self.values(s2, np.tile(a, (rows, 1)), "_target"), 0))
        metrics = self.fit_critics(batch, s, tf.math.log(total / count * 2**d), tf.reduce_sum)

        def policy_loss():
            m = c.kernel_n_particles
            fixed = m - math.floor(m * c.kernel_update_ratio)
            samples = tf.reshape(self.act(np.repeat(s, m, axis=0))[0], [rows, m, d])
            return -sum(
                tf.reduce_sum(self.stein(state, a[:fixed].numpy(), a[fixed:].numpy()) * a[fixed:])
                for state, a in zip(s, samples, strict=True)
            )

        before = {name: weight.numpy() for name, weight in self.weights.items()}
        _, gradients = self.descend("policy", c.policy_lr, policy_loss)
        metrics["policy_loss"] = sum(np.sum(before[k] * g) for k, g in gradients.items())
        self.move_targets(float(batch["tau"]))
        return metrics

    def stein(self, state, fixed, moved):
        a = tf.constant(fixed)
        with tf.GradientTape() as tape:
            tape.watch(a)
            f = tf.reduce_min(self.values(np.tile(state, (len(fixed), 1)), a), axis=0)
            f += tf.reduce_sum(tf.math.log(1 - a**2 + 1e-6), axis=1)
        slopes = tape.gradient(f, a).numpy()
        squares = sorted((np.sum((a - b) ** 2) for a in fixed for b in moved), reverse=True)
        h = max(squares[len(squares) // 2] / math.log(len(fixed)), 1e-3)
        direction = np.zeros_like(moved)
        for j, b in enumerate(moved):
            for a, slope in zip(fixed, slopes, strict=True):
                kappa = math.exp(-np.sum((a - b) ** 2) / h)
                direction[j] += (kappa * slope - 2 * (a - b) * kappa / h) / len(fixed)
        return direction


def states(batch):
    return [
        np.hstack([batch[f"{prefix}/angle"], batch[f"{prefix}/speed"]]).astype(np.float64)
        for prefix in ("observations", "next_observations")
    ]


class XQCReference(Reference):
    """XQC, with its target built atom by atom."""

    ATOMS = np.linspace(-5, 5, 101)

    def network(self, name, x, by_batch, momentum=None):
        for i, layer in enumerate(("h0", "h1", "hout")):
            norm = {
                k.rpartition("/")[2]: w for k, w in self.weights.items() if f"{name}/norm{i}" in k
            }
            mean, variance = tf.nn.moments(x, [0]) if by_batch else (norm["mean"], norm["variance"])
            for key, value in (("mean", mean), ("variance", variance)) if momentum else ():
                norm[key].assign(momentum * norm[key] + (1 - momentum) * value)
            x = (x - mean) / tf.sqrt(variance + 1e-3) * norm["scale"] + norm["shift"]
            x = (tf.maximum(x, 0) if i else x) @ self.weights[f"{name}/{layer}/kernel"]
        return x + self.weights[f"{name}/hout/bias"]

    def act(self, s, by_batch=False):
        momentum = by_batch and 0.99**self.config.policy_delay
        mean, log_sigma = tf.split(self.network("policy", s, by_batch, momentum), 2, axis=-1)
        sigma = tf.exp(tf.clip_by_value(log_sigma, -10, 2))
        u = mean + sigma * self.draw("normal", mean.shape)
        density = tf.exp(-0.5 * ((u - mean) / sigma) ** 2) / (sigma * math.sqrt(2 * math.pi))
        return tf.tanh(u), tf.reduce_sum(tf.math.log(density * tf.cosh(u) ** 2), axis=-1)

    def descend(self, module, rate, loss):
        steps = max(t for k, (_, _, t) in self.moments.items() if k.startswith(f"{module}/"))
        done = min(steps / self.config.lr_decay_updates, 1)
        value, _ = super().descend(module, rate * (1 - 0.9 * done), loss)
        for name, weight in self.weights.items():
            if name.startswith(f"{module}/") and name.endswith("kernel"):
                weight.assign(weight / np.linalg.norm(weight, axis=0))
        return value

    def xqc(self, batch):
        c, (s, s2), z = self.config, states(batch), self.ATOMS
        log_alpha, rows = self.weights["temperature/alpha/log"], len(s)
        alpha = math.exp(log_alpha.numpy())
        a2, log_pi = self.act(s2)
        joint = np.vstack([np.hstack([s, batch["action"]]), np.hstack([s2, a2])])
        futures = [tf.nn.softmax(self.network(f"Q_{i}_target", joint, True))[rows:] for i in (0, 1)]
        target, clipped = np.zeros((rows, 101)), 0
        for n in range(rows):
            masses = min((future[n].numpy() for future in futures), key=lambda p: p @ z)
            discount = batch["discounts"][n] * (not batch["is_terminal"][n])
            places = c.reward_scale * batch["reward"][n] + discount * (
                z - alpha * log_pi[n].numpy()
            )
            clipped += np.mean(np.abs(places) > 5) / rows
            for mass, place in zip(masses, places.clip(-5, 5), strict=True):
                target[n] += mass * np.maximum(0, 1 - np.abs(place - z) / 0.1)

        def critic_loss(name):
            logits = self.network(name, joint, True, 0.99)[:rows]
            return -tf.reduce_sum(target * tf.nn.log_softmax(logits)) / rows

        losses = [self.descend(Q, c.Q_lr, lambda Q=Q: critic_loss(Q)) for Q in ("Q_0", "Q_1")]
        metrics = {"Q_loss": np.mean(losses), "clipped_atoms": clipped}

        def actor_loss():
            a, log_pi = self.act(s, by_batch=True)
            metrics["entropy"] = -np.mean(log_pi)
            logits = [self.network(Q, tf.concat([s, a], 1), False) for Q in ("Q_0", "Q_1")]
            values = tf.reduce_sum(tf.nn.softmax(logits) * z, axis=-1)
            return tf.reduce_mean(alpha * log_pi - tf.reduce_min(values, axis=0))

        if "trains_actor" in batch:
            metrics["policy_loss"] = self.descend("policy", c.policy_lr, actor_loss)
            gap = metrics["entropy"] + batch["action"].shape[1] / 2
            metrics["alpha_loss"] = self.descend(
                "temperature", c.alpha_lr, lambda: tf.exp(log_alpha) * gap
            )
        self.move_targets(float(batch["tau"]))
        return metrics
