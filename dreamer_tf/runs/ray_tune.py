"""Runs the jobs of a sweep on Ray Tune. All nodes must see the sweep's folder."""

import contextlib
import dataclasses
import importlib.util
import logging
import math
import os
import signal
import site
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

from dreamer_tf import signals
from dreamer_tf.errors import Interrupted, RunError, UsageError
from dreamer_tf.runs import storage, sweeps
from dreamer_tf.runs.console import Console

_STOP = ".stop"  # A file that asks the jobs to save and end. It holds the signal's number.
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # The new reporter cannot be silenced.
}
# psutil never kills a process that has only inherited the number of an ended one.
_REAPER = """
import contextlib, psutil, sys
processes = [each for each in psutil.process_iter() if str(each.pid) in sys.argv]
sys.stdin.read()
for process in processes:
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()
"""


@dataclasses.dataclass(frozen=True)
class Totals:
    """The resources of a local Ray. Ray detects those that are None."""

    cpus: int | None = None
    gpus: int | None = None
    resources: Mapping[str, float] | None = None
    temp_dir: str | None = None
    dashboard: bool = False


def is_installed() -> bool:
    return importlib.util.find_spec("ray") is not None


@contextlib.contextmanager
def started(totals: Totals) -> Iterator[None]:
    """Starts a Ray of our own, which stays on loopback, contacts nobody and ends with us."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this means loopback.
    ray = _import_ray()
    import psutil  # Ray brings it.

    earlier = set(psutil.Process().children(recursive=True))
    if totals.dashboard and not importlib.util.find_spec("aiohttp_cors"):
        raise UsageError("--include-dashboard needs pip install 'ray[default]'.")
    with tempfile.TemporaryDirectory() as home:
        # Without this file in its home, Ray asks three clouds' metadata services where it runs,
        # even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        with (
            patch.dict(os.environ, HOME=home, PYTHONUSERBASE=site.getuserbase()),
            signals.hidden_from_children(),
        ):
            context = ray.init(
                address="local",
                num_cpus=totals.cpus,
                num_gpus=totals.gpus,
                resources=totals.resources,
                include_dashboard=totals.dashboard,
                logging_level=logging.ERROR,
                _temp_dir=totals.temp_dir and os.path.abspath(os.path.expanduser(totals.temp_dir)),
            )
        ours = set(psutil.Process().children(recursive=True)) - earlier
        with _reaper(process.pid for process in ours), context:  # Shuts Ray down on leaving.
            yield


def _reaper(pids: Iterable[int]) -> subprocess.Popen[bytes]:
    """Starts a process that kills `pids` once its input closes, as it does if we are killed.

    Left alone, Ray's agents spend a minute trying to report the death of their node.
    """
    words = sys.executable, "-c", _REAPER, *map(str, pids)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with signals.hidden_from_children():
        return subprocess.Popen(words, stdin=subprocess.PIPE, env=environment)


def joined() -> contextlib.AbstractContextManager[Any]:
    """Joins the cluster at `RAY_ADDRESS`, or else the one that runs on this node."""
    try:
        return _import_ray().init(
            os.environ.get("RAY_ADDRESS", "auto"), logging_level=logging.ERROR
        )
    except ConnectionError:
        raise UsageError(
            "Found no Ray cluster. Start one with `ray start --head`, or set RAY_ADDRESS."
        ) from None


def run(
    jobs: Mapping[str, sweeps.Job],
    rules: sweeps.Rules,
    resources: Mapping[str, Any],
    folder: Path,
    wait_for_nodes: bool,
    resume: str = "",
    flag: str = "--trial-{}s",
) -> None:
    """Runs the jobs on the Ray in use. Raises a summary of the failures, if there are any.

    Args:
        resources: `cpu` and `gpu` for each job, and `extra_cpu` and `extra_gpu` for its children.
            A `gpu` of None means one, if there are any, and a `cpu` of None all that a node has for
            each job that its GPUs allow, or without GPUs, all that the smallest node has.
        wait_for_nodes: Whether the cluster may yet grow to offer them.
        resume: The flags that continue the sweep, if it needs any.
        flag: The format of the flag that sets a resource, for messages.
    """
    from ray import tune

    resources = _with_defaults(resources)
    for name in ("ray.tune.tune", "ray.tune.execution.tune_controller"):
        logging.getLogger(name).disabled = True  # They would repeat each failure, at length.
    console, names = Console(), list(jobs)
    bundles = [{"CPU": resources[f"{x}cpu"], "GPU": resources[f"{x}gpu"]} for x in ("", "extra_")]
    _require_room(bundles, flag, console.warn if wait_for_nodes else None)
    (folder / _STOP).unlink(missing_ok=True)
    worker = _Worker(list(jobs.values()), folder / _STOP, rules.fail_fast, resources["cpu"])
    failures: dict[str, RunError] = {}

    with signals.deferred() as check_stop:

        class Watcher(tune.Callback):
            def on_step_begin(self, **_: Any) -> None:
                try:
                    check_stop()
                except Interrupted as stop:
                    worker.ask_to_stop(stop.received)

            def on_trial_result(self, trial: Any, result: Mapping[str, Any], **_: Any) -> None:
                name = names[trial.config["job"]]
                if "exit_code" in result:
                    failures[name] = RunError(result["line"])
                    failures[name].exit_code = result["exit_code"]
                    console.warn(f"The trial {name} failed. {result['line']}")
                else:
                    console.say(f"[{name}] {result['line']}")

            def on_trial_recover(self, trial: Any, **_: Any) -> None:
                name, reason = names[trial.config["job"]], sweeps.gist(_last_failure(trial))
                console.warn(f"The trial {name} is retried, after: {reason}")

            def on_trial_error(self, trial: Any, **_: Any) -> None:
                name = names[trial.config["job"]]
                failures[name] = _last_failure(trial)
                console.warn(f"The trial {name} failed. {failures[name]}")
                if rules.fail_fast:
                    worker.ask_to_stop(signal.SIGTERM)

        def trainable(config: Mapping[str, int]) -> None:
            worker.run(config["job"])

        groups = tune.PlacementGroupFactory(bundles if any(bundles[1].values()) else bundles[:1])
        tune.Tuner(
            tune.with_resources(trainable, groups),
            param_space={"job": tune.grid_search(list(range(len(jobs))))},
            run_config=tune.RunConfig(
                name="tune",
                storage_path=str(folder),
                failure_config=tune.FailureConfig(0 if rules.fail_fast else rules.retries),
                callbacks=[Watcher()],
                verbose=0,
            ),
        ).fit()
        (folder / _STOP).unlink(missing_ok=True)
        try:
            check_stop()
        except Interrupted as stop:
            if resume:
                raise Interrupted(stop.received, f"To go on, add {resume}") from None
            raise
    sweeps.raise_summary(failures, len(jobs))


class _Worker:
    """Runs a job in a Ray worker, with this process's import path and current folder."""

    def __init__(self, jobs: list[sweeps.Job], stop: Path, fail_fast: bool, cpus: float) -> None:
        from ray import cloudpickle

        # As bytes, since a user's module can be imported only once `sys.path` is set.
        self._jobs = [cloudpickle.dumps(job) for job in jobs]
        self._stop, self._fail_fast, self._next_look = stop, fail_fast, 0.0
        self._path, self._cwd = [os.path.abspath(entry) for entry in sys.path], os.getcwd()
        self._cpus = cpus or 1
        self._environment = {
            "HOME": str(Path.home()),
            "TF_NUM_INTEROP_THREADS": str(math.ceil(self._cpus)),
        }

    def ask_to_stop(self, number: signal.Signals) -> None:
        if not self._stop.exists():
            with storage.atomic(self._stop) as file:
                file.write(b"%d" % number)

    def run(self, index: int) -> None:
        import ray
        from ray import cloudpickle, tune

        os.environ.update(self._environment)
        if not ray.get_gpu_ids():  # Ray would leave it every card, those of other trials too.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        sys.path += [entry for entry in self._path if entry not in sys.path]
        with contextlib.suppress(FileNotFoundError):
            os.chdir(self._cwd)
        here = ray.get_runtime_context().get_node_id()
        [offer] = (node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
        link = sweeps.Link(
            lambda line: tune.report({"line": line}),
            self._check_stop,
            ray.util.get_node_ip_address(),
            math.ceil(self._cpus),
            self._cpus / offer.get("CPU", self._cpus),
        )
        try:
            self._check_stop()
            cloudpickle.loads(self._jobs[index])(link)
        except Interrupted:
            return
        except sweeps.NOT_RETRIED as error:  # Tune would retry it if it were raised.
            if self._fail_fast:
                self.ask_to_stop(signal.SIGTERM)
            tune.report({"line": str(error), "exit_code": error.exit_code})
        except Exception as error:
            raise sweeps.as_run_error(error) from None

    def _check_stop(self) -> None:
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + 1
            with contextlib.suppress(FileNotFoundError):
                raise Interrupted(signal.Signals(int(self._stop.read_bytes())))


def _last_failure(trial: Any) -> RunError:
    """Reads a trial's last error from Tune's file. Tune's own getter reads a copy that lags."""
    from ray import cloudpickle

    if trial.pickled_error_file:
        error = cloudpickle.loads(Path(trial.pickled_error_file).read_bytes())
        if isinstance(getattr(error, "cause", None), RunError):
            return error.cause
    return RunError("Its process or node died, perhaps for lack of memory.")


def _with_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in unset resources from Ray, which unlike `os.cpu_count` knows a container's limit."""
    import ray

    resources = {"extra_cpu": 0, "extra_gpu": 0, **given}
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus, cpus = max((node.get("GPU", 0), node.get("CPU", 0)) for node in nodes)
    if resources["gpu"] is None:
        resources["gpu"] = min(1, gpus)
    if resources["cpu"] is None:
        if resources["gpu"]:
            cpus //= max(1, gpus // resources["gpu"])
        else:
            cpus = min((node["CPU"] for node in nodes if node.get("CPU")), default=0)
        resources["cpu"] = max(1, cpus - resources["extra_cpu"])
    return resources


def _require_room(
    bundles: list[dict[str, float]], flag: str, warn: Callable[[str], None] | None
) -> None:
    """Refuses, or warns of, resources that no node has, for which Tune would wait for ever."""
    import ray

    for kind in ("CPU", "GPU"):
        offers = [node["Resources"].get(kind, 0) for node in ray.nodes() if node["Alive"]]
        needs = [bundle[kind] for bundle in bundles]
        total, where = (sum, "") if sum(needs) > sum(offers) else (max, " on a node at most")
        if total(needs) > total(offers):
            problem = (
                f"A trial asks for {total(needs):g} {kind}s, but Ray has {total(offers):g}{where}."
            )
            if warn is None:
                raise UsageError(f"{problem} Lower {flag.format(kind.lower())}.")
            warn(f"{problem} The trials wait for more nodes.")


def _import_ray() -> Any:
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    import ray

    return ray
