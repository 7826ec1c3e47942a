"""Runs a learner's updates, and handles faults: skip, roll back, apply a remedy, or stop."""

import contextlib
import dataclasses
import math
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf.errors import NumericalFault, Unrecoverable
from dreamer_tf.events import Fault
from dreamer_tf.guard.config import FlagNamer, GuardConfig, GuardContext, as_flag
from dreamer_tf.guard.diagnose import advice, incidents
from dreamer_tf.guard.diagnose.diagnosis import Rerun, RootCause, diagnose
from dreamer_tf.guard.monitor.checkup import Checkup
from dreamer_tf.guard.monitor.health import Health, Levels
from dreamer_tf.guard.recover.remedies import Remedies, Remedy
from dreamer_tf.guard.recover.snapshots import Snapshots
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.guard.update.loops import Arrays, Source
from dreamer_tf.guard.update.program import Program, Refused
from dreamer_tf.guard.update.signs import POLICY_CHANGE
from dreamer_tf.symptoms import Symptoms

_SKIP_WINDOW = 1000  # Updates.
_REFILL = 20  # Snapshot intervals of clean updates, after which the rollbacks are restored.


@dataclasses.dataclass
class _Ledger:
    """The counts of skips, rollbacks and clean updates, which a checkpoint holds."""

    skips: int = 0
    rollbacks: int = 0
    rollbacks_spent: int = 0  # Since the last refill.
    rolled_back_to: int = -1
    last_cure: str | None = None  # The kind of remedy that fits the last rollback's fault.
    skips_in_a_row: int = 0
    recent_skips: list[int] = dataclasses.field(default_factory=list)  # Their updates.
    clean_updates: int = 0  # Single skips do not reset it, or they could prevent all snapshots.
    candidate_levels: Levels | None = None


class Guard:
    """Runs a learner's updates, with snapshots and checkups, and recovers from refused ones.

    Attributes:
        listener: Is called with each fault, once it has been handled.
        before_remedy: Blocks until every policy may be compiled again, as a remedy requires.
    """

    def __init__(self, learner: Learner, config: GuardConfig, context: GuardContext) -> None:
        self.learner, self._config, self._context = learner, config, context
        self.health = Health([optimizer.name for optimizer in learner.agent.optimizers], config)
        self._on = config.check_numerics != "off"
        self._snapshots = Snapshots(context.snapshots, max(1, config.max_rollbacks), context.warn)
        self.remedies = Remedies(learner, context.flag_name)
        self.checkup = Checkup(learner, context.flag_name)
        self.listener: Callable[[Fault], None] = lambda _: None
        self.before_remedy: Callable[[], None] = lambda: None
        self._ledger = _Ledger()
        self._metrics: Mapping[str, Any] = {}
        self._last_headline = ""  # A skip that repeats it gets one line, and no folder.

    @property
    def faults(self) -> int:
        return self._ledger.skips + self._ledger.rollbacks

    @property
    def rollbacks(self) -> int:
        return self._ledger.rollbacks

    def start(self) -> None:
        """Takes the first snapshot, once the learner has the state to start or resume from."""
        if self._on:
            self._snapshots.start(self.learner.state(), self.health.levels)

    def restart(self, seed: int, weights: Arrays) -> None:
        """Restarts the learner and clears its history, except for the count of rollbacks."""
        self.learner.restart(seed, weights)
        self.health = Health(self.health.optimizers, self._config)
        ledger = self._ledger
        ledger.skips_in_a_row, ledger.recent_skips, ledger.candidate_levels = 0, [], None
        self.start()

    def update(self, batch: Arrays, step: int, rewards: np.ndarray) -> dict[str, Any]:
        """Trains on one batch. Returns its metrics, or none if it was refused.

        Args:
            rewards: The batch's rewards, on which the healthy size of a gradient depends.
        """
        return self.update_all([batch], step, [rewards])[0]

    def update_all(
        self, batches: Sequence[Arrays], step: int, rewards: Sequence[np.ndarray]
    ) -> list[dict[str, Any]]:
        """Trains on up to `learner.most_together` batches in one call, and returns their metrics.

        It stops at a refusal or a rollback. The later batches get no metrics, and are not counted.
        """
        results = self.learner.update_all(batches, self.health.limits() if self._on else None)
        judged, faults = [], self.faults
        for batch, its_rewards in zip(batches, rewards, strict=True):
            judged.append(metrics := self._judge(results.__next__, step, its_rewards))
            if metrics and self._on and self._context.snapshots:  # Not for short-lived learners.
                largest, change = self.health.largest_reward, metrics.get("approx_kl", 0)
                collapse = self.checkup.after_update(batch, largest, change)
                if collapse and self._config.remedies and self._config.max_rollbacks:
                    self._undo_collapse(collapse, batch, step)
            if not metrics or self.faults > faults:
                break
        return judged

    def repeat(self, source: Source, count: int, step: int, rewards: np.ndarray) -> None:
        """Tries `count` updates on batches from `source`, in as few calls as faults allow."""
        while count:
            some, limits = min(count, source.most_updates), self.health.limits()
            results = self.learner.repeat(source, some, limits if self._on else None)
            for _ in range(some):
                count -= 1
                if not self._judge(results.__next__, step, rewards):
                    break

    def _judge(
        self, update: Callable[[], dict[str, Any]], step: int, rewards: np.ndarray
    ) -> dict[str, Any]:
        learner, ledger = self.learner, self._ledger
        if not self._on:
            return update()
        try:
            self._metrics = metrics = update()
        except Refused as refused:
            self.health.record(learner.updates, learner.norms_and_scales, accepted=False)
            self.recover(refused, step)
            return {}
        self.health.note_rewards(rewards)
        self.health.record(learner.updates, learner.norms_and_scales, accepted=True)
        ledger.skips_in_a_row, self._last_headline = 0, ""
        ledger.clean_updates += 1
        if ledger.clean_updates % self._config.snapshot_every == 0:
            self._take_snapshot()
        return metrics

    def recover(self, refused: Refused, step: int) -> None:
        """Diagnoses a refused update or action, reports it, and skips it or rolls back.

        Raises:
            Unrecoverable: The limits are reached. The learner has its last healthy state.
            NumericalFault: There is no healthy state to return to.
        """
        learner, flag_name = self.learner, self._context.flag_name
        if not self._on:
            raise NumericalFault(
                f"Stopped at step {step}. {refused} Without {flag_name('check_numerics')} off, the "
                "run would name the cause and recover."
            )
        cause, sizes, healthy_sizes = diagnose(learner, refused, self._snapshots.newest_healthy)
        suggestion = advice.suggestion(cause, bool(learner.scaling_metrics()), flag_name)
        headline = advice.headline(cause)
        replay = {  # What `reproduce` reads, from before the fault is handled.
            "recipe": self._context.recipe,
            "program": refused.program.name,
            "inputs": refused.inputs,
            "learner": learner.state(),
            "remedies": [dataclasses.asdict(remedy) for remedy in self.remedies.in_force],
            "healthy_sizes": healthy_sizes,
            "step": step,
            "headline": headline,
            "advice": refused.advice,
        }
        remedy = self.remedies.propose(suggestion.cure, cause.optimizer, step)
        has_returned = self._ledger.last_cure == suggestion.cure
        action, done = self._intervene(refused, cause, remedy if has_returned else None)
        if action in ("rollback", "remedy"):
            self._ledger.last_cure = suggestion.cure
        facts, message = self._log(headline, step, action, cause.kind, cause.culprit)
        if action == "skip" and headline == self._last_headline:
            message += f" {done}"
        else:
            said = {"headline": headline, "evidence": advice.evidence(cause), "done": done}
            said["advice"] = refused.advice or suggestion.text
            message += self._write_incident(dataclasses.asdict(cause) | facts | said, sizes, replay)
        self._last_headline = headline
        self.listener(Fault(step, action, message))
        if action == "stop":
            raise Unrecoverable(message)
        if action == "abandon":
            raise NumericalFault(message)
        self._context.warn(message)

    def end_streak(self) -> None:
        """Resets the count of skips in a row, as an accepted update does."""
        self._ledger.skips_in_a_row = 0

    def counts(self) -> dict[str, int]:
        """Counts the overflows, skips, rollbacks and remedies so far."""
        scales = (optimizer.loss_scale for optimizer in self.learner.agent.optimizers)
        return {
            "overflows": sum(int(scale.overflows.numpy()) for scale in scales),
            "skips": self._ledger.skips,
            "rollbacks": self._ledger.rollbacks,
            "remedies": len(self.remedies.history),
        }

    def state(self) -> dict[str, Any]:
        return {
            "ledger": dataclasses.asdict(self._ledger),
            "health": self.health.state(),
            "remedies": [dataclasses.asdict(remedy) for remedy in self.remedies.history],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._ledger = _Ledger(**state["ledger"])
        self.health.restore(state["health"])
        self.remedies.restore(state["remedies"], self._config.remedies)
        for remedy in self.remedies.history:
            fate = "still holds" if remedy in self.remedies.in_force else "no longer holds"
            self._context.warn(f"An earlier remedy {fate}: {remedy}.")

    def _take_snapshot(self) -> None:
        ledger, interval = self._ledger, self._config.snapshot_every
        levels, before = self.health.medians(interval), ledger.candidate_levels
        if before is not None and self.health.is_steady(before, levels):
            self._snapshots.promote()
            self.health.levels = before
        self._snapshots.propose(self.learner.state(), levels)
        ledger.candidate_levels = levels
        if ledger.clean_updates >= _REFILL * interval:
            ledger.rollbacks_spent = 0

    def _undo_collapse(self, collapse: Symptoms, batch: Arrays, step: int) -> None:
        """Rolls back and lowers unusually high rates, if a recent snapshot lacks the symptom.

        A rate far too high often wrecks the networks at once, with every number finite.
        """
        learner, remedy = self.learner, self.remedies.for_high_rates(step)
        if not (remedy and (healthy := self._snapshots.newest_healthy())):
            return
        with learner.rolled_back_to(healthy["learner"]):
            # Those weights did not collect the batch, so their distance from it is no symptom.
            before = self.checkup.collapse(learner.examine(batch) | {POLICY_CHANGE: 0})
        for name, symptom in collapse.items():
            if symptom and name not in before:
                _, done = self._roll_back(remedy, reason="A learning rate is unusually high")
                # It gets no folder, since it has no refused update to replay.
                _, opening = self._log("learning has collapsed", step, "remedy", "collapse", name)
                message = f"{opening}\n  Found: {symptom.evidence}\n  Done: {done}"
                self._context.warn(message)
                return self.listener(Fault(step, "remedy", message))

    def _log(
        self, headline: str, step: int, action: str, kind: str, culprit: str
    ) -> tuple[dict[str, Any], str]:
        """Adds a fault to the log. Returns that entry, and the first sentence of its message."""
        entry = {"step": step, "update": self.learner.updates, "action": action}
        entry |= {"remedy": self.remedies.history[-1].change} if action == "remedy" else {}
        entry |= {"kind": kind, "culprit": culprit}
        with self._if_there_is_room():
            incidents.log(self._context.incidents, entry)
        return entry, f"Fault at step {step}, update {self.learner.updates}: {headline}."

    def _write_incident(
        self, report: dict[str, Any], sizes: Mapping[str, float], replay: Mapping[str, Any]
    ) -> str:
        """Writes a fault's folder, and returns the further lines of its message."""
        context, scalars = self._context, (x for x in self._metrics.items() if not np.ndim(x[1]))
        report |= {
            "last_metrics": {name: float(x) for name, x in scalars if math.isfinite(x)},
            "recipe": context.recipe,
            "sizes": sizes,
            "optimizers": self.health.optimizers,
            "history": list(self.health.history),
        }
        lines = "\n  Found: {evidence}\n  Done: {done}\n  Try: {advice}".format_map(report)
        with self._if_there_is_room():
            if path := incidents.add(context.incidents, self._config.max_incidents, report, replay):
                lines += f"\n  Replay: {context.diagnose} {shlex.quote(str(path))}"
        return lines

    @contextlib.contextmanager
    def _if_there_is_room(self) -> Iterator[None]:
        """Turns a failure to write a record into a warning, so that recovery continues."""
        try:
            yield
        except OSError as error:
            self._context.warn(f"Cannot record the incident: {error}.")

    def _intervene(
        self, refused: Refused, cause: RootCause, remedy: Remedy | None
    ) -> tuple[str, str]:
        """Returns `skip`, `rollback`, `remedy`, `stop` or `abandon`, and a sentence on it."""
        if refused.advice:
            return "abandon", "Stopped, since another try would fail in the same way."
        config, ledger, now = self._config, self._ledger, self.learner.updates
        ledger.recent_skips = [u for u in ledger.recent_skips if now - u < _SKIP_WINDOW]
        # Another batch cannot fix broken weights, or a divergence that has lasted.
        has_lasted = cause.kind == "divergence" and self.health.has_lasted()
        hopeless = cause.kind == "state" or has_lasted
        too_often = len(ledger.recent_skips) + 1 > config.max_skip_rate * _SKIP_WINDOW
        if hopeless or too_often or ledger.skips_in_a_row >= config.max_skips:
            return self._roll_back(remedy if config.remedies and ledger.rollbacks_spent else None)
        if any(now - u < config.snapshot_every for u in ledger.recent_skips):
            self._end_clean_stretch()
        ledger.skips += 1
        ledger.skips_in_a_row += 1
        ledger.recent_skips.append(now)
        what = refused.program.consequence
        return "skip", f"{what} ({ledger.skips_in_a_row} of {config.max_skips} in a row)."

    def _roll_back(
        self, remedy: Remedy | None, reason: str = "The fault had returned"
    ) -> tuple[str, str]:
        """Restores a healthy snapshot. With a remedy, that does not count for `max_rollbacks`."""
        config, ledger = self._config, self._ledger
        self._end_clean_stretch()
        may_roll_back = remedy or ledger.rollbacks_spent < config.max_rollbacks
        if may_roll_back:
            self._snapshots.distrust(ledger.rolled_back_to)
        healthy = self._snapshots.newest_healthy()
        if healthy is None:
            return "abandon", "Stopped, since no healthy snapshot is left."
        self.learner.roll_back(healthy["learner"])
        self.health.start_from(healthy["levels"])
        ledger.skips_in_a_row, ledger.recent_skips = 0, []
        target = healthy["learner"]["updates"]
        if not may_roll_back:
            return "stop", (
                f"Stopped after {ledger.rollbacks_spent} rollbacks "
                f"({self._context.flag_name('max_rollbacks')}). Resuming starts from the healthy "
                f"weights of update {target}."
            )
        ledger.rollbacks += 1
        ledger.rolled_back_to = target
        self.checkup.reset()
        if remedy:
            self.before_remedy()
            self.remedies.apply(remedy)
            return "remedy", (
                f"Rolled back to the weights of update {target}. {reason}, so the "
                f"run goes on with a remedy: {remedy.change}. To keep the settings as given, set "
                f"{self._context.flag_name('remedies')} to False."
            )
        ledger.rollbacks_spent += 1
        return "rollback", (
            f"Rolled back to the weights of update {target}, with new random numbers "
            f"(rollback {ledger.rollbacks_spent} of {config.max_rollbacks})."
        )

    def _end_clean_stretch(self) -> None:
        self._ledger.clean_updates, self._ledger.candidate_levels = 0, None
        self._snapshots.discard_candidate()


def reproduce(
    incident: Mapping[str, Any],
    learner: Learner,
    programs: Sequence[Program] = (),
    flag_name: FlagNamer = as_flag,
) -> str:
    """Replays what `incidents.read` returned on a rebuilt agent, and says what it finds.

    Args:
        programs: Other compiled functions in which the fault may lie, such as policies.
    """
    candidates: list[Program] = [learner, *programs]
    [program] = (each for each in candidates if each.name == incident["program"])
    learner.restore(incident["learner"])
    Remedies(learner, flag_name).restore(incident["remedies"])
    cause = Rerun(learner, program, incident["inputs"]).cause(incident["healthy_sizes"])
    recorded = f"Recorded at step {incident['step']}: {incident['headline']}."
    if cause is None:
        return f"{recorded}\n{advice.NOT_RECURRED}"
    suggestion = advice.suggestion(cause, bool(learner.scaling_metrics()), flag_name)
    return (
        f"{recorded}\nReproduced: {advice.headline(cause)}.\n"
        f"  Found: {advice.evidence(cause)}\n  Try: {incident['advice'] or suggestion.text}"
    )
