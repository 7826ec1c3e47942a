"""A user's encoder, loss, feature extractor and agent."""

import importlib.metadata
import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

from dreamer_tf import Agent, RunError, events, own_code
from dreamer_tf.engine.loop.stored_run import smoke_test
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.numerics import runtime
from tests.api import parts
from tests.deploy.support import SMALL, dreamer
from tests.faults import diagnosed, stored
from tests.own_envs import Drawn
from tests.support import flat, read_metrics
from tests.toy import Aim

pytestmark = pytest.mark.no_xla
MODULE = "tests.api.parts"
OWN = {"task": "py_tests.toy:Aim", "prefill": 20, "steps": 60, "batch_size": 8, "log_every": 20}


def test_a_loop_of_ones_own_trains_every_weight_and_keeps_batch_norm_clean(capsys):
    agent, seen = parts.Cloning(), np.random.default_rng(0).normal(size=(32, 3))
    batch = {"observation": seen, "action": seen.sum(1, keepdims=True)}
    before = [weight.numpy() for weight in agent.net.trainable_weights]
    losses = [agent.learn(batch)["bc"] for _ in range(20)]
    assert losses[-1] < losses[0] / 2
    pairs = zip(agent.net.trainable_weights, before, strict=True)
    assert [(weight.numpy() != old).any() for weight, old in pairs] == [True] * 11
    weights = [weight.tobytes() for weight in agent.net.get_weights()]
    assert agent.learn(batch | {"observation": seen * np.nan}) == {}
    assert [weight.tobytes() for weight in agent.net.get_weights()] == weights
    assert "the batch's observation is not finite" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "precision"), [("v1", "bf16"), ("xqc", "32")])
def test_own_parts_are_seeded_trained_and_blamed(agent, precision):
    runtime.set_precision(precision)
    flags = {"agent": agent, "configs": "debug", "observation": "state", "batch_size": 4}
    if agent == "v1":
        flags |= {"encoder": f"{MODULE}:Encoder", "extra_loss": f"{MODULE}:InverseModel"}
        flags["horizon"] = 2
    else:
        flags |= {"feature_extractor": f"{MODULE}:Encoder", "critics": 1, "mlp_layers": 1}
    (model, batch), twin = smoke_test(flags), smoke_test(flags).agent
    learner = Learner(model, 0)
    before = flat(learner.state()["weights"])
    assert flat(Learner(twin, 0).state()["weights"]) == before
    learner.update(batch)
    own = [name for name in learner.weights if "encoder/" in name or "extra_loss/" in name]
    after = flat(learner.state()["weights"])
    assert len(own) == (9 if agent == "v1" else 21)
    # Batch norm cancels the bias before it, and a target follows only what has moved.
    unchanged = {name.rpartition("/")[2] for name in own if after[f"/{name}"] == before[f"/{name}"]}
    assert unchanged <= {"bias", "beta"}
    learner.weights[own[0]].assign(learner.weights[own[0]] * np.nan)
    state = stored(learner)
    assert diagnosed(learner, batch).culprit == own[0].partition("/")[0]
    assert stored(learner) == state


@pytest.mark.exports
@pytest.mark.slow
@pytest.mark.eager
def test_parts_that_no_module_holds_are_saved_resumed_and_exported(tmp_path):
    own = {"encoder": lambda: parts.Encoder(), "extra_loss": parts.InverseModel}
    small = {k: v for k, v in SMALL.items() if k not in ("train_every", "actor_lr", "cnn_depth")}
    config = small | {
        "agent": "v3",
        "envs": 1,
        "train_ratio": 0.5,
        "batch_size": 2,
        "batch_length": 4,
        "log_images": False,
    }
    agent = Agent(config | own | {"logdir": tmp_path / "run"}, lambda: Drawn("Arm"))
    history = agent.train(callbacks=lambda event: not isinstance(event, events.Update))
    assert any("extra_loss" in line for line in history + agent.train())
    seen = Drawn("Arm").reset()[0]
    model = tf.saved_model.load(str(tmp_path / "run/export"))
    served = model.serving_default(seen["eye"][None], seen["joints"][None], model.initial_state(1))
    with pytest.raises(RunError, match=r"Give it to dreamer_tf\.Agent again"):
        Agent.load(agent.logdir).predict(seen, None)
    loaded = Agent.load(agent.logdir, lambda: Drawn("Arm"), config={"encoder": parts.Encoder})
    np.testing.assert_allclose(
        loaded.predict(seen, None, None, True)[0], served["env_action"][0], 1e-5
    )
    loaded.train(40)
    assert flat(dict(enumerate(loaded.models["encoder"].get_weights()))) == flat(
        dict(enumerate(agent.models["encoder"].get_weights()))
    )


@pytest.mark.exports
@pytest.mark.slow
def test_an_own_agent_has_the_commands_and_runs_only_when_named(tmp_path, monkeypatch, capsys):
    run, name = tmp_path / "run", f"{MODULE}:Cloning"
    assert dreamer(logdir=run, agent=name, **OWN) == 0
    assert dreamer(logdir=run, steps=80, agent_kwargs={"rate": 1e30}, max_rollbacks=0) == 3
    assert "learning rate of policy" in capsys.readouterr().err
    assert dreamer(logdir=run, agent_kwargs={"rate": 1e-3}) == 0
    assert "bc" in {key for line in read_metrics(run) for key in line}
    assert json.loads((run / "export/policy.json").read_text())["agent"] == name
    incident = min(run.glob("incidents/0*"))
    assert dreamer("status", run) == 0

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    commands = [["--logdir", run], ["evaluate", run], ["export", run], ["diagnose", incident]]
    with monkeypatch.context() as patch:
        patch.setattr(own_code, "load", lambda *_: pytest.fail("It has run the code."))
        for words in commands:
            assert dreamer(*words) == 2
            assert f'code that you have not named: agent="{name}"' in capsys.readouterr().err
        with pytest.raises(RunError, match="have not named"):
            Agent.load(shutil.copy(run / "checkpoints/best.npz", tmp_path))
    assert [dreamer(*words, "--allow_code") for words in commands[1::2]] == [0, 0]
    assert "Reproduced" in capsys.readouterr().out


@pytest.mark.parametrize("setting", ["encoder", "extra_loss", "feature_extractor"])
def test_a_part_that_only_a_stored_run_names_is_refused(setting, tmp_path, capsys):
    agent = "sac" if setting == "feature_extractor" else "v1"
    settings = {"agent": agent, setting: "os:abort"}
    (tmp_path / "settings.json").write_text(json.dumps({"version": 1, "settings": settings}))
    assert dreamer(logdir=tmp_path) == 2
    assert f'{setting}="os:abort"' in capsys.readouterr().err


def test_an_entry_point_names_an_agent(tmp_path, monkeypatch):
    (package := tmp_path / "cloning-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: cloning\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[dreamer_tf.agents]\nbc = {MODULE}:Cloning\n")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.metadata.MetadataPathFinder().invalidate_caches()
    agent = Agent({"agent": "bc", "prefill": 20, "eval_episodes": 0}, Aim)
    agent.train(20)
    assert isinstance(agent.models["policy"].layer, parts.Net)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"agent": f"{MODULE}:Clonin"}, "no class or function Clonin. Did you mean Cloning?"),
        ({"agent": "absent:Agent"}, "Cannot import absent"),
        ({"agent": f"{MODULE}:Net"}, "should be a subclass of dreamer_tf.Algorithm"),
        ({"agent": f"{MODULE}:Forgetful"}, "Forgetful.targets would not be saved"),
        ({"agent": f"{MODULE}:Bare"}, "Bare.gain would not be saved. Make it a layer's weight"),
        ({"agent": "sac", "feature_extractor": "os:getenv"}, "cannot be called with ()"),
        ({"agent": f"{MODULE}:Flat"}, "actions should be a tensor of the shape [1, 1]"),
        ({"agent": f"{MODULE}:Cloning", "agent_kwargs": {"lr": 1}}, "keyword argument 'lr'"),
        ({"agent": "sac", "feature_extractor": "builtins:dict"}, "should return a Keras model"),
        ({"agent": "sac", "encoder": "a:b"}, "--encoder is a flag of --agent v1"),
    ],
    ids=range(10),
)
def test_mistakes_get_one_line(flags, message, tmp_path, capsys):
    assert dreamer(logdir=tmp_path, **OWN | flags) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
