"""The SAC family in float64, formula by formula, with an Adam for each network. No product code."""

import itertools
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
        np.hstack([batch[k] for k in sorted(batch) if k.startswith(prefix)]).astype(np.float64)
        for prefix in ("observations", "next_observations")
    ]


class XQCReference(Reference):
    """XQC, with its target built atom by atom."""

    FACTOR = staticmethod(tf.exp)  # Of log α, in the temperature's loss.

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

    def future(self, candidates, z):
        return min(candidates, key=lambda p: p @ z)

    def values(self, s, a):
        logits = [self.network(Q, tf.concat([s, a], 1), False) for Q in ("Q_0", "Q_1")]
        return tf.reduce_sum(tf.nn.softmax(logits) * np.linspace(-5, 5, self.config.atoms), axis=-1)

    def appraise(self, s):
        """Returns each row's value and log-probability, and the wanted entropy."""
        a, log_pi = self.act(s, by_batch=True)
        return tf.reduce_min(self.values(s, a), axis=0), log_pi, -a.shape[1] / 2

    def xqc(self, batch):
        c, (s, s2) = self.config, states(batch)
        z, spacing = np.linspace(-5, 5, c.atoms, retstep=True)
        log_alpha, rows = self.weights["temperature/alpha/log"], len(s)
        alpha = math.exp(log_alpha.numpy())
        a2, log_pi = self.act(s2)
        joint = np.vstack([np.hstack([s, batch["action"]]), np.hstack([s2, a2])])
        futures = [tf.nn.softmax(self.network(f"Q_{i}_target", joint, True))[rows:] for i in (0, 1)]
        target, clipped = np.zeros((rows, c.atoms)), 0
        for n in range(rows):
            masses = self.future([future[n].numpy() for future in futures], z)
            discount = batch["discounts"][n] * (not batch["is_terminal"][n])
            places = c.reward_scale * batch["reward"][n] + discount * (
                z - alpha * log_pi[n].numpy()
            )
            clipped += np.mean(np.abs(places) > 5) / rows
            for mass, place in zip(masses, places.clip(-5, 5), strict=True):
                target[n] += mass * np.maximum(0, 1 - np.abs(place - z) / spacing)

        def critic_loss(name):
            logits = self.network(name, joint, True, 0.99)[:rows]
            return -tf.reduce_sum(target * tf.nn.log_softmax(logits)) / rows

        losses = [self.descend(Q, c.Q_lr, lambda Q=Q: critic_loss(Q)) for Q in ("Q_0", "Q_1")]
        metrics = {"Q_loss": np.mean(losses), "clipped_atoms": clipped}
        wanted = None

        def actor_loss():
            nonlocal wanted
            values, log_pi, wanted = self.appraise(s)
            metrics["entropy"] = -np.mean(log_pi)
            return tf.reduce_mean(alpha * log_pi - values)

        if "trains_actor" in batch:
            metrics["policy_loss"] = self.descend("policy", c.policy_lr, actor_loss)
            gap = metrics["entropy"] - wanted
            metrics["alpha_loss"] = self.descend(
                "temperature", c.alpha_lr, lambda: self.FACTOR(log_alpha) * gap
            )
        self.move_targets(float(batch["tau"]))
        return metrics


class DiscreteReference(XQCReference):
    """Discrete XQC, row by row and branch by branch. A state begins with its mask."""

    FACTOR = staticmethod(tf.identity)
    BRANCHES = (range(3), range(3, 5))

    def branches(self, s, by_batch):
        """Yields each branch's row, allowed choices, their log-probabilities, and a sample."""
        logits = self.network("policy", s, by_batch, by_batch and 0.99**self.config.policy_delay)
        gumbel = -np.log(-np.log(self.draw("uniform", logits.shape)))
        for n, branch in itertools.product(range(len(s)), self.BRANCHES):
            allowed = [i for i in branch if s[n, i]] or list(branch)
            weights = tf.exp(tf.gather(logits[n], allowed))
            log_p = tf.math.log(weights / tf.reduce_sum(weights))
            yield n, allowed, log_p, np.argmax(log_p + gumbel[n, allowed])

    def act(self, s):
        a, log_pi = np.zeros((len(s), 5)), np.zeros(len(s))
        for n, allowed, log_p, drawn in self.branches(s, by_batch=False):
            a[n, allowed[drawn]] = 1
            log_pi[n] += log_p[drawn]
        return a, tf.constant(log_pi)

    def future(self, candidates, z):
        return np.mean(candidates, axis=0)

    def appraise(self, s):
        def value(n, choices):
            return np.mean(self.values(s[n][None], np.eye(5)[choices].sum(axis=0)[None]))

        values, log_pi, most = [], [], 0
        for n, pair in itertools.groupby(self.branches(s, by_batch=True), lambda x: x[0]):
            (_, first, log_p, i), (_, second, log_q, j) = pair
            p, q, a, b = tf.exp(log_p), tf.exp(log_q), first[i], second[j]
            with_first = tf.reduce_sum(p * [value(n, [other, b]) for other in first])
            with_second = tf.reduce_sum(q * [value(n, [a, other]) for other in second])
            values.append(with_first + with_second - value(n, [a, b]))
            log_pi.append(tf.reduce_sum(p * log_p) + tf.reduce_sum(q * log_q))
            most += math.log(len(first) * len(second)) / len(s)
        return tf.stack(values), tf.stack(log_pi), most / 2
