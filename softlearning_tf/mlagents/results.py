"""The run folder, in the original's layout. Imports no TensorFlow."""

import contextlib
import json
import re
import shutil
import time
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from dreamer_tf.deploy import folder as export_folder
from dreamer_tf.errors import UsageError
from dreamer_tf.runs import checkpoints, status, storage
from dreamer_tf.runs.folder import RunFolder, locked
from softlearning_tf.algorithms.pool import remove_chunks
from softlearning_tf.mlagents.config import AGENT

_UNSAFE = re.compile(
    r'[\x00-\x1f/\\:*?"<>|%]|^\.|^(?=(?:run_logs|export|settings\.json|configuration\.yaml)$).'
)
_STATUS_VERSION = "0.3.0"  # The original's.


def file_name(behavior: str) -> str:
    """Returns a behaviour's name for files, with unsafe characters encoded as in a URL."""
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", behavior) or "%"


def shared_state(states: Iterable[Mapping[str, Any]]) -> Mapping[str, Any]:
    """Returns the curriculum and league state from the newest of the behaviours' checkpoints."""
    start = {"curriculum": {}, "league": {"teams": []}, "game_steps": 0}
    return max((state["run"] for state in states), key=lambda x: x["game_steps"], default=start)


class BehaviorFiles(checkpoints.Series):
    """A behaviour's folder, with `checkpoint.npz` and the numbered checkpoints before it."""

    def __init__(self, run: Path, behavior: str) -> None:
        self.stem = file_name(behavior)
        self.path = run / self.stem
        super().__init__(self.path)
        self.checkpoint = self.path / "checkpoint.npz"
        self.previous = self.path / "checkpoint.previous.npz"
        self.replay = self.path / "last_replay_buffer.npz"
        self.onnx = run / f"{self.stem}.onnx"
        self.incidents, self.snapshots = self.path / "incidents", self.path / "healthy"

    def at(self, step: int, suffix: str = ".npz") -> Path:
        return self.path / f"{self.stem}-{step}{suffix}"

    def steps(self) -> list[int]:
        """Lists the steps of the numbered checkpoints, oldest first."""
        pattern = re.compile(rf"{re.escape(self.stem)}-(\d+)\.npz")
        matches = (pattern.fullmatch(path.name) for path in self.path.glob("*.npz"))
        return sorted(int(match[1]) for match in matches if match)

    def paths(self) -> list[Path]:
        known = *map(self.at, self.steps()), self.previous, self.checkpoint
        found = [path for path in known if path.exists()]
        if not found and any(self.path.glob("*.pt")):
            raise UsageError(f"{self.path} holds the original's checkpoints, which are not read.")
        return found

    def prune(self, kept: int, newest: int) -> None:
        """Keeps the last `kept` numbered checkpoints up to step `newest`; with 0, all."""
        for stale in [step for step in self.steps() if step <= newest][: -kept or 0]:
            for suffix in (".npz", ".onnx"):
                self.at(stale, suffix).unlink(missing_ok=True)

    def clear(self) -> None:
        """Removes what a run writes, and nothing else."""
        numbered = (self.at(step, suffix) for step in self.steps() for suffix in (".npz", ".onnx"))
        logs = (*self.path.glob("events.out.tfevents.*"), self.path / "metrics.jsonl")
        for path in (*numbered, *logs, self.previous, self.checkpoint, self.replay, self.onnx):
            path.unlink(missing_ok=True)
        for folder in (self.incidents, self.snapshots):
            shutil.rmtree(folder, ignore_errors=True)
        remove_chunks(self.path)


class Results(RunFolder):
    """The folder `<results-dir>/<run-id>`."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.logs = path / "run_logs"
        self._status = self.logs / "training_status.json"

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with locked(self.path, "--results-dir"):
            self.logs.mkdir(exist_ok=True)
            yield

    @property
    def holds_a_run(self) -> bool:
        """Whether a run has begun here. A start that failed before any game answered has not."""
        return any(path.name not in ("run_logs", ".lock") for path in self.path.glob("*"))

    def stored(self) -> dict[str, Any]:
        """Returns the `document` and `options` of the last start, or `{}`."""
        saved = self.saved_settings(AGENT)
        for key in ("document", "options"):
            if self._settings.is_file() and not isinstance(saved.get(key), dict):
                raise UsageError(f"Cannot read {self._settings}: it lacks {key!r}.")
        return saved

    def behaviors(self, *patterns: str) -> list[str]:
        """Lists the behaviours that have a checkpoint, or files that match `patterns`."""
        found = (path for pattern in patterns or ["*/*.npz"] for path in self.path.glob(pattern))
        folders = {path.parent.name for path in found}
        return sorted("" if name == "%" else urllib.parse.unquote(name) for name in folders)

    def files(self, behavior: str) -> BehaviorFiles:
        return BehaviorFiles(self.path, behavior)

    def clear(self) -> None:
        for name in self.behaviors("*/*.npz", "*/events.out.tfevents.*"):
            self.files(name).clear()
            export_folder.remove(self.export / file_name(name))
        self._status.unlink(missing_ok=True)
        (self.path / status.NAME).unlink(missing_ok=True)

    def save_configuration(self, document: Mapping[str, Any]) -> None:
        with storage.atomic(self.path / "configuration.yaml") as file:
            file.write(yaml.safe_dump(document, sort_keys=False, allow_unicode=True).encode())

    def record_checkpoint(
        self, behavior: str, step: int, reward: float | None, final: bool, more: Mapping[str, Any]
    ) -> None:
        """Lists a new checkpoint in `training_status.json`, with the others that are still there.

        Args:
            more: Further entries, by the name of their behaviour or parameter.
        """
        files = self.files(behavior)
        try:
            status = json.loads(self._status.read_bytes())
        except (OSError, ValueError):  # It is only a report.
            status = {}
        model, weights = files.at(step, ".onnx"), files.at(step)
        entry = {
            "steps": step,
            "file_path": str(model if model.exists() else weights),
            "reward": reward,
            "creation_time": time.time(),
            "auxillary_file_paths": [str(weights)],
        }
        own, kept = status.setdefault(behavior, {}), set(files.steps()) - {step}
        own["checkpoints"] = [*(x for x in own.get("checkpoints", []) if x["steps"] in kept), entry]
        if final:
            top = {"file_path": str(files.onnx)} if model.exists() else {}
            own["final_checkpoint"] = entry | top
        for name, entries in more.items():
            status.setdefault(name, {}).update(entries)
        versions = {"stats_format_version": _STATUS_VERSION, "mlagents_version": "1.1.0"}
        self._write(self._status, status | {"metadata": versions})

    def save_timers(self, seconds: Mapping[str, tuple[float, int]], total: float) -> None:
        """Writes `timers.json`. `seconds` holds each activity's time and count."""
        children = {k: {"total": t, "count": n, "self": t} for k, (t, n) in seconds.items()}
        rest = total - sum(t for t, _ in seconds.values())
        root = {"name": "root", "total": total, "count": 1, "self": rest, "children": children}
        self._write(self.logs / "timers.json", root)

    def _write(self, path: Path, document: Mapping[str, Any]) -> None:
        with storage.atomic(path) as file:
            file.write(json.dumps(document, indent=4).encode() + b"\n")
