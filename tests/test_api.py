"""`dreamer_tf.Agent`, as a notebook uses it."""

import keras
import numpy as np
import pytest

import dreamer_tf
from dreamer_tf import Agent, RunError
from tests.deploy.support import SMALL, files_of
from tests.own_envs import Drawn
from tests.support import read_metrics


def make_env(bonus=0):
    return Drawn("Brief", bonus=bonus)


def test_the_public_names():
    assert dreamer_tf.__all__ == ["Agent", "RunError"]
    members = [name for name in dir(Agent) if not name.startswith("_")]
    assert members == ["evaluate", "export", "load", "logdir", "save", "train"]


@pytest.mark.slow
def test_two_agents_in_one_process_repeat_each_other_and_survive_saving(tmp_path):
    config = SMALL | {"env_kwargs": {"bonus": 100}, "precision": 16}
    first, second = Agent(config, make_env), Agent(config | {"logdir": tmp_path / "run"}, make_env)
    first.train()
    second.train()
    assert keras.config.dtype_policy().name == "float32"
    assert read_metrics(first.logdir) == read_metrics(second.logdir)

    returns = first.evaluate(2, policy="sample")
    assert len(set(returns)) == 2
    assert min(returns) > 280
    first.save(tmp_path / "saved/agent")
    before = files_of(tmp_path)
    loaded = Agent.load(tmp_path / "saved/agent", make_env)
    assert loaded.evaluate(2, policy="sample") == returns
    assert Agent.load(tmp_path / "run", make_env).evaluate(2, policy="sample") == returns

    loaded.train(steps=60)
    assert not np.allclose(loaded.evaluate(2, policy="sample"), returns)
    assert files_of(tmp_path) == before
    scratch = first.logdir
    del first
    assert not scratch.exists()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Agent({"batch_sise": 1}), "batch_size"),
        (lambda: Agent({}, make_env()), "should be a function"),
        (lambda: Agent({}, make_env).train(steps=-1), "steps"),
        (lambda: Agent({}, make_env).evaluate(), "no sound checkpoint"),
        (lambda: Agent({}, make_env).evaluate(policy="greedy"), "policy"),
        (
            lambda: Agent({"logdir": f"{__file__}/run"}, make_env).train(),
            "ot a directory|is a file",
        ),
        (lambda: Agent.load("missing.npz"), "no checkpoint"),
    ],
)
def test_mistakes_raise_the_public_error(call, message):
    with pytest.raises(RunError, match=message):
        call()
