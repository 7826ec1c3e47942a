"""Runs several jobs, each of which resumes from its own folder when it is called again."""

import dataclasses
import functools
import sys
import traceback
from collections.abc import Callable, Mapping

from dreamer_tf import signals
from dreamer_tf.errors import Interrupted, NumericalFault, RunError, UsageError
from dreamer_tf.runs.console import Console


@dataclasses.dataclass(frozen=True)
class Link:
    """A job's connection to the sweep.

    Attributes:
        report: Takes a line of progress.
        check_stop: Raises `Interrupted` once the sweep has been asked to stop.
        cpus: The number of cores for this job, if it shares the machine.
        share: Those cores as a fraction of the machine's.
    """

    report: Callable[[str], None]
    check_stop: Callable[[], None]
    node_ip: str = "127.0.0.1"
    cpus: int | None = None
    share: float = 1.0


@dataclasses.dataclass(frozen=True)
class Rules:
    """How often a failed job is retried. With `fail_fast`, one failure ends all jobs instead."""

    retries: int
    fail_fast: bool


Job = Callable[[Link], None]

# A second try would meet the same numbers, or the same flags.
NOT_RETRIED = (NumericalFault, UsageError, Interrupted)


def run_in_turn(jobs: Mapping[str, Job], rules: Rules) -> None:
    """Runs the jobs in this process. Raises a lone job's failure, or a summary of several."""
    console, failures = Console(), {}
    report = functools.partial(console.say, stream=sys.stdout)  # A job may redirect its own output.
    with signals.deferred() as check_stop:
        for name, job in jobs.items():
            console.say(f"Trial {name}")
            try:
                _with_retries(job, Link(report, check_stop), rules, console)
            except Exception as error:
                if len(jobs) == 1 or rules.fail_fast or isinstance(error, Interrupted):
                    raise
                failures[name] = as_run_error(error)
                console.warn(f"The trial {name} failed. {failures[name]}")
    raise_summary(failures, len(jobs))


def _with_retries(job: Job, link: Link, rules: Rules, console: Console) -> None:
    retries = 0 if rules.fail_fast else rules.retries
    for attempt in range(1, retries + 1):
        try:
            return job(link)
        except (*NOT_RETRIED, OSError):
            raise
        except Exception as error:
            console.warn(f"Retry {attempt} of {retries}, after: {gist(as_run_error(error))}")
    return job(link)


def as_run_error(error: BaseException) -> RunError:
    if isinstance(error, RunError):
        return error
    return RunError("".join(traceback.format_exception(error)).rstrip())


def gist(error: RunError) -> str:
    """Returns an error's last unindented line, which in a traceback names the exception."""
    return next((line for line in reversed(str(error).splitlines()) if line[:1].strip()), "")


def raise_summary(failures: Mapping[str, RunError], total: int) -> None:
    """Raises a summary of the failures, with the exit status of the first."""
    if failures:
        summary = RunError(f"{len(failures)} of {total} trials failed: {', '.join(failures)}.")
        summary.exit_code = next(iter(failures.values())).exit_code
        raise summary
