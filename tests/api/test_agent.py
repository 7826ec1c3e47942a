"""`dreamer_tf.Agent`, as a notebook uses it."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from dreamer_tf import Agent, RunError
from tests.deploy.support import SMALL
from tests.own_envs import Drawn
from tests.support import read_metrics, snapshot

pytestmark = pytest.mark.no_xla


def make_env(bonus=0):
    return Drawn("Brief", bonus=bonus)


@pytest.mark.eager
@pytest.mark.slow
def test_two_agents_in_one_process_repeat_each_other_and_survive_saving(tmp_path):
    config = SMALL | {
        "env_kwargs": {"bonus": 100},
        "precision": 16,
        "pretrain": 1,
        "train_steps": 1,
    }
    first, second = Agent(config, make_env), Agent(config | {"logdir": tmp_path / "run"}, make_env)
    first.train()
    second.train()
    assert keras.config.dtype_policy().name == "float32"
    assert read_metrics(first.logdir) == read_metrics(second.logdir)

    returns = first.evaluate(2, policy="sample")
    assert len(set(returns)) == 2
    assert min(returns) > 280
    first.export(tmp_path / "export")
    model = tf.saved_model.load(str(tmp_path / "export"))
    served = model.serving_default(np.int64([4]), model.initial_state(1))
    assert first.predict(4, None, deterministic=True)[0] == pytest.approx(
        served["env_action"][0], 1e-6
    )
    bias, action = first.models["actor"].weights[-1], first.predict(4, None, deterministic=True)[0]
    for change in (1, -1):  # `predict` has float32 copies.
        kept = bias.numpy()
        bias.assign(kept + change)
        assert (change * (first.predict(4, None, deterministic=True)[0] - action) > 0).all()
        bias.assign(kept)
    first.save(tmp_path / "saved/agent")
    before = snapshot(tmp_path, times=False)
    loaded = Agent.load(tmp_path / "saved/agent", make_env)
    assert loaded.evaluate(2, policy="sample") == returns
    assert Agent.load(tmp_path / "run", make_env).evaluate(2, policy="sample") == returns

    loaded.train(steps=60)
    assert not np.allclose(loaded.evaluate(2, policy="sample"), returns)
    assert snapshot(tmp_path, times=False) == before
    scratch = first.logdir
    del first
    assert not scratch.exists()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Agent({"batch_sise": 1}), "batch_size"),
        (lambda: Agent({}, make_env()), "make_env a function"),
        (lambda: Agent({}, make_env).train(steps=-1), "steps"),
        (lambda: Agent({}, make_env).evaluate(), "no weights yet"),
        (lambda: Agent({}, make_env).evaluate(policy="greedy"), "policy"),
        (
            lambda: Agent({"logdir": f"{__file__}/run"}, make_env).train(),
            "ot a directory|is a file",
        ),
        (lambda: Agent({}, make_env).predict(3), "no weights yet"),
        (lambda: Agent({}, make_env).train(callbacks=[1]), "functions that take one event"),
        (lambda: Agent({"stop_at_return": 1, "eval_episodes": 0}), "needs evaluations"),
        (lambda: Agent({"track": "wandb,comet"}), "'wandb' or 'mlflow'"),
        (lambda: Agent({"encoder": "parts.encoder"}), "<module>:<object>"),
        (lambda: Agent({"encoder": keras.Sequential()}), "returns a new model"),
        (lambda: Agent.load("missing.npz"), "no checkpoint"),
    ],
)
def test_mistakes_raise_the_public_error(call, message):
    with pytest.raises(RunError, match=message):
        call()
