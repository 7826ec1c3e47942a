"""DreamerV3's update and policy against output of the official code, in `tests/data/dreamer_v3`."""

import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Discrete

from dreamer_tf.agents.dreamer.method import LatentPolicy
from dreamer_tf.agents.dreamer.v3.agent import DreamerV3
from dreamer_tf.agents.dreamer.v3.config import DreamerV3Config
from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update import acting
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.replay.episode_files import field
from tests.own_envs import floats, pixels

DATA = Path(__file__).parents[2] / "data" / "dreamer_v3"
CASES = {
    "pixels_continuous": (
        {"image": pixels(64, 64, 3), "gear": Discrete(3), "position": floats(3),
         "velocity": floats(2)},
        floats(2),
        {"horizon": 4, "deter_size": 32, "blocks": 4, "hidden_size": 10, "stoch_size": 4,
         "classes": 5, "num_units": 8, "mlp_layers": 2, "cnn_depth": 4, "warmup": 0},
    ),
    "state_discrete": (
        {"state": floats(4)},
        Discrete(3),
        {"horizon": 15, "deter_size": 64, "blocks": 8, "hidden_size": 16, "stoch_size": 6,
         "classes": 4, "num_units": 16, "mlp_layers": 3, "warmup": 2},
    ),
}  # fmt: skip

# From a pattern of an official layer's name to ours. Layers that share ours are its columns.
LAYERS = {
    r"enc/cnn(\d)": r"encoder/h\1",
    r"enc/mlp(\d)": r"state_encoder/h\1",
    "dyn/dynin0": "rssm/deter0",
    "dyn/dynin1": "rssm/stoch0",
    "dyn/dynin2": "rssm/action0",
    "dyn/dynhid0": "rssm/core",
    "dyn/dyngru": "rssm/gates",
    r"dyn/prior(\d?)(logit)?": r"rssm/prior\1",
    r"dyn/obs(\d?)(logit)?": r"rssm/posterior\1",
    "dec/sp": "decoder/first",
    "dec/sp0": "decoder/deter",
    "dec/sp1": "decoder/stoch0",
    "dec/sp2": "decoder/stoch1",
    **{f"dec/conv{2 - i}": f"decoder/h{i}" for i in range(3)},
    "dec/imgout": "decoder/hout",
    r"(\w+)/mlp/linear(\d)": r"\1/h\2",
    r"(\w+)/(head|vec)/.*": r"\1/hout",
}
HEADS = {
    "dec": "state_decoder", "rew": "reward", "con": "pcont", "pol": "actor", "val": "value",
    "slowval": "slow_value",
}  # fmt: skip
METRICS = {
    "reward_loss": "loss/rew", "pcont_loss": "loss/con", "dyn_loss": "loss/dyn",
    "rep_loss": "loss/rep", "actor_loss": "loss/policy", "value_loss": "loss/value",
    "repval_loss": "loss/repval", "image_loss": "loss/image", "model_loss": "opt/loss",
    "model_grad_norm": "opt/grad_norm", "prior_ent": "dyn_ent", "post_ent": "rep_ent",
    "action_ent": "ent/action",
}  # fmt: skip


def our_name(official):
    layer, _, weight = re.sub(r"mlp/norm(\d)", r"mlp/linear\1norm", official).rpartition("/")
    plain = layer.removesuffix("norm")
    [ours] = (m.expand(to) for pattern, to in LAYERS.items() if (m := re.fullmatch(pattern, plain)))
    module, _, rest = ours.partition("/")
    return f"{HEADS.get(module, module)}/{rest}{'_norm' * (plain != layer)}/{weight}"


class Official:
    """One file, with an agent of its sizes that has the weights `before`."""

    def __init__(self, case):
        self.observations, action, settings = CASES[case]
        with np.load(DATA / f"{case}.npz") as file:
            self._arrays = dict(file)
        self.config = DreamerV3Config(model_lr=1e-3, **settings)
        self.agent = DreamerV3(self.config, Spec.from_gym(self.observations, action))
        self.modules, self.optimizers = self.agent.modules, self.agent.optimizers
        self._draws = [tf.Variable(draws) for draws in self._update_draws("update1")]
        eager = self.config.horizon > 4  # Tracing takes longer with every imagined step.
        self.learner = Learner(self, 0, eager=eager, noise=lambda *_: Recorded(self._draws))

        before = self.tensors("before")
        self.columns, parts = {}, {}
        for name in sorted(before):
            fused = parts.setdefault(our_name(name), [])
            start = sum(part.shape[-1] for part in fused)
            self.columns[name] = slice(start, start + before[name].shape[-1])
            fused.append(before[name])
        self.before = {name: np.concatenate(fused, axis=-1) for name, fused in parts.items()}
        self.before["return_range/running/bounds"] = self.bounds("before")
        assert self.before.keys() == self.learner.weights.keys()
        self.learner.load_weights(self.before)

    def under(self, prefix):
        keys = (key for key in self._arrays if key.startswith(f"{prefix}/"))
        return {key.removeprefix(f"{prefix}/"): self._arrays[key] for key in keys}

    def tensors(self, prefix):
        """One array for each official weight, with its rows in our order."""
        others = ("retnorm/", "momentum/", "second_moment/")
        tensors = {k: v for k, v in self.under(prefix).items() if not k.startswith(others)}
        stoch_first = "dec/mlp/linear0/kernel"
        tensors[stoch_first] = np.roll(tensors[stoch_first], self.config.deter_size, axis=0)
        return tensors

    def bounds(self, prefix):
        return np.array([self.under(prefix)[f"retnorm/{end}/value"] for end in ("lo", "hi")])

    def errors(self, ours, expected):
        """The relative error of each official tensor, against its columns of ours."""
        return {
            name: error(ours[our_name(name)][..., self.columns[name]], values)
            for name, values in expected.items()
        }

    def observation(self, rows):
        return {
            field(key): rows[key] if key == "image" else rows[key].astype("f")
            for key in self.observations
        }

    def action(self, rows):
        actions = self.agent.actions
        return (
            np.eye(actions.size, dtype="f")[rows["action"]] if actions.discrete else rows["action"]
        )

    def train(self, update):
        """Runs the learner on the batch and the draws of `update`."""
        for variable, draws in zip(self._draws, self._update_draws(update), strict=True):
            variable.assign(draws)
        rows = self.under(f"{update}/batch")
        batch = self.observation(rows) | {k: rows[k] for k in ("reward", "is_first", "is_last")}
        batch["discount"] = 1 - rows["is_terminal"].astype("f")
        return self.learner.update(
            {key: values[:, 1:] for key, values in batch.items()}
            | {"action": self.action(rows)[:, :-1]}
            | {"replay/context": packed(rows["dyn/deter"], rows["dyn/stoch"])[:, 0]}
        )

    def update(self, step, batch):
        """The agent's update, with its gradients among the metrics."""
        return self.agent.update(step, batch) | step.proposals[self.agent.optimizer].gradients

    def _update_draws(self, update):
        noise = self.under(f"{update}/noise")
        times = range(self.config.horizon)
        return [noise["posterior"], *(noise[k][:, t] for t in times for k in ("action", "prior"))]


class Recorded:
    """A `Noise` that hands out the given draws in their order."""

    def __init__(self, draws):
        self._draws = iter(draws)

    def uniform(self, shape):
        return tf.reshape(next(self._draws), shape)

    normal = uniform


def packed(deter, stoch):
    return np.concatenate([deter, stoch.argmax(axis=-1) + 1], axis=-1, dtype="f")


def error(actual, expected):
    """The norm of the difference, relative to that of `expected`."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_within(tolerance, errors):
    assert {name: size for name, size in errors.items() if not size < tolerance} == {}


@pytest.fixture(scope="module", params=CASES)
def built(request):
    return Official(request.param)


@pytest.fixture
def official(built):
    built.learner.restart(0, built.before)
    return built


@pytest.mark.grappler
@pytest.mark.slow
def test_two_updates_match_the_official_code(official):
    learner = official.learner
    for update in ("update1", "update2"):
        results, metrics = official.train(update), official.under(f"{update}/metrics")
        expected = {ours: metrics[theirs] for ours, theirs in METRICS.items() if theirs in metrics}
        vectors = official.observations.keys() - {"image"}
        expected["state_loss"] = sum(metrics[f"loss/{key}"] for key in vectors)
        assert {name for name in results if name.endswith("_loss")} <= expected.keys()
        posterior = official.under(f"{update}/posterior")
        expected["latents"] = packed(posterior["deter"], posterior["stoch"])
        expected["imagined_return"] = official.under(update)["imagined/return"].mean()
        expected["bounds"] = official.bounds(update)
        results["bounds"] = learner.weights["return_range/running/bounds"].numpy()
        assert_within(1e-5, {name: error(results[name], x) for name, x in expected.items()})
        assert_within(2e-5, official.errors(results, official.tensors(f"{update}/grad")))

    state = learner.state()
    optimizer, names = state["optimizers"]["model"], official.agent.optimizer.weights
    assert optimizer["count"] == 2
    for ours, theirs, stretch in (("moment1", "momentum", 1), ("moment2", "second_moment", 2**80)):
        moments = {name: optimizer[f"{ours}/{name}"].astype(float) / stretch for name in names}
        assert_within(1e-4, official.errors(moments, official.tensors(f"after/{theirs}")))
    before, after = official.tensors("before"), official.tensors("after")
    changes = {name: state["weights"][name] - x for name, x in official.before.items()}
    assert_within(1e-4, official.errors(changes, {k: after[k] - before[k] for k in before}))


def test_the_clip_treats_each_official_tensor_by_itself(official):
    """The recorded updates clip only some tensors. These gradients exceed every limit."""
    optimizer, rng = official.agent.optimizer, np.random.default_rng(0)
    slopes = {
        name: rng.normal(0, 1e3, w.shape).astype("f") for name, w in optimizer.weights.items()
    }
    with tf.GradientTape(persistent=True) as tape:
        loss = sum(tf.reduce_sum(slopes[name] * w.value) for name, w in optimizer.weights.items())
        proposal = optimizer.propose(loss, tape=tape)
    squares = optimizer.by_weight(proposal.moments[1].numpy().astype(float) / 2**80 / 0.001)
    before, errors = official.tensors("before"), {}
    for name in official.tensors("update1/grad"):
        clipped_norm = np.sqrt(squares[our_name(name)][..., official.columns[name]].sum())
        errors[name] = error(clipped_norm, 0.3 * np.linalg.norm(before[name]))
    assert_within(1e-5, errors)


def test_acting_matches_the_official_code(official, monkeypatch):
    rows = official.under("acting")
    draws = {key: tf.Variable(rows[key][0]) for key in ("noise/posterior", "noise/action")}
    monkeypatch.setattr(acting, "Noise", lambda key: Recorded(draws.values()))
    runner = acting.PolicyRunner(LatentPolicy(official.agent), 1)
    actions, latents = [], []
    for t in range(len(rows["action"])):
        for key, variable in draws.items():
            variable.assign(rows[key][t])
        row = {key: values[t : t + 1] for key, values in rows.items()}
        actions.append(runner(official.observation(row), row["is_first"], np.zeros(2, np.int64))[0])
        latents.append(runner.state[0, : -official.agent.actions.size])

    # The official policy leaves the clip to its environment, and sends nothing after a last step.
    sent = ~rows["is_last"]
    errors = {
        "actions": error(np.array(actions)[sent], np.clip(official.action(rows), -1, 1)[sent]),
        "latents": error(latents, packed(rows["dyn/deter"], rows["dyn/stoch"])),
    }
    assert_within(1e-5, errors)
