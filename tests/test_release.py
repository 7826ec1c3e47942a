"""The two promises: public names and flags stay, and stored runs open.

`python -m tests.test_release` prints the present surface. Only additions may go into its file.
"""

import contextlib
import inspect
import io
import json
import re
import shutil

import numpy as np
import pytest
import tensorflow as tf

import dreamer_tf
import softlearning_tf
from dreamer_tf import cli as dreamer
from dreamer_tf.runs import checkpoints
from dreamer_tf.settings import presets
from softlearning_tf import cli as softlearning
from softlearning_tf.algorithms.config import Variant
from softlearning_tf.exploration.buffer import Buffer
from softlearning_tf.exploration.config import CAR
from softlearning_tf.mlagents import demos
from softlearning_tf.mlagents.config import Document
from tests.support import ROOT

STORED = ROOT / "tests/data/release"
HELPS = {
    dreamer: ["", "--agent=v3", "evaluate", "export", "sweep", "plot"],
    softlearning: ["run_example_local", "simulate_policy", "max", "mlagents", "evaluate", "export"],
}


def flags_of(program, words):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        assert program.main([*words.split(), "--help"]) == 0
    return re.findall(r"^  (?:-\w(?: \S+)?, ?)?--(?:\[no\])?([\w-]+)", text.getvalue(), re.M)


def signatures(package):
    for name in package.__all__:
        thing = getattr(package, name)
        members = vars(thing).items() if inspect.isclass(thing) else [("", thing)]
        yield name
        for key, member in members:
            function = getattr(member, "__func__", getattr(member, "fget", member))
            if inspect.isfunction(function) and (key == "__init__" or not key.startswith("_")):
                signature = inspect.signature(function)
                plain = [
                    p.replace(annotation=p.empty)
                    for p in signature.parameters.values()
                    if p.name[0] != "_"
                ]
                yield f"{name}.{key}".rstrip(".") + str(inspect.Signature(plain))


def keys_of(model):
    schema = model.model_json_schema()
    return {
        key for part in (schema, *schema["$defs"].values()) for key in part.get("properties", ())
    }


def surface():
    names = {
        "dreamer_tf": signatures(dreamer_tf),
        "softlearning_tf": signatures(softlearning_tf),
        "dreamer commands": dreamer._COMMANDS,
        "softlearning commands": softlearning._COMMANDS,
        "variant keys": keys_of(Variant),
        "mlagents keys": keys_of(Document),
        **{f"{agent} presets": presets.names(agent) for agent in ("v1", "v3", "max")},
    }
    for program, commands in HELPS.items():
        title = program.__name__.partition("_")[0]
        names |= {f"{title} {words} flags": flags_of(program, words) for words in commands}
    return {" ".join(title.split()): sorted(set(listed)) for title, listed in names.items()}


def test_the_public_surface_is_the_pinned_one():
    assert surface() == json.loads((STORED.parent / "surface.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "program", "resume", "sign", "score"),
    [
        ("v1", dreamer, "--logdir v1", "Load checkpoint after", "9.0"),
        ("v3", dreamer, "--logdir v3", "Load checkpoint after", "10.3"),
        ("max", softlearning, "max --logdir max", "from step 40", "0.0"),
        (
            "mlagents",
            softlearning,
            "mlagents --results-dir . --run-id mlagents --resume",
            "from step 67",
            "8.7",
        ),
    ],
)
def test_a_stored_run_resumes_and_scores_as_it_did(
    name, program, resume, sign, score, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / name, name)
    policy = ["--policy=deterministic"] * (program is dreamer)
    assert program.main(["evaluate", name, "--episodes=3", *policy]) == 0
    assert f"Mean return {score}," in capsys.readouterr().out
    assert program.main(resume.split()) == 0
    shown = capsys.readouterr()
    assert (sign in shown.out, "fills anew" in shown.out, shown.err) == (True, False, "")
    if name == "v1":
        old, new = (tf.saved_model.load(str(root / "v1/export")) for root in (STORED, tmp_path))
        states = [
            model.serving_default(tf.ones([1, 4]), model.initial_state(1))["state"]
            for model in (old, new)
        ]
        assert np.allclose(*states, atol=1e-6)


@pytest.mark.slow
def test_a_stored_trial_goes_on_and_scores_as_it_did(tmp_path, capsys):
    shutil.copytree(STORED / "sac", tmp_path / "sac")
    [trial] = tmp_path.glob("sac/gym/*/*/*/trial*")
    assert softlearning.main(["evaluate", "--logdir", str(trial), "--episodes=1"]) == 0
    assert "Mean return -57.1," in capsys.readouterr().out
    variant = json.loads((trial / "params.json").read_text())
    with contextlib.chdir(tmp_path):
        runner = softlearning_tf.ExperimentRunner(variant)
        runner.load_checkpoint(trial / "checkpoint_1")
        runner.cleanup()
    assert (runner._trainer.pool.size, runner._trainer.counters.steps) == (30, 20)


def test_a_stored_incident_demo_and_buffer_open(tmp_path, capsys):
    assert softlearning.main(["diagnose", str(STORED / "incident")]) == 0
    assert "Reproduced: the output of ensemble is not finite" in capsys.readouterr().out
    assert len(list(demos.read(STORED / "pole.demo").transitions("realigned"))) == 10
    buffer = Buffer.load(STORED / "max/40.buffer", {"env_name": CAR, "squash_actions": False})
    assert buffer.size == 40
    for path in STORED.glob("**/healthy/*.npz"):
        assert checkpoints.read(path)["learner"]["updates"] == 0


@pytest.mark.parametrize(
    ("program", "words", "message"),
    [
        (dreamer, "evaluate max", "holds a run of max"),
        (dreamer, "--logdir mlagents", "holds a run of mlagents"),
        (softlearning, "export v3", "Use `dreamer export`"),
        (softlearning, "max with exploit --logdir v1", "holds a run of v1"),
        (softlearning, "evaluate", "Name one run folder"),
    ],
)
def test_a_command_refuses_another_systems_run(
    program, words, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "runs"))
    assert program.main(words.split()) == 2
    assert message in capsys.readouterr().err


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
