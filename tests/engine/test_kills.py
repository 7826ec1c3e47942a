"""By default, a killed run of softlearning loses only what came after the last save."""

import pytest

from dreamer_tf.engine import driver
from dreamer_tf.runs import checkpoints
from dreamer_tf.runs.console import Console
from softlearning_tf import cli
from softlearning_tf.mlagents import export
from softlearning_tf.mlagents.sac.trainer import SACTrainer
from tests.mlagents.support import command, write_config
from tests.softlearning.support import LOCAL, learnt, train, trials_in

pytestmark = [pytest.mark.slow, pytest.mark.no_xla]


class Kill(BaseException):
    """Like SIGKILL, it lets nothing be saved."""


@pytest.fixture
def kill_at(monkeypatch):
    """Every safe point saves, until the first one at or after that step."""

    def arm(last):
        def progress(_, step, activity):
            if step >= last and driver.SAVE_SECONDS == 0:
                monkeypatch.setattr(driver, "SAVE_SECONDS", 600)
                raise Kill

        monkeypatch.setattr(driver, "SAVE_SECONDS", 0)
        monkeypatch.setattr(Console, "progress", progress)

    return arm


def test_sac_goes_on_bit_for_bit_from_one_of_a_few_extra_checkpoints(tmp_path, kill_at):
    whole = train(tmp_path / "whole")
    kill_at(33)
    with pytest.raises(Kill):
        cli.main([*LOCAL, f"--local-dir={tmp_path / 'parts'}", "--exp-name=job"])
    [trial] = trials_in(tmp_path / "parts")
    assert len(list(trial.glob("checkpoint_*_stop*"))) == 2
    train(tmp_path / "parts", "--exp-name=job", "--restore=auto")
    assert learnt(trial) == learnt(whole)
    assert not [*trial.glob("checkpoint_*_stop*"), *trial.glob("replay")]


@pytest.mark.eager
def test_a_finished_trial_without_its_chunks_says_that_it_has_no_pool(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(driver, "SAVE_SECONDS", 0)
    trial = train(tmp_path, "--total-steps=20", "--checkpoint-frequency=1")
    train(tmp_path, "--total-steps=21", f"--restore={trial / 'checkpoint_1'}")
    out, err = capsys.readouterr()
    assert ("has no replay pool" in out, "missing" in err) == (True, False)


@pytest.mark.parametrize("damaged", [False, True])
@pytest.mark.eager
def test_mlagents_resumes_with_its_replay(damaged, tmp_path, kill_at, monkeypatch):
    monkeypatch.setattr(export, "has_onnx", lambda: False)
    flags = [write_config(tmp_path, ["Pole"]), "--task=gym_CartPole-v1", "--seed=0"]
    kill_at(50)
    with pytest.raises(Kill):
        command(tmp_path, *flags)
    folder, sizes, start = tmp_path / "ppo/Pole", [], SACTrainer.start
    step = checkpoints.read(folder / "checkpoint.npz")["counters"]["step"]
    assert 50 - 7 <= step < 50  # Experience comes in parts of seven steps.
    assert not list(folder.glob("Pole-*"))
    before = checkpoints.read(folder / "checkpoint.previous.npz")["counters"]["step"]
    if damaged:
        (folder / "checkpoint.npz").write_bytes(b"")
    monkeypatch.setattr(
        SACTrainer, "start", lambda self: sizes.append(self.pool.size) or start(self)
    )
    assert command(tmp_path, *flags, "--resume") == 0
    assert (sizes, (folder / "replay").exists()) == ([before if damaged else step], False)
