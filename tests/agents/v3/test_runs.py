"""`--agent v3` through the commands."""

import json
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from dreamer_tf import cli
from dreamer_tf.agents.dreamer.v3.agent import DreamerV3
from dreamer_tf.agents.dreamer.v3.replay import StreamReplay
from dreamer_tf.envs.spec import ObservationSpec
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.update.program import Probe
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.settings import presets
from tests.deploy.support import dreamer, driven, logged_actions, newest, updates_of
from tests.own_envs import pixels
from tests.support import read_metrics

pytestmark = pytest.mark.eager

SMALL = {
    "agent": "v3", "configs": "debug", "steps": 40, "envs": 2, "batch_size": 2, "batch_length": 4,
    "horizon": 2, "train_ratio": 1, "eval_every": 20, "log_every": 10,
    "warmup": 0, "model_lr": 0.01,
}  # fmt: skip


def train(logdir, kind, **flags):
    return dreamer(logdir=logdir, task=f"gym_tests.own_envs:{kind}-v0", **SMALL | flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flags", "resized"),
    [
        ("Keys", {"precision": "bf16", "prefill": 5}, False),
        ("Camera", {"precision": 16, "log_images": False}, True),
        ("Tall", {}, False),
    ],
)
def test_train_resume_evaluate_and_export(kind, flags, resized, tmp_path, capsys):
    logdir = tmp_path / "run"
    assert train(logdir, kind, batch_length=2, train_ratio=0.2, horizon=1, **flags) == 0
    out = capsys.readouterr().out
    assert ("resized to 64×64" in out, "Training for" in out) == (resized, False)
    first = updates_of(logdir)
    assert any(line.get("repval_loss") for line in read_metrics(logdir))
    assert dreamer(logdir=logdir, steps=80, log_images=False) == 0
    assert updates_of(logdir) > first > 0

    log = tmp_path / "evaluated"
    options = {"episodes": 1, "policy": "deterministic", "eval_env_kwargs": {"log": str(log)}}
    assert dreamer("evaluate", logdir=logdir, **options) == 0
    assert dreamer("export", logdir=logdir) == 0
    actual = driven(logdir / "export", kind, tmp_path / "driven")
    np.testing.assert_allclose(actual, logged_actions(log), atol=1e-5)
    assert json.loads((logdir / "export/policy.json").read_text())["agent"] == "v3"


@pytest.mark.slow
def test_a_seed_repeats_through_a_fault_that_can_be_replayed(tmp_path, monkeypatch, capsys):
    def sample(self, rng):
        batch = real(self, rng)
        self.calls = getattr(self, "calls", 0) + 1
        batch["reward"][0, 0] += np.inf if self.calls == 2 else 0
        return batch

    real = StreamReplay.sample
    monkeypatch.setattr(StreamReplay, "sample", sample)
    with monkeypatch.context() as patch:  # The runs skip their own diagnoses, which are slow.
        patch.setattr(Probe, "__call__", mock.Mock(side_effect=MemoryError))
        for name in "ab":
            assert train(tmp_path / name, "Brief", steps=36, horizon=1) == 0
    metrics = read_metrics(tmp_path / "a")
    assert metrics == read_metrics(tmp_path / "b")
    assert max(line.get("skips", 0) for line in metrics) == 1
    capsys.readouterr()
    assert dreamer("diagnose", next(tmp_path.glob("a/incidents/0*"))) == 0
    assert "the batch's reward is not finite" in capsys.readouterr().out


@pytest.mark.parametrize("preset", presets.names("v3"))
def test_presets_are_valid_and_sizes_follow_the_table(preset):
    config = cli.read_config(["--agent", "v3", "--configs", preset])
    if preset not in ("debug", "cpu", "cpu_gym"):
        assert config.deter_size == 8 * config.num_units == 128 * config.classes
        assert (config.hidden_size, config.cnn_depth) == (config.num_units, config.classes)
    widths = {"1m": 64, "12m": 256, "25m": 384, "50m": 512, "100m": 768, "200m": 1024, "400m": 1536}
    if preset.startswith("size"):
        assert config.num_units == widths[preset[4:]]


def test_the_official_defaults_and_suites():
    official = """
    batch_size 16 batch_length 64 horizon 15 discount_horizon 333 disclam 0.95 actent 3e-4
    free_nats 1 unimix 0.01 envs 16 train_ratio 32 replay_capacity 5e6 model_lr 4e-5 warmup 1000
    agc 0.3 configs size200m
    """
    words = [word if i % 2 else f"--{word}" for i, word in enumerate(official.split())]
    assert (
        cli.read_config(["--agent=v3", *words]).stored() == cli.read_config(["--agent=v3"]).stored()
    )
    for suite, expected in {
        "dmc_proprio": (1.1e6, 16, 1024, 1, 64),
        "dmc_vision": (1.1e6, 16, 256, 1, 1024),
        "atari100k": (4 * 1.1e5, 1, 256, 4, 1024),
    }.items():
        c = cli.read_config(["--agent=v3", "--configs", suite])
        assert (c.steps, c.envs, c.train_ratio, c.action_repeat, c.num_units) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--agent v3 --pcont", "--pcont is a flag of --agent v1, which v3 does not use"),
        ("--train_ratio 8", "--train_ratio is a flag of --agent v3, which v1 does not use"),
        ("--configs size1m", "for --agent v3, not v1"),
        ("--agent v2", "should be v1, v3, ppo, sac, sql, xqc or <module>"),
        ("--agent v3 --deter_size 100", "multiple of 8"),
        ("--agent v3 --bins 10", "odd"),
        ("--logdir old --agent v1", "made with --agent v3"),
    ],
)
def test_flags_that_cannot_work(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").mkdir()
    RunFolder(tmp_path / "old").save_settings("v3", {"agent": "v3"})
    with pytest.raises(UsageError, match=message):
        cli.read_config(words.split())


def test_the_agent_may_come_from_a_file_or_the_run_and_decides_the_presets(tmp_path, capsys):
    RunFolder(tmp_path).save_settings("v3", {"agent": "v3"})
    (tmp_path / "mine.yaml").write_text("agent: v3")
    for words in ([f"--logdir={tmp_path}"], [f"--configs={tmp_path}/mine.yaml"]):
        assert cli.read_config(["--configs=debug", *words]).bins == 5
    cli.read_config(["--agent=v3", "--help"])
    out = capsys.readouterr().out
    assert ("--discount_horizon" in out, "--expl_amount" in out) == (True, False)


@pytest.mark.parametrize(
    ("given", "expected"),
    [({(96, 48)}, (96, 48)), ({(32, 32)}, None), ({(84, 84)}, None), ({(48, 48), (96, 96)}, None)],
)
def test_images_keep_a_size_that_fits(given, expected):
    sides, notice = cli.read_config(["--agent=v3"]).image_sides(given)
    assert (sides, notice is None) == (expected or (64, 64), bool(expected))


def test_an_image_is_resized_to_unequal_sides():
    raw = np.random.default_rng(0).integers(0, 256, (30, 70), np.uint8)
    prepared = ObservationSpec.from_gym("eye", pixels(30, 70), (48, 96)).prepared(raw[None])[
        0, ..., 0
    ]
    expected = Image.fromarray(raw).resize((96, 48), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(prepared.astype(int), np.asarray(expected), atol=1)


@pytest.mark.slow
def test_updates_are_made_up_after_an_early_kill_and_end_with_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(DreamerV3, "update", lambda *_: {"latents": tf.ones([2, 4, 8 + 2])})
    flags = {"envs": 1, "eval_every": 1000, "eval_episodes": 0, "steps": 36, "train_ratio": 4}
    assert train(tmp_path, "Wide", **flags) == 0
    rows, first, ratio = 36 + 3, 2 * 4 + 4, 4 / (2 * 4)
    assert updates_of(tmp_path) == (rows - first + 1) * ratio

    newest(tmp_path).unlink()  # As if it had been killed, with only the checkpoint of step 0.
    assert updates_of(tmp_path) == 0
    assert train(tmp_path, "Wide", **flags) == 0
    assert updates_of(tmp_path) == (rows - first + 1) * ratio

    assert train(tmp_path, "Wide", **flags | {"steps": 39}) == 0  # The episode runs on to 48.
    assert updates_of(tmp_path) == (rows + 4 - first + 1) * ratio
