"""Failures that a command reports in plain words, each with its exit status."""

import contextlib
import difflib
import errno
import importlib.util
import io
import signal
import sys
from collections.abc import Callable, Iterable, Iterator

# Maps Stable-Baselines3's names of settings to ours. Each agent has only some of them.
_SYNONYMS = {
    "gamma": "discount",
    "learning_rate": "policy_lr Q_lr model_lr actor_lr value_lr lr",
    "buffer_size": "replay_capacity replay_memory",
    "learning_starts": "prefill",
    "total_timesteps": "steps",
    "n_envs": "envs",
    "n_steps": "rollout n_step",
    "n_epochs": "epochs",
    "ent_coef": "entropy_weight target_entropy",
    "vf_coef": "value_weight",
    "max_grad_norm": "grad_clip",
    "train_freq": "updates_per_action train_every train_ratio",
    "gradient_steps": "updates_per_action train_steps train_ratio",
    "net_arch": "num_units mlp_layers",
    "policy_kwargs": "num_units mlp_layers",
    "tensorboard_log": "logdir",
    "eval_freq": "eval_every",
    "n_eval_episodes": "eval_episodes",
    "env": "task",
}


class RunError(Exception):
    """The run cannot go on, for a reason that the message gives in full."""

    exit_code = 1


class UsageError(RunError):
    """A flag, preset or run folder is invalid."""

    exit_code = 2


class NumericalFault(RunError):
    """A NaN or an infinity has appeared where numbers must be finite."""

    exit_code = 3


class Unrecoverable(NumericalFault):
    """Recovery has given up. The learner's state is healthy, and should be saved."""


class SimulatorError(RunError):
    """An environment crashed or stopped answering."""


class Interrupted(RunError):
    """A signal asked the run to stop. The status is the shell's: 128 plus the signal's number."""

    RESUME = "Run the same command to resume."

    def __init__(self, received: signal.Signals, advice: str = RESUME) -> None:
        super().__init__(f"Stopped by {received.name}. {advice}")
        self.received, self.advice = received, advice
        self.exit_code = 128 + received


@contextlib.contextmanager
def as_run_error() -> Iterator[None]:
    """Turns an `OSError` into a `RunError`."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        raise RunError(f"{error}.{' Make room, then resume.' if full else ''}") from error


def exit_status(command: Callable[[], None]) -> int:
    """Runs `command`. A failure that needs no traceback is printed, and decides the status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A user's text must print in any locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with as_run_error():
            command()
        return 0
    except KeyboardInterrupt:  # During start-up, or pressed twice.
        failure: RunError = Interrupted(signal.SIGINT, "Nothing more was saved.")
    except RunError as error:
        failure = error
    print(failure, file=sys.stderr)
    return failure.exit_code


def require_extra(feature: str, extra: str, *modules: str) -> None:
    """Refuses `feature` if one of `modules` is missing, and says how to install their extra."""
    if not all(map(importlib.util.find_spec, modules)):
        raise UsageError(
            f"{feature} needs an extra: pip install '.[{extra}]' in the checkout, or "
            f"'dreamer-tf[{extra}] @ URL' if you installed from a URL or a wheel."
        )


def suggestion(typed: str, known: Iterable[str]) -> str:
    """Returns " Did you mean …?" with the known name nearest to `typed`, or "" if none is near."""
    if typed.lstrip("-") in _SYNONYMS:  # It is not a typo, so a similar name would mislead.
        return synonyms(typed, known)
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(typed.lower(), by_lower_case, n=1, cutoff=0.5)
    return "".join(f" Did you mean {by_lower_case[name]}?" for name in nearest)


def synonyms(typed: str, known: Iterable[str]) -> str:
    """Like `suggestion`, but only for a setting that another library has under the name `typed`."""
    ours = _SYNONYMS.get(typed.lstrip("-"), "").split()
    found = [name for name in known if name.lstrip("-") in ours]
    return f" Did you mean {' or '.join(found)}?" if found else ""
