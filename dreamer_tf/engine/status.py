"""Keeps a run's `status.json` up to date, and prints each finding once."""

import collections
import contextlib
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.runs import status
from dreamer_tf.runs.console import Console
from dreamer_tf.symptoms import Symptoms

if TYPE_CHECKING:
    from dreamer_tf.engine.trainer import Trainer
    from dreamer_tf.guard.recover.recovery import Guard

_SECONDS, _STEPS = 5, 200  # Whichever passes first brings a look for symptoms.
_SAMPLES = 240  # Of the step. The speed is that over the later half, which leaves out a prefill.


class Overview(NamedTuple):
    """What a trainer knows of its run.

    Attributes:
        total: The step at which it ends.
        guards: By a name that tells them apart, or by "" if there is one.
        symptoms: Those of its environments.
    """

    total: int
    guards: Mapping[str, "Guard"]
    symptoms: Symptoms
    env_faults: int
    last_env_fault: str

    @classmethod
    def of(cls, trainer: "Trainer", is_final: bool) -> "Overview | None":
        if not trainer.may_write:
            return None
        envs = trainer.simulators
        return cls(
            trainer.end,
            trainer.guards,
            envs.symptoms(is_final),
            trainer.env_faults,
            envs.latest_fault,
        )

    @classmethod
    def of_pools(
        cls,
        total: int,
        guards: Mapping[str, "Guard"],
        pools: tuple[EnvironmentPool | None, EnvironmentPool | None],
        env_faults: int,
        is_final: bool,
    ) -> "Overview":
        """`pools` are those for training and for evaluation."""
        latest = next((pool.streaks.latest for pool in pools if pool and pool.streaks.latest), "")
        symptoms = pools[0].constant_check.symptoms(is_final) if pools[0] else {}
        return cls(total, guards, symptoms, env_faults, latest)


class StatusWriter:
    """Writes `status.json`. Findings outlast a resume, until the run has ruled them out.

    Args:
        overview: Takes whether the run has ended. It returns None while nothing may be written.
    """

    def __init__(
        self, folder: Path, overview: Callable[[bool], Overview | None], console: Console
    ) -> None:
        self._folder, self._overview, self._console = folder, overview, console
        self._status: status.Status | None = None
        self._samples = collections.deque[tuple[float, int]](maxlen=_SAMPLES)
        self._next_time, self._next_step = 0.0, 0

    def tick(self, step: int) -> None:
        now = time.monotonic()
        if (now >= self._next_time or step >= self._next_step) and self._look(step, False):
            self._next_step = step + _STEPS
            if now >= self._next_time:
                self._next_time = now + _SECONDS
                self._samples.append((now, step))
                self._write()

    def end(self, step: int, cause: Exception | None) -> None:
        if current := self._look(step, is_final=cause is None):
            current.outcome = "stopped" if cause else "finished"
            current.cause = (str(cause) or repr(cause)) if cause else None
            self._write()

    def _look(self, step: int, is_final: bool) -> status.Status | None:
        if not (overview := self._overview(is_final)):
            return None
        current = self._status = self._status or status.read(self._folder) or status.Status()
        current.outcome, current.cause = "running", None
        current.step, current.total = step, overview.total
        current.last_env_fault = overview.last_env_fault or current.last_env_fault
        current.remedies = []
        counts, symptoms = collections.Counter[str](), dict(overview.symptoms)
        for name, guard in overview.guards.items():
            label = f"{name}: " if name else ""
            counts.update(guard.counts())
            current.remedies += [f"{label}{remedy}" for remedy in guard.remedies.history]
            for key, symptom in guard.checkup.symptoms.items():
                labelled = symptom and symptom._replace(evidence=label + symptom.evidence)
                symptoms[key] = symptoms.get(key) or labelled
        current.counts = {**counts, "env_faults": overview.env_faults}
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
        with contextlib.suppress(OSError):  # A full disk is named by the next save.
            status.write(self._folder, self._status)
