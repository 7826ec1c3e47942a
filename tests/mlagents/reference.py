"""Every loss in float64, with all random draws at 0.5. Images go through `fully_connected`."""

import numpy as np
from numpy import exp, hstack, log, tanh


def swish(x):
    return x / (1 + exp(-x))


def log_softmaxes(logits, branches):
    parts = np.split(logits, np.cumsum(branches), axis=1)[: len(branches)]
    return [part - np.logaddexp.reduce(part, axis=1, keepdims=True) for part in parts]


class Reference:
    def __init__(self, weights, spec, batch):
        self.w = {name: values.astype(float) for name, values in weights.items()}
        self.count, self.branches, self.batch = spec.actions.continuous, spec.actions.counts, batch

    def inputs(self, prefix):
        """The vectors, then the one image, flat."""
        first, image, _, last = (self.batch[f"{prefix}observations/{i}"] for i in range(4))
        return hstack([first, last, image.reshape(len(image), -1) / 255])

    def dense(self, name, x):
        return x @ self.w[f"{name}/kernel"] + self.w[f"{name}/bias"]

    def body(self, name, x, action=None):
        own = name if f"{name}/statistics/mean" in self.w else "normalizer"
        mean, variance = (self.w[f"{own}/statistics/{key}"] for key in ("mean", "variance"))
        code = self.dense(f"{name}/image0_dense", x[:, 5:])
        parts = [((x[:, :5] - mean) / variance**0.5).clip(-5, 5), np.maximum(code, 0.01 * code)]
        return swish(
            self.dense(f"{name}/h0", hstack(parts if action is None else [*parts, action]))
        )

    def policy(self, x, masks=None):
        """A continuous sample, its log-probability, and each branch's log-probabilities."""
        hidden, action, log_prob, logs = self.body("policy", x), x[:, :0], 0, []
        if self.count:
            mean, log_scale = np.split(self.dense("policy/gaussian", hidden), 2, axis=1)
            log_scale = log_scale.clip(-20, 2)
            action = tanh(raw := mean + 0.5 * exp(log_scale))
            log_prob = (-0.125 - log_scale - log(2 * np.pi) / 2 + 2 * log(np.cosh(raw))).sum(1)
        if self.branches:
            logits = self.dense("policy/logits", hidden)
            logs = log_softmaxes(
                logits if masks is None else np.where(masks, logits, -1e8), self.branches
            )
        return action, log_prob, logs

    def curiosity(self):
        actions = self.batch["actions"]
        now, then = (self.body("curiosity", self.inputs(prefix)) for prefix in ("", "next_"))

        def head(name, *parts):
            hidden = swish(self.dense(f"curiosity/{name}_hidden", hstack(parts)))
            return self.dense(f"curiosity/{name}", hidden)

        guess = head("inverse", now, then)
        inverse = ((guess - actions)[:, : self.count] ** 2).sum(1)
        if self.branches:
            logs = hstack(log_softmaxes(guess[:, self.count :], self.branches))
            inverse -= (logs * actions[:, self.count :]).sum(1)
        return ((head("forward", now, actions) - then) ** 2).sum(1) / 2, inverse

    def rnd(self):
        return ((self.body("rnd", x := self.inputs("")) - self.body("rnd_target", x)) ** 2).sum(1)

    def judged(self, prefix):
        return hstack(
            [
                self.inputs(prefix),
                self.batch[f"{prefix}actions"],
                self.batch[f"{prefix}dones"][:, None],
            ]
        )

    def estimate(self, x, draw):
        cut = self.inputs("").shape[1]
        hidden = latent = self.body("gail", x[:, :cut], x[:, cut:])
        if "gail/latent/bias" in self.w:
            latent = self.dense("gail/latent", hidden)
            hidden = latent + draw * exp(self.w["gail/log_sigma/value"])
        return 1 / (1 + exp(-self.dense("gail/estimate", hidden)[:, 0])), latent

    def signal_losses(self):
        forward, inverse = self.curiosity()
        ours, theirs = self.judged(""), self.judged("demo/")
        (policy, our_latent), (expert, their_latent) = (
            self.estimate(x, 0.5) for x in (ours, theirs)
        )
        mixed, nudges = (ours + theirs) / 2, 1e-6 * np.eye(ours.shape[1])
        slopes = [
            (self.estimate(mixed + d, 0.5)[0] - self.estimate(mixed - d, 0.5)[0]) / 2e-6
            for d in nudges
        ]
        losses = {
            "Losses/Curiosity Forward Loss": forward,
            "Losses/Curiosity Inverse Loss": inverse,
            "Losses/RND Loss": self.rnd(),
            "Losses/GAIL Loss": -log(expert + 1e-7) - log(1 - policy + 1e-7),
            "Policy/GAIL Grad Mag Loss": 10 * ((np.square(slopes).sum(0) + 1e-7) ** 0.5 - 1) ** 2,
            "Policy/GAIL Expert Estimate": expert,
        }
        if "gail/latent/bias" in self.w:
            variance = exp(2 * self.w["gail/log_sigma/value"])
            kl = (variance + our_latent**2 / 2 + their_latent**2 / 2 - 1 - log(variance)).sum(1)
            losses["Losses/GAIL KL Loss"] = kl
            losses["Policy/GAIL Beta"] = max(
                0, self.w["gail/beta/value"] + 0.0005 * (kl.mean() - 0.5)
            )
        return {tag: np.mean(rows) for tag, rows in losses.items()}

    def sac_losses(self, signals, is_curious):
        """Also the slope of the temperatures' loss. `signals` maps names to gamma and strength."""
        batch, x, branches = self.batch, self.inputs(""), self.branches
        masks = batch.get("action_masks")
        action, log_prob, logs = self.policy(x, masks)
        alphas, entropies = (
            exp(self.w["temperature/alpha/log"]),
            [-(exp(b) * b).sum(1) for b in logs],
        )
        bonus = -alphas[0] * log_prob
        slopes = [np.mean(-log_prob + self.count)] * bool(self.count)
        for b, entropy in enumerate(entropies):
            bonus = bonus + alphas[b - len(branches)] * entropy / len(branches)
            allowed = np.split(masks, np.cumsum(branches), axis=1)[b].sum(1)
            slopes.append(np.mean(entropy - 0.2 * log(allowed)) / len(branches))
        rewards = {
            "extrinsic": batch["rewards"],
            "curiosity": is_curious * np.minimum(self.curiosity()[0], 1 / signals["curiosity"][1]),
            "gail": -log(1 - self.estimate(self.judged(""), 0)[0] * (1 - 1e-7)),
            "rnd": self.rnd(),
        }
        losses = {"Q1": [], "Q2": [], "Value": [], "Policy": []}
        for name, (gamma, strength) in signals.items():

            def value(network, inputs, taken=None, weights=None, name=name):
                outputs = self.dense(f"{network}/{name}", self.body(network, inputs, taken))
                is_plain = weights is None or not branches
                return outputs[:, 0] if is_plain else (outputs * weights).sum(1) / len(branches)

            goes_on = 1 - batch["dones"] * (name in ("extrinsic", "gail"))
            target = strength * rewards[name] + gamma * goes_on * value(
                "value_target", self.inputs("next_")
            )
            for Q in ("Q1", "Q2"):
                stored = value(Q, x, *np.split(batch["actions"], [self.count], axis=1))
                losses[Q].append((stored - target) ** 2 / 2)
            probs = exp(hstack(logs)) if branches else None
            soft = np.minimum(value("Q1", x, action, probs), value("Q2", x, action, probs)) + bonus
            losses["Value"].append((value("value", x) - soft) ** 2 / 2)
            losses["Policy"].append(-soft)
        return {f"Losses/{name} Loss": np.mean(rows) for name, rows in losses.items()}, slopes

    def cloning_loss(self):
        action, _, logs = self.policy(self.inputs("demo/"))
        values, chosen = np.split(self.batch["demo/actions"], [self.count], axis=1)
        loss = ((action - values) ** 2).mean() if self.count else 0
        return loss - ((hstack(logs) * chosen).sum(1).mean() / len(logs) if logs else 0)
