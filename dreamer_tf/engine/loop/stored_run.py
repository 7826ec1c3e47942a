"""Opens the runs of `--agent`, to evaluate, export or diagnose them."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Box

from dreamer_tf import own_code, registry
from dreamer_tf.engine.evaluation import Scored
from dreamer_tf.engine.export import Exportable
from dreamer_tf.engine.loop import agents, command, pools
from dreamer_tf.engine.loop.checkpoint import AgentCheckpoint
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.engine.options import EvaluationOptions
from dreamer_tf.engine.stored_run import Rebuilt, SmokeTest, SmokeTests, StoredRun
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.images import DEFAULT_SIDES
from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.tasks import Factory, Task, find_task
from dreamer_tf.errors import UsageError
from dreamer_tf.numerics import runtime
from dreamer_tf.runs.console import Console
from dreamer_tf.settings.schema import Tag

if TYPE_CHECKING:
    from dreamer_tf.engine.loop.method import Batch
    from dreamer_tf.engine.loop.playback import Player


class AgentRun(StoredRun):
    """A run of `--agent`, or of the original Dreamer. Its flags may be any settings or presets.

    Args:
        checkpoint: As in `StoredRun`, or a checkpoint that is already in memory.
        factory: The function that takes the task's place.

    Attributes:
        config: The checkpoint's settings, overridden by the given ones.
    """

    CAN_RECORD = True

    def __init__(
        self,
        flags: Mapping[str, Any],
        checkpoint: str | AgentCheckpoint = "latest",
        factory: Factory | None = None,
    ) -> None:
        self._given, self._factory, self._chosen = flags, factory, command.with_presets(flags)
        self._last_start = command.saved_settings(self._chosen)  # Refuses another system's folder.
        if isinstance(checkpoint, str):
            super().__init__({"logdir": command.logdir_in(self._chosen)}, checkpoint)
        else:
            self.checkpoint = checkpoint
        # A checkpoint brings its own settings. The original's has none, so the folder's count.
        self._stored = self.checkpoint.settings or self._last_start
        self.config = command.resumed_config(self._stored, self._chosen, to_train=False)

    def read(self, folder: Path, choice: str) -> None:
        self.checkpoint = AgentCheckpoint.find(folder, choice, Console().warn)

    def play(self, options: EvaluationOptions) -> list[Scored]:
        self._use_only(self.config.used_in_evaluation(options.policy), "evaluate")
        return [self.played(options)[1]]

    def policies(self) -> list[Exportable]:
        self.checkpoint.require_settings(self.config, Tag.EPISODES)
        if self.checkpoint.spec:  # Otherwise the flags choose an environment to get the spaces.
            self._use_only((), "export")
        return [self.policy()]

    def played(
        self, options: EvaluationOptions, player: "Player | None" = None
    ) -> tuple["Player", Scored]:
        """Evaluates the checkpoint, or the `player` that already holds its weights."""
        config, task = self.config, self._task(records_video=options.video is not None)
        self.start()
        size = min(config.envs, options.episodes)
        pool = pools.start(task.for_evaluation(), "evaluation", size, config, Console())
        with contextlib.closing(pool):
            trained = self.checkpoint.spec or pools.spaces_of(pool, task, config)
            self.checkpoint.require_spec(spec := pools.spaces_like(trained, pool, task))
            player = player or self.player(spec)
            return player, player.evaluate(pool, options)

    def policy(self) -> Exportable:
        spec, saved = self.spec(), self.checkpoint
        if "devices" in self._chosen:
            self.start()
        return Exportable(saved.title, saved.has_learnt, lambda: self.player(spec).serving())

    def player(self, spec: Spec) -> "Player":
        """Builds the checkpoint's agent in float32. TensorFlow must have started."""
        from dreamer_tf.engine.loop.playback import Player

        self.checkpoint.require_spec(spec)
        player, fitted = Player.new(self.config, spec), self.config.fitted_to(spec)
        player.step, weights = self.checkpoint.weights_for(fitted, spec, player.method)
        for name, weight in player.weights.items():
            weight.assign(weights[name])
        player.bounds = self.checkpoint.bounds(self.config.outlier_factor)
        return player

    def spec(self) -> Spec:
        """Returns the spaces. Opens an environment only if the checkpoint lacks them."""
        self.checkpoint.require_settings(self.config, Tag.EPISODES)
        if spec := self.checkpoint.spec:
            return spec
        task = self._task(records_video=False)
        with contextlib.closing(pools.start(task, "training", 1, self.config, Console())) as pool:
            return pools.spaces_of(pool, task, self.config)

    def start(self, config: LoopConfig | None = None) -> runtime.Device:
        """Starts TensorFlow on the given devices. The stored ones may be another machine's."""
        options = (config or self.config).device_options
        devices = options.devices if "devices" in self._chosen else runtime.AUTO
        return dataclasses.replace(options, devices=devices).start()

    @staticmethod
    def rebuild(incident: Mapping[str, Any]) -> Rebuilt:
        from dreamer_tf.guard.update.acting import PolicyRunner
        from dreamer_tf.guard.update.learner import Learner

        config = agents.config_from(incident["recipe"]["settings"])
        runtime.set_precision(config.precision or "32")
        method = agents.build(config, Spec.from_json(incident["recipe"]["spaces"]))
        method.explore(incident["step"])
        size = len(incident["inputs"].get("is_first", [True]))  # Of the policy, if it is at fault.
        runners = [
            PolicyRunner(method.training_policy, size, "training policy"),
            PolicyRunner(method.evaluation_policy, size, "evaluation policy"),
        ]
        return Rebuilt(Learner(method.agent, config.seed), runners, config.flag_name)

    @staticmethod
    def smoke_tests() -> SmokeTests:
        small = {agent: {"agent": agent, "configs": "debug"} for agent in registry.AGENTS}
        return {agent: functools.partial(smoke_test, flags) for agent, flags in small.items()}

    def _task(self, records_video: bool) -> Task:
        config, source = self.config, self.checkpoint.path
        command.require_consent(config, self._chosen, self._stored, source, self._factory)
        return find_task(config, config.seed, self._factory, records_video=records_video)

    def _use_only(self, settings: Collection[str], verb: str) -> None:
        """Keeps the given flags that affect `verb`. Refuses others that differ from the run's."""
        if not (saved := self.checkpoint.settings):  # The original has stored none.
            return
        self.checkpoint.require_settings(self.config, Tag.WEIGHTS)
        own = (name for name in own_code.SETTINGS if saved.get(name))  # Its code may have moved.
        used = {"logdir", "allow_code", "devices", "agent_kwargs", *own, *settings}
        known = [agents.config_from(each) for each in (saved, self._last_start) if each]
        for name in (name for name in self._given if name not in (*used, "configs")):
            if all(getattr(self.config, name) != getattr(each, name, None) for each in known):
                raise UsageError(
                    f"--{name} has no effect on {verb}, and is not what the run was trained with. "
                    "Leave it out."
                )
        self._chosen = {name: value for name, value in self._chosen.items() if name in used}
        self.config = command.resumed_config(self._stored, self._chosen, to_train=False)


def walker_spaces(config: LoopConfig) -> Spec:
    """Returns the spaces of walker_walk: with its state if the agent takes that, else its image."""
    sides, _ = config.image_sides({DEFAULT_SIDES})
    seen: dict[str, Any] = {"image": Box(0, 255, (*sides, 3), np.uint8)}
    if config.wanted_observation == "state":
        seen = {"state": Box(-1, 1, (24,))}
    return Spec.from_gym(seen, Actions.from_gym(Box(-1, 1, (6,))), sides=sides)


def smoke_test(flags: Mapping[str, Any]) -> SmokeTest:
    """Builds the agent that the flags describe for walker_walk, with a random batch."""
    config = agents.config_from(command.with_presets(flags))
    seen = (spaces := walker_spaces(config)).observations
    method, rng = agents.build(config, spaces), np.random.default_rng(0)

    def steps(*rows: int) -> "Batch":
        shapes = {key: space.shape for key, space in seen.items()} | {"action": (6,), "reward": ()}
        drawn = {key: rng.random((*rows, *shape), np.float32) for key, shape in shapes.items()}
        return {k: (256 * x).astype(np.uint8) if k == "image" else x for k, x in drawn.items()}

    return SmokeTest(method.agent, method.batch_of(steps))
