"""The rule for stopping, which every system has from the driver."""

import signal

import pytest

from dreamer_tf import signals
from dreamer_tf.engine import driver
from dreamer_tf.engine.device import Workload
from dreamer_tf.engine.session import Session
from dreamer_tf.errors import Interrupted, RunError
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder


class Counting:
    """Collects three steps, with two updates after each. `events` maps a moment to a deed."""

    may_write = False  # No status.json.

    def __init__(self, **events):
        self.step, self.log, self.events = 0, [], events

    @property
    def is_done(self):
        return self.step == 3

    def collect(self):
        self.step += 1
        self.note(f"step{self.step}")

    def due(self):
        for letter in "ab" if self.step else "":
            yield "updating"
            self.note(f"update{self.step}{letter}")

    def save(self, cause):
        self.note("save" if cause is None else f"save_{type(cause).__name__}")

    def note(self, moment):
        self.log.append(moment)
        self.events.get(moment, lambda: None)()


def drive(trainer):
    with signals.deferred() as check_stop:
        driver.Driver(trainer, Console(), check_stop, None).run()


@pytest.mark.parametrize("number", signals.STOP_SIGNALS)
@pytest.mark.parametrize("moment", ["step2", "update2a", "update2b"])
def test_a_signal_saves_at_the_next_safe_point(number, moment):
    trainer = Counting(**{moment: lambda: signal.raise_signal(number)})
    with pytest.raises(Interrupted) as stop:
        drive(trainer)
    assert (trainer.log[-2:], stop.value.exit_code) == ([moment, "save_Interrupted"], 128 + number)


def test_a_signal_during_the_last_job_lets_the_run_end():
    drive(trainer := Counting(update3b=lambda: signal.raise_signal(signal.SIGTERM)))
    assert trainer.log[-1] == "update3b"


@pytest.mark.parametrize("moment", ["step1", "update2b"])
def test_any_exception_saves_and_a_failed_save_does_not_hide_it(moment, capsys):
    trainer = Counting(**{moment: lambda: 1 / 0}, save_ZeroDivisionError=lambda: open("/"))  # noqa: SIM115
    with pytest.raises(ZeroDivisionError):
        drive(trainer)
    assert trainer.log[-2:] == [moment, "save_ZeroDivisionError"]
    assert "No last checkpoint was saved" in capsys.readouterr().err


def test_a_stop_that_could_not_save_says_so():
    stop = {"step1": lambda: signal.raise_signal(signal.SIGTERM)}
    with pytest.raises(Interrupted, match="starts from the one before"):
        drive(Counting(**stop, save_Interrupted=lambda: 1 / 0))


def test_it_saves_every_ten_minutes_also_between_updates(monkeypatch):
    trainer = Counting()
    clock = lambda: 200 * sum(moment != "save" for moment in trainer.log[1:])  # noqa: E731
    monkeypatch.setattr(driver.time, "monotonic", clock)
    drive(trainer)
    before = [trainer.log[index - 1] for index, x in enumerate(trainer.log) if x == "save"]
    assert before == ["step2", "step3"]


def test_lack_of_memory_is_one_line_and_other_errors_pass(tmp_path):
    session = Session(RunFolder(tmp_path), memory_advice="Less")
    with pytest.raises(RunError, match=r"memory.*Less"), session.naming_lack_of_memory():
        bytearray(2**60)
    with pytest.raises(KeyError), session.naming_lack_of_memory():
        raise KeyError


def test_only_small_dense_updates_get_one_thread_for_each_operation():
    sizes = [(256, 256), (512, 256), (8, 8, True)]
    assert [Workload(*size).is_small for size in sizes] == [True, False, False]
