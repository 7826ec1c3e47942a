"""`Agent`: the object that a program trains, acts with and exports."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Never, Self, TypeVar

import numpy as np

from dreamer_tf import own_code
from dreamer_tf.api.read_only import ReadOnlyRun
from dreamer_tf.api.trainable import TrainableRun
from dreamer_tf.engine import evaluation
from dreamer_tf.engine.export import export
from dreamer_tf.engine.loop import agents, command
from dreamer_tf.engine.loop.checkpoint import AgentCheckpoint
from dreamer_tf.engine.loop.stored_run import AgentRun
from dreamer_tf.engine.options import EvaluationOptions, ExportOptions
from dreamer_tf.engine.stored_run import system_in
from dreamer_tf.envs.config import NO_TASK, is_users
from dreamer_tf.envs.tasks import task_name_of
from dreamer_tf.errors import UsageError, as_run_error
from dreamer_tf.events import Callback
from dreamer_tf.numerics import runtime
from dreamer_tf.runs import checkpoints
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder

if TYPE_CHECKING:
    import keras

    from dreamer_tf.api.world_model import Graphs, WorldModel
    from dreamer_tf.deploy.serving import Serving

_PathLike = str | os.PathLike[str]
_Tool = TypeVar("_Tool")


class Returns(list[float]):
    """Each episode's return. `info` holds the means of the scalars in the environment's `info`."""

    info: Mapping[str, float]


class Agent:
    """An agent in memory, and its run folder.

    Args:
        config: Flags by name, such as `{"configs": "debug", "steps": 1000}`. Without `logdir`, the
            run is kept in a temporary folder for as long as this object lives.
        make_env: A function that returns a new Gymnasium, Gym or `dm_env` environment. It gets
            `env_kwargs` as keywords. Without it, `task` names the environment.

    Raises:
        RunError: Raised here and by every method, with the message that the command would print.
    """

    @as_run_error()
    def __init__(
        self,
        config: Mapping[str, Any] | None = None,
        make_env: Callable[..., Any] | None = None,
        **others: Never,
    ) -> None:
        if others or not isinstance(config, Mapping | None) or not callable(make_env or dict):
            raise UsageError(
                "An Agent takes its settings as a dictionary, and as make_env a function that "
                'returns a new environment: Agent({"envs": 8}, lambda: '
                'gym.make("CartPole-v1")).'
            )
        objects = own_code.objects_in(config := config or {})
        names = {setting: own_code.name_of(thing) for setting, thing in objects.items()}
        chosen = command.with_presets({**config, **names})
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        if "logdir" not in chosen:
            self._scratch = tempfile.TemporaryDirectory(prefix="dreamer-")
            chosen["logdir"] = self._scratch.name
        if make_env and chosen.get("init_from") and not command.saved_settings(chosen):
            chosen.setdefault("task", task_name_of(make_env))  # Not that of the source.
        saved = command.base_settings(chosen)
        resolved = command.resumed_config(saved, chosen, to_train=False)
        command.require_same_start(resolved, saved)
        chosen["logdir"] = resolved.logdir.absolute()
        if make_env and (saved | chosen).get("task", NO_TASK) == NO_TASK:
            chosen["task"] = task_name_of(make_env)
        self._hold(TrainableRun(chosen, make_env), chosen["logdir"], objects)

    @classmethod
    @as_run_error()
    def load(
        cls,
        path: _PathLike,
        make_env: Callable[..., Any] | None = None,
        *,
        allow_code: bool = False,
        config: Mapping[str, Any] | None = None,
        behavior: str | None = None,
        **_others: Never,
    ) -> Self:
        """Opens a run folder, or starts a new run from a checkpoint file of `dreamer`.

        With another `logdir` in `config`, a new run starts there from the settings and weights at
        `path`, which stays as it is.

        Args:
            allow_code: Whether to run code that the saved settings name, such as an environment's
                module. You need it once for a run that someone else has trained.
            config: Flags that override the saved settings.
            behavior: Chooses the policy that acts, in a run that has several.
        """
        if _others or not isinstance(config, Mapping | None) or not callable(make_env or dict):
            raise UsageError(
                "Agent.load takes as make_env a function that returns a new environment, and other "
                'settings as a dictionary: Agent.load(path, lambda: gym.make("CartPole-v1"), '
                'config={"envs": 8}).'
            )
        source, flags = Path(path).expanduser(), {**(config or {}), "allow_code": allow_code}
        given = command.with_own_files(flags)
        target = command.logdir_in(given) if "logdir" in given else None
        if target and target.resolve() == source.resolve():
            target = None
        if (system := system_in(source)) is not AgentRun:
            if make_env:
                raise UsageError(f"{path} opens its own environment, so it takes no make_env.")
            if target:
                raise UsageError(f"An Agent cannot train {path}, so it takes no other logdir.")
            agent, logdir = cls.__new__(cls), source.absolute()
            agent._hold(ReadOnlyRun(system, flags | {"logdir": logdir}, behavior), logdir, {})
            return agent
        if behavior is not None:
            raise UsageError(f"{path} has only one policy, so it takes no behavior.")
        saved = AgentCheckpoint.find(source, str(source.absolute()), Console().warn)
        if not saved.settings:
            raise UsageError(f"{path} has no settings. Give them, and its logdir, to Agent(...).")
        if source.is_dir() and not target:
            return cls(flags | {"logdir": source}, make_env)
        if "init_from" in given:
            raise UsageError(f"The new run starts from {path}, so it takes no init_from.")
        scratch = None
        if not target:
            target = Path((scratch := tempfile.TemporaryDirectory(prefix="dreamer-")).name)
        folder, settings = RunFolder(target), command.inherited_by(given, saved)
        if make_env and is_users(settings.get("task", NO_TASK)):
            settings["task"] = task_name_of(make_env)  # Or `evaluate` would play the source's.
        copy = _start_from(saved, source, folder, settings)
        agent = cls(flags | {"logdir": folder.path, "init_from": copy}, make_env)
        agent._scratch = scratch
        return agent

    @property
    def logdir(self) -> Path:
        return self._logdir

    @property
    def action_repeat(self) -> int:
        """The number of environment steps for which to repeat each action of `predict`."""
        with self._active():
            return self._run.serving()[1]["action_repeat"]

    @property
    def models(self) -> Mapping[str, "keras.Model"]:
        """The Keras models by name. `train` changes them in place, except where they are frozen."""
        with self._active():
            return self._trainable("give its models").models()

    @property
    def world_model(self) -> "WorldModel":
        """The world model, for agents that learn one."""

        @contextlib.contextmanager
        def using() -> Iterator["Graphs"]:
            with self._active():
                self._run.serving_source()  # Starts TensorFlow.
                from dreamer_tf.api.world_model import Graphs

                yield self._tool("world model", lambda serving, _: Graphs(serving))

        with using():
            from dreamer_tf.api.world_model import WorldModel

            return WorldModel(using, lambda: self.models)

    def train(
        self, steps: float | None = None, callbacks: Sequence[Callback] | Callback | None = ()
    ) -> list[dict[str, float]]:
        """Trains until the run has `steps` environment steps in total, by default as in `config`.

        With `offline` in `config`, `steps` counts updates.

        Args:
            callbacks: Functions that take an event of `dreamer_tf.events`. If one returns False,
                the run saves and stops.

        Returns:
            The lines that this call has added to `metrics.jsonl`.
        """
        functions = [callbacks] if callable(callbacks) else list(callbacks or ())
        if not all(map(callable, functions)):
            raise UsageError("callbacks should be functions that take one event.")
        with self._active():
            return self._trainable("train").train(steps, functions, exports=not self._scratch)

    def predict(
        self,
        observation: Any,
        state: np.ndarray | EllipsisType | None = ...,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, np.ndarray | None]:
        """Returns the environment's action for one raw observation or a batch, and the next state.

        Args:
            state: What the last call has returned, or None at the start of an episode. An agent
                without memory needs none, and returns None.
            episode_start: For each row, whether it begins an episode. That resets its state.
            deterministic: Whether to act without noise, as an export's `serving_default` does.
            action_masks: The environment's action mask, unless the observation holds it.
        """

        def predictor(serving: "Serving", details: Mapping[str, Any]) -> Callable[..., Any]:
            from dreamer_tf.api.predictor import Predictor

            return Predictor(serving, details["settings"].get("seed") or 0)

        with self._active():
            return self._tool("predict", predictor)(
                observation, state, episode_start, deterministic, action_masks
            )

    def evaluate(
        self,
        episodes: int = 10,
        *,
        policy: str = "mode",
        checkpoint: _PathLike = "latest",
        video: _PathLike | None = None,
        record: _PathLike | None = None,
    ) -> Returns:
        """Plays evaluation episodes, and returns the return of each.

        Args:
            policy: `mode`, `sample` or `deterministic`.
            video: An .mp4 file for the first episode.
            record: A folder in which to save the episodes, for use as a `dataset`.
        """
        values = {"episodes": episodes, "policy": policy, "video": video, "record": record}
        options = EvaluationOptions.from_values(values | {"checkpoint": os.fspath(checkpoint)})
        with self._active():
            scored = self._run.evaluate(options)
            evaluation.report([scored], options.video, Console().say)
        returns = Returns(episode.score for episode in scored.episodes)
        returns.info = evaluation.mean_scalars(scored.episodes)
        return returns

    def save(self, path: _PathLike, *, checkpoint: _PathLike = "latest") -> None:
        """Writes one file with the settings and weights, but no episodes."""
        with self._active():
            saved = self._trainable("save").checkpoint(os.fspath(checkpoint))
            if not saved.settings:
                raise UsageError(f"{saved.path} is from the original Dreamer. Train or export it.")
            target = Path(path).expanduser()
            target.parent.mkdir(parents=True, exist_ok=True)
            checkpoints.write(target, saved.state)

    def export(
        self,
        directory: _PathLike,
        *,
        checkpoint: _PathLike = "latest",
        world_model: bool = False,
        format: str = "savedmodel",
    ) -> None:
        """Writes the policy as a SavedModel. The `format` `onnx` or `litert` adds that file."""
        values = {"export_dir": directory, "world_model": world_model, "format": format}
        options = ExportOptions.from_values(values)
        with self._active():
            policies = self._run.policies(os.fspath(checkpoint))
            export(policies, options.export_dir or RunFolder(self.logdir).export, options)

    if not TYPE_CHECKING:  # Or type checkers would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            if name == "learn":  # Stable-Baselines3's name.
                raise AttributeError("An Agent has no learn. Call train(steps) with a step total.")
            return object.__getattribute__(self, name)

    def __reduce__(self) -> Never:
        raise UsageError("An Agent cannot be copied or pickled. Use save(path), then Agent.load.")

    def _hold(
        self, run: TrainableRun | ReadOnlyRun, logdir: Path, objects: own_code.Objects
    ) -> None:
        self._run, self._logdir, self._objects = run, logdir, objects
        self._tools: dict[str, tuple[object, Any]] = {}

    def _trainable(self, task: str) -> TrainableRun:
        if not isinstance(self._run, TrainableRun):
            raise UsageError(
                f"{self.logdir} was not trained by `dreamer`. An Agent can predict, evaluate and "
                f"export with it, but not {task}."
            )
        return self._run

    def _tool(self, name: str, make: Callable[["Serving", Mapping[str, Any]], _Tool]) -> _Tool:
        """Returns the result of `make`, which is cached until the models are replaced."""
        source = self._run.serving_source()
        if self._tools.get(name, (None,))[0] != source:
            self._tools[name] = source, make(*self._run.serving())
        return self._tools[name][1]

    @contextlib.contextmanager
    def _active(self) -> Iterator[None]:
        with as_run_error(), runtime.settings_restored(), own_code.providing(self._objects):
            yield


def _start_from(
    saved: AgentCheckpoint, source: Path, folder: RunFolder, settings: Mapping[str, Any]
) -> Path:
    """Gives a new run folder the `settings` and the weights of `saved`, and returns their file.

    A folder that already began with those weights stays as it is, so that a script can run again.
    """
    copy, weights = folder.path.absolute() / "loaded.npz", saved.weights
    if folder.path.resolve().is_relative_to(source.resolve()):
        raise UsageError(f"The logdir {folder.path} lies within {source}. Give one beside it.")
    if command.saved_settings({"logdir": folder.path}) or copy.exists() or folder.episodes.exists():
        first = checkpoints.named(copy)["learner"]["weights"] if copy.exists() else {}
        if not all(np.array_equal(first.get(name, ()), each) for name, each in weights.items()):
            raise UsageError(
                f"{folder.path} holds a run that did not start from the weights of {source}. "
                "Load that run itself, or give another logdir."
            )
    if not folder.saved_settings():
        # The settings go into the folder. Among the chosen ones, they would count as the user's.
        settings = {**settings, "init_from": str(copy)}
        with folder.writing():
            checkpoints.write(copy, saved.state)
            folder.save_settings(agents.named_in(settings), settings)
    return copy
