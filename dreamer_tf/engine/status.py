"""Keeps a run's `status.json` up to date, and prints each finding once."""

import collections
import contextlib
import time
from pathlib import Path

from dreamer_tf.engine.trainer import Trainer
from dreamer_tf.runs import status
from dreamer_tf.runs.console import Console
from dreamer_tf.symptoms import Symptoms

_SECONDS, _STEPS = 5, 200  # Between two checks for symptoms, whichever passes first.
_SAMPLES = 240  # Of the step count. The speed uses their later half, to leave out the prefill.


class StatusWriter:
    """Writes `status.json`. Findings are kept across a resume, until the run rules them out."""

    def __init__(self, folder: Path, trainer: Trainer, console: Console) -> None:
        self._folder, self._trainer, self._console = folder, trainer, console
        self._status: status.Status | None = None
        self._samples = collections.deque[tuple[float, int]](maxlen=_SAMPLES)
        self._next_time, self._next_step = 0.0, 0

    def tick(self) -> None:
        now, step = time.monotonic(), self._trainer.step
        if (now >= self._next_time or step >= self._next_step) and self._look(is_final=False):
            self._next_step = step + _STEPS
            if now >= self._next_time:
                self._next_time = now + _SECONDS
                self._samples.append((now, step))
                self._write()

    def end(self, cause: Exception | None) -> None:
        if current := self._look(is_final=cause is None):
            current.outcome = "stopped" if cause else "finished"
            current.cause = (str(cause) or repr(cause)) if cause else None
            self._write()

    def _look(self, is_final: bool) -> status.Status | None:
        if not (trainer := self._trainer).may_write:
            return None
        current = self._status = self._status or status.read(self._folder) or status.Status()
        current.outcome, current.cause, current.remedies = "running", None, []
        current.step, current.total = trainer.step, trainer.end
        current.counts = trainer.fault_counts()
        current.last_env_fault = trainer.simulators.latest_fault or current.last_env_fault
        symptoms = dict(trainer.simulators.symptoms(is_final))
        for name, guard in trainer.guards.items():
            label = f"{name}: " if name else ""
            current.remedies += [f"{label}{remedy}" for remedy in guard.remedies.history]
            for key, symptom in guard.checkup.symptoms.items():
                labelled = symptom and symptom._replace(evidence=label + symptom.evidence)
                symptoms[key] = symptoms.get(key) or labelled
        current.reward_has_varied |= symptoms.get("constant_reward", "open") is None
        self._note(
            current, symptoms | ({"constant_reward": None} if current.reward_has_varied else {})
        )
        return current

    def _note(self, current: status.Status, symptoms: Symptoms) -> None:
        for name, symptom in symptoms.items():
            known = current.findings.get(name)
            if symptom:
                step = known.step if known else current.step
                current.findings[name] = status.Finding(**symptom._asdict(), step=step)
                if not known:
                    self._next_time = 0
                    self._console.warn(
                        f"This run may not be learning ({name}). {symptom.evidence}\n"
                        f"  Try: {symptom.advice}"
                    )
            elif known:
                known.is_present = False

    def _write(self) -> None:
        assert self._status
        if len(self._samples) > 1:
            (then, before), (now, step) = (
                self._samples[i] for i in (-len(self._samples) // 2 - 1, -1)
            )
            self._status.steps_per_second = (
                (step - before) / (now - then) if step > before else None
            )
        self._status.written = time.time()
        with contextlib.suppress(OSError):  # The next save reports a full disk.
            status.write(self._folder, self._status)
