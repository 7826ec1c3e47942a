"""Mirrors a run's settings, metrics and videos to Weights & Biases or MLflow."""

import contextlib
import io
import math
import os
import queue
import re
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import filelock

from dreamer_tf.errors import require_extra
from dreamer_tf.runs import storage
from dreamer_tf.runs.migrations import TRACKER

TIMEOUT = 60  # Seconds that the end of a run waits for a tracker.
_MOST_WAITING = 100  # With more queued messages than this, videos are dropped.
_PROJECT = "dreamer-tf"


class _WandB:
    def __init__(self, folder: Path, settings: Mapping[str, Any], earlier: str | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self.id, self._as_video = earlier or uuid.uuid4().hex, wandb.Video
        # It would also send the console, the code's state and facts about the machine.
        parts = "disable_git", "x_disable_meta", "x_disable_stats", "x_disable_machine_info"
        options: dict[str, Any] = {"console": "off", "quiet": True, **dict.fromkeys(parts, True)}
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", folder.name),
            dir=folder,
            id=self.id,
            resume="allow" if earlier else None,
            reinit="create_new",
            settings=wandb.Settings(x_save_requirements=False, **options),
        )
        self._run.config.update(dict(settings), allow_val_change=True)
        self._run.define_metric("*", step_metric="step")  # Its own step could never fall back.

    def metrics(self, step: int, values: Mapping[str, Any]) -> None:
        self._run.log({"step": step, **values})

    def video(self, step: int, name: str, gif: bytes) -> None:
        self.metrics(step, {name: self._as_video(io.BytesIO(gif), format="gif")})

    def close(self, has_failed: bool) -> None:
        self._run.finish(int(has_failed))


class _MLflow:
    def __init__(self, folder: Path, settings: Mapping[str, Any], earlier: str | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
        import mlflow
        from mlflow.entities import Metric, Param

        # MLflow takes no lock to create a database's tables, and two that try together fail.
        _, is_sqlite, database = mlflow.get_tracking_uri().partition("sqlite:///")
        lock = filelock.FileLock(f"{database}.lock", fallback_to_soft=False)
        with lock if is_sqlite else contextlib.nullcontext():
            self._client, self._metric = (client := mlflow.MlflowClient()), Metric
        if earlier:
            with contextlib.suppress(mlflow.MlflowException):  # It may be on another server.
                client.update_run(earlier, "RUNNING")
                self.id = earlier
        if not hasattr(self, "id"):
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
            try:
                known = client.get_experiment_by_name(name)
                experiment = known.experiment_id if known else client.create_experiment(name)
            except mlflow.MlflowException:  # Another run may just have created it.
                if not (known := client.get_experiment_by_name(name)):
                    raise
                experiment = known.experiment_id
            self.id = client.create_run(experiment, run_name=folder.name).info.run_id
            client.log_batch(self.id, params=[Param(k, str(v)) for k, v in settings.items()])
        client.log_dict(self.id, dict(settings), "settings.json")  # Parameters cannot change.

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        now = int(1000 * time.time())
        named = ((re.sub(r"[^\w/ -]", "_", name), value) for name, value in values.items())
        self._client.log_batch(self.id, [self._metric(k, v, now, step) for k, v in named])

    def video(self, step: int, name: str, gif: bytes) -> None:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, f"step{step}.gif")).write_bytes(gif)
            self._client.log_artifact(self.id, str(path), name)

    def close(self, has_failed: bool) -> None:
        self._client.set_terminated(self.id, "FAILED" if has_failed else "FINISHED")


_TRACKERS: dict[str, type[_WandB | _MLflow]] = {"wandb": _WandB, "mlflow": _MLflow}


def require_installed(names: Sequence[str]) -> None:
    for name in names:
        require_extra(f"--track {name}", name, name)


class Mirror:
    """Feeds a tracker from a thread, so that one which fails or hangs never holds up the run."""

    def __init__(
        self, name: str, folder: Path, settings: Mapping[str, Any], warn: Callable[[str], None]
    ) -> None:
        self._name, self._warn = name, warn
        self._messages = queue.SimpleQueue[tuple[str, tuple[Any, ...]]]()
        self._thread = threading.Thread(target=self._feed, args=(folder, settings), daemon=True)
        self._thread.start()

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        self._send("metrics", step, {k: v for k, v in values.items() if math.isfinite(v)})

    def video(self, step: int, name: str, gif: bytes) -> None:
        if self._messages.qsize() < _MOST_WAITING:
            self._send("video", step, name, gif)

    def close(self, has_failed: bool) -> None:
        self._send("close", has_failed)
        self._thread.join(TIMEOUT)
        if self._thread.is_alive():
            self._warn(f"{self._name} has not finished within {TIMEOUT} s, and may lack the rest.")

    def _send(self, method: str, *arguments: Any) -> None:
        if self._thread.is_alive():
            self._messages.put((method, arguments))

    def _feed(self, folder: Path, settings: Mapping[str, Any]) -> None:
        record, method = folder / f"{self._name}.json", ""
        try:
            # The record holds the id under which a resumed run goes on.
            earlier = record.exists() and storage.read_json(record, TRACKER, itemgetter("id"))
            tracker = _TRACKERS[self._name](folder.absolute(), settings, earlier or None)
            storage.write_json(record, TRACKER, {"id": tracker.id}, indent=None)
            while method != "close":
                method, arguments = self._messages.get()
                getattr(tracker, method)(*arguments)
        except Exception as error:
            reason = (str(error).strip() or repr(error)).splitlines()[0]
            self._warn(f"The run goes on without {self._name}, which has failed: {reason}")
