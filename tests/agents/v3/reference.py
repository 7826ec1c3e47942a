"""DreamerV3's losses in float64, one row at a time. It shares no code with the agent.

Every latent and discrete action is the likeliest, and every normal draw is 0.5.
"""

import math

import numpy as np

BINS = np.array([math.copysign(math.expm1(abs(k) * 20 / 127), k) for k in range(-127, 128)])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)


def two_hot_mean(logits):
    return math.fsum(np.exp(log_softmax(logits)) * BINS)


def two_hot_loss(logits, target):
    return -np.interp(target, BINS, log_softmax(logits))


def norm_silu(x, scale):
    y = scale * x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-4)
    return y * sigmoid(y)


def convolution(image, kernel, bias):
    height, width, _ = image.shape
    padded = np.pad(image, [(2, 2), (2, 2), (0, 0)])
    taps = np.ndindex(5, 5)
    return bias + sum(padded[u : u + height, v : v + width] @ kernel[u, v] for u, v in taps)


def kl(p, q):
    return np.sum(p * np.log(p / q))


class Reference:
    def __init__(self, weights, config, discrete):
        self.w = {name: np.asarray(weight, float) for name, weight in weights.items()}
        self.config, self.discrete = config, discrete

    def pair(self, name):
        return self.w[f"{name}/kernel"], self.w[f"{name}/bias"]

    def dense(self, name, x):
        kernel, bias = self.pair(name)
        return x @ kernel + bias

    def norm(self, name, x):
        return norm_silu(x, self.w[f"{name}_norm/scale"])

    def unit(self, name, x):
        return self.norm(name, self.dense(name, x))

    def block(self, name, groups):
        kernel, bias = self.pair(name)
        return np.concatenate([x @ k for x, k in zip(groups, kernel, strict=True)]) + bias

    def head(self, name, x):
        return self.dense(f"{name}/hout", self.unit(f"{name}/h0", x))

    def encode(self, image):
        x = image / 255 - 0.5
        for i in range(4):
            x = convolution(x, *self.pair(f"encoder/h{i}"))
            x = np.max([x[u::2, v::2] for u, v in np.ndindex(2, 2)], axis=0)
            x = self.norm(f"encoder/h{i}", x)
        return x.ravel()

    def decode(self, h, z, height, width):
        blocks = np.split(self.block("decoder/deter", np.split(h, 8)), 8)
        x = np.concatenate([b.reshape(height // 16, width // 16, -1) for b in blocks], axis=2)
        x += self.dense("decoder/stoch1", self.unit("decoder/stoch0", z)).reshape(x.shape)
        x = self.norm("decoder/first", x)
        for name in ("h0", "h1", "h2", "hout"):
            x = convolution(x.repeat(2, 0).repeat(2, 1), *self.pair(f"decoder/{name}"))
            x = sigmoid(x) if name == "hout" else self.norm(f"decoder/{name}", x)
        return x

    def advance(self, h, z, a):
        inputs = {"deter": h, "stoch": z, "action": a / np.maximum(1, np.abs(a))}
        x = np.concatenate([self.unit(f"rssm/{name}0", value) for name, value in inputs.items()])
        count = self.config.blocks
        y = self.norm(
            "rssm/core", self.block("rssm/core", [np.r_[b, x] for b in np.split(h, count)])
        )
        own = np.split(self.block("rssm/gates", np.split(y, count)), count)
        r, c, u = (np.concatenate([np.split(b, 3)[i] for b in own]) for i in range(3))
        return sigmoid(u - 1) * np.tanh(sigmoid(r) * c) + (1 - sigmoid(u - 1)) * h

    def belief(self, name, x):
        for i in range(2 if name == "prior" else 1):
            x = self.unit(f"rssm/{name}{i}", x)
        classes = self.config.classes
        logits = self.dense(f"rssm/{name}", x).reshape(-1, classes)
        probs = 0.99 * np.exp(log_softmax(logits)) + 0.01 / classes
        return probs, np.eye(classes)[probs.argmax(axis=1)].ravel()

    def act(self, s):
        """The action, its log-probability and the entropy."""
        out = self.head("actor", s)
        if self.discrete:
            logs = log_softmax(out)
            return np.eye(len(out))[out.argmax()], logs.max(), -np.sum(np.exp(logs) * logs)
        mean, spread = np.split(out, 2)
        std = 0.9 * sigmoid(spread + 2) + 0.1
        size = np.log(std * math.sqrt(2 * math.pi))
        return np.tanh(mean) + 0.5 * std, np.sum(-0.125 - size), np.sum(0.5 + size)

    def rollout(self, h, z):
        """For each step but the last: state, return, weight, value, log-probability, entropy."""
        states, choices = [np.r_[h, z]], []
        for _ in range(self.config.horizon):
            action, *rest = self.act(states[-1])
            h = self.advance(h, z, action)
            z = self.belief("prior", h)[1]
            states.append(np.r_[h, z])
            choices.append(rest)
        r, v = ([two_hot_mean(self.head(name, s)) for s in states] for name in ("reward", "value"))
        c = [sigmoid(self.head("pcont", s)[0]) for s in states]
        later, steps = v[-1], []
        for t in reversed(range(len(choices))):
            later = r[t + 1] + c[t + 1] * (0.05 * v[t + 1] + 0.95 * later)
            steps.insert(0, (states[t], later, math.prod(c[: t + 1]), v[t], *choices[t]))
        return steps

    def critic_loss(self, s, target):
        logits, slow = self.head("value", s), two_hot_mean(self.head("slow_value", s))
        return two_hot_loss(logits, target) + two_hot_loss(logits, slow)

    def observe(self, row, h, z):
        """The next state, and the world model's losses."""
        keep = not row["is_first"]
        h = self.advance(h * keep, z * keep, row["action"] * keep)
        numbers = np.sign(row["speed"]) * np.log1p(np.abs(row["speed"]))
        gear = np.eye(3)[int(row["gear"])] if "gear" in row else []
        embedding = self.unit("state_encoder/h0", np.r_[gear, numbers])
        if "eye" in row:
            embedding = np.r_[embedding, self.encode(row["eye"])]
        q, z = self.belief("posterior", np.r_[h, embedding])
        s, divergence = np.r_[h, z], max(self.config.free_nats, kl(q, self.belief("prior", h)[0]))
        out, goes_on = self.head("state_decoder", s), sigmoid(self.head("pcont", s)[0])
        target = (1 - 1 / 333) * row["discount"]
        losses = {
            "state_loss": np.sum((out[-3:] - numbers) ** 2),
            "reward_loss": two_hot_loss(self.head("reward", s), row["reward"]),
            "pcont_loss": -target * np.log(goes_on) - (1 - target) * np.log(1 - goes_on),
            "dyn_loss": divergence,
            "rep_loss": divergence,
        }
        if "eye" in row:
            losses["state_loss"] -= log_softmax(out[:3]) @ gear
            picture = self.decode(h, z, *row["eye"].shape[:2])
            losses["image_loss"] = np.sum((picture - row["eye"] / 255) ** 2)
        return h, z, losses

    def results(self, batch):
        """The mean of each loss, the return range's new bounds, and the latents."""
        config, terms, steps, latents = self.config, [], [], []
        for b, context in enumerate(batch["replay/context"].astype(float)):
            h, numbers = np.split(context, [config.deter_size])
            z, rows = np.eye(config.classes)[numbers.astype(int) - 1].ravel(), []
            for t in range(batch["reward"].shape[1]):
                row = {k: v[b, t].astype(float) for k, v in batch.items() if k != "replay/context"}
                h, z, losses = self.observe(row, h, z)
                terms += losses.items()
                steps += (rollout := self.rollout(h, z))
                rows.append(row | {"state": rollout[0][0], "imagined": rollout[0][1]})
                latents.append(np.r_[h, z.reshape(-1, config.classes).argmax(axis=1) + 1])
            later = rows[-1]["imagined"]
            for now, then in zip(rows[-2::-1], rows[:0:-1], strict=True):
                k = 0.95 * (1 - then["is_last"])
                mixed = (1 - k) * then["imagined"] + k * later
                later = then["reward"] + (1 - 1 / 333) * then["discount"] * mixed
                loss = (1 - now["is_last"]) * self.critic_loss(now["state"], later)
                terms.append(("repval_loss", loss))
        low, high = np.percentile([step[1] for step in steps], [5, 95])
        bounds = 0.99 * self.w["return_range/running/bounds"] + 0.01 * np.array([low, high])
        for s, target, weight, value, log_prob, entropy in steps:
            advantage = (target - value) / max(1, bounds[1] - bounds[0])
            terms.append(("actor_loss", -weight * (log_prob * advantage + config.actent * entropy)))
            terms.append(("value_loss", weight * self.critic_loss(s, target)))
        means = {name: np.mean([v for k, v in terms if k == name]) for name in dict(terms)}
        return means, bounds, np.reshape(latents, (*batch["reward"].shape, -1))
