"""Summarises a run for `status`, from its folder alone and without changing it."""

import collections
import datetime
import json
import os
import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dreamer_tf.errors import UsageError
from dreamer_tf.runs import status
from dreamer_tf.runs.console import markdown, rounded
from dreamer_tf.runs.folder import is_locked
from dreamer_tf.runs.migrations import INCIDENT_LOG, version_of
from dreamer_tf.runs.plots import curves, logs
from dreamer_tf.runs.plots.logs import FILES, OFFICIAL_RETURN, UNSCORED, Log
from dreamer_tf.runs.storage import require_version

CONSOLE = "console.txt"  # What a trial of a sweep has printed.
_RUN_FILES = {status.NAME, "settings.json", "params.json", *FILES}  # Each marks a run's folder.
_SCORES = ("test/return", "train/return", "coverage", "average_utility")
# The others are, or belong to, one mean. So are these, in a line that counts its `train/episodes`.
_SINGLE_EPISODES = ("train/return", OFFICIAL_RETURN)
_EPISODES = 10  # Training episodes in a mean.
_RECENT = 5  # Scores in the recent mean, and incidents that are listed.
_QUIET_SECONDS = 120


def announce(folder: Path) -> None:
    """Makes a trial that has not begun show in `status`."""
    if not folder.exists():
        folder.mkdir(parents=True)
        (folder / CONSOLE).touch()


def _is_announced(folder: Path) -> bool:
    return os.listdir(folder) == [CONSOLE] and not (folder / CONSOLE).stat().st_size


def runs_below(top: Path) -> list[Path]:
    """Lists `top` if it is a run's folder, or else the runs within it."""
    if not top.is_dir():
        raise UsageError(f"There is no folder {top}.")
    found = []
    for folder, children, files in os.walk(top):
        if _RUN_FILES & set(files) or _is_announced(Path(folder)):
            found.append(Path(folder))
            children.clear()
        # Ray keeps its own copies of an experiment's rows.
        skipped = "tune" if "experiment.json" in files else None
        children[:] = sorted(name for name in children if name != skipped)
    if not found:
        raise UsageError(f"{top} holds no run.")
    return found


def summary(folder: Path) -> dict[str, Any]:
    """Describes a run in JSON values. What only a missing `status.json` could tell is None."""
    stored, is_live = status.read(folder), is_locked(folder)
    known = stored or status.Status()
    by_label = dict(_logs(folder))
    scores = {label + name: x for label, log in by_label.items() for name, x in _scores(log)}
    state: str = known.outcome if stored else "not running"
    if state == "running" and not is_live:
        state = "killed"
    elif is_live and state != "finished":
        state = "running"
    elif _is_announced(folder):
        state = "not begun"
    speed = known.steps_per_second if state == "running" else None
    findings: dict[bool, list[dict[str, Any]]] = {True: [], False: []}
    for name, finding in known.findings.items():
        facts = finding.model_dump()
        findings[facts.pop("is_present")].append({"name": name, **facts})
    return {
        "run": str(folder),
        "state": state,
        "cause": known.cause if state == "stopped" else None,
        "step": stored.step if stored else max((s["step"] for s in scores.values()), default=None),
        "total_steps": stored and stored.total,
        "seconds_left": max(0, known.total - known.step) / speed if speed else None,
        "seconds_since_update": stored and max(0, time.time() - stored.written),
        "scores": scores,
        "unscored": {
            label + score: int(count)
            for label, log in by_label.items()
            for score, name in UNSCORED.items()
            if (count := log.total(name))
        },
        "counts": known.counts,
        "last_env_fault": known.last_env_fault,
        "incidents": list(_incidents(folder)),
        "remedies": known.remedies,
        "findings": findings[True],
        "past_findings": findings[False],
    }


def in_words(run: Mapping[str, Any]) -> str:
    lines = [f"{run['run']}: {_progress(run)}"]
    if run["cause"]:
        lines.append(f"Cause: {run['cause']}")
    for name, score in run["scores"].items():
        count = score["episodes"]
        means = f" (means of {count} episode{'s' * (count > 1)})" if count else ""
        lines.append(
            f"{name}{means}: {score['last']:.4g} at step {score['step']}; recent mean "
            f"{score['recent_mean']:.4g}, best {score['best']:.4g}, first {score['first']:.4g}."
        )
    if not run["scores"]:
        lines.append("No score has been logged yet.")
    lines += _unscored(run)
    if faults := run["counts"].get("env_faults"):
        lines.append(f"Faults of the environment: {faults}. The latest: {run['last_env_fault']}")
    actions = collections.Counter(incident.get("action") for incident in run["incidents"])
    totals = ", ".join(f"{count} {action}" for action, count in actions.items())
    lines.append(f"Incidents: {totals or 'none'}.")
    lines += [
        "  Step {}: {} in {}; {}.".format(*map(each.get, ("step", "kind", "culprit", "action")))
        for each in run["incidents"][-_RECENT:]
    ]
    lines.append(f"Remedies: {'; '.join(run['remedies']) or 'none'}.")
    nothing = "not recorded" if run["total_steps"] is None else "none"
    lines.append(f"Findings: {len(run['findings']) or nothing}.")
    for finding in run["findings"]:
        words = f"{finding['name']}, since step {finding['step']}. {finding['evidence']}"
        lines.append(textwrap.indent(f"{words}\n  Try: {finding['advice']}", "  "))
    if past := run["past_findings"]:
        lines.append(f"No longer found: {', '.join(finding['name'] for finding in past)}.")
    return "\n".join(lines)


def as_table(runs: Sequence[Mapping[str, Any]], top: Path) -> str:
    """Formats a row for each run, with the first of its scores."""
    rows = [("run", "state", "findings", "step", "last", "best", "incidents", "remedies")]
    causes = []
    for run in runs:
        name, score = os.path.relpath(run["run"], top), next(iter(run["scores"].values()), None)
        steps = " of ".join(
            str(run[key]) for key in ("step", "total_steps") if run[key] is not None
        )
        findings = ", ".join(finding["name"] for finding in run["findings"])
        last, best = (rounded(score[key]) if score else "-" for key in ("last", "best"))
        incidents, remedies = (str(len(run[key])) for key in ("incidents", "remedies"))
        rows.append(
            (name, run["state"], findings or "-", steps or "-", last, best, incidents, remedies)
        )
        causes += [f"{name}: {run['cause'].splitlines()[0]}"] if run["cause"] else []
        causes += [f"{name}: {line}" for line in _unscored(run)]
    return "\n".join([markdown(rows, words=3), *causes, "For more on one, give its own folder."])


def _unscored(run: Mapping[str, Any]) -> list[str]:
    counts = ", ".join(f"{count} left out of {name}" for name, count in run["unscored"].items())
    return [f"Episodes with no score, since a value was not finite: {counts}."] if counts else []


def _progress(run: Mapping[str, Any]) -> str:
    words = run["state"].replace("killed", "killed or crashed")
    if run["step"] is not None:
        words += f" at step {run['step']}"
    if total := run["total_steps"]:
        words += f" of {total} ({min(run['step'] / total, 1):.0%})"
    if run["seconds_left"] is not None:
        words += f", about {datetime.timedelta(seconds=round(run['seconds_left']))} left"
    if run["state"] == "running" and (quiet := run["seconds_since_update"] or 0) > _QUIET_SECONDS:
        words += f". It has not reported for {datetime.timedelta(seconds=round(quiet))}"
    return f"{words}."


def _owners(folder: Path) -> Iterator[tuple[str, Path]]:
    """Yields the run's folder and those in it, which may each be of one learner, with a label."""
    yield "", folder
    yield from ((f"{child.name}: ", child) for child in sorted(folder.iterdir()) if child.is_dir())


def _logs(folder: Path) -> Iterator[tuple[str, Log]]:
    for label, owner in _owners(folder):
        for path in [owner / name for name in FILES if (owner / name).is_file()][:1]:
            yield label, Log(path, [*_SCORES, *UNSCORED.values()])


def _scores(log: Log) -> Iterator[tuple[str, dict[str, Any]]]:
    """Summarises the means of evaluations, and running means of single training episodes."""
    step = logs.AFTER_WARM_UP if logs.AFTER_WARM_UP in log.columns else "step"
    for name in dict.fromkeys(map(log.column, _SCORES)):
        if curve := log.curve(step, name):
            is_single = name in _SINGLE_EPISODES and "train/episodes" not in log.columns
            xs, ys, *_ = curve if is_single else curves.binned([curve], 0)[0]
            width = min(_EPISODES, len(ys)) if is_single else 1
            means = np.lib.stride_tricks.sliding_window_view(ys, width).mean(axis=1)
            values = {
                "step": int(xs[-1]),
                "last": float(means[-1]),
                "recent_mean": float(ys[-_RECENT * width :].mean()),
                "best": float(means.max()),
                "first": float(means[0]),
                "episodes": width if is_single else None,
            }
            yield name, values


def _incidents(folder: Path) -> Iterator[dict[str, Any]]:
    for _, owner in _owners(folder):
        if (path := owner / "incidents/log.jsonl").is_file():
            for row in logs.json_rows(path):
                require_version(path, row.pop("version", 1), version_of(INCIDENT_LOG))
                yield row


def as_json(runs: list[dict[str, Any]]) -> str:
    """Formats one run by itself, or several under `runs`, with all their `findings` beside."""
    findings = [{"run": run["run"], **finding} for run in runs for finding in run["findings"]]
    return json.dumps({"runs": runs, "findings": findings} if runs[1:] else runs[0], indent=1)
