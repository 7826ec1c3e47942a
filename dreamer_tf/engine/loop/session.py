"""Starts or resumes a run of `--agent`: opens its environments and data, and builds its trainer."""

import dataclasses
import shlex
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from dreamer_tf import hardware, own_code
from dreamer_tf.engine.loop import fine_tuning, pools
from dreamer_tf.engine.loop.checkpoint import AgentCheckpoint
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.engine.loop.old_episodes import OldEpisodes
from dreamer_tf.engine.loop.stored_run import AgentRun
from dreamer_tf.engine.session import Session
from dreamer_tf.engine.trainer import Environments
from dreamer_tf.envs.config import NO_TASK
from dreamer_tf.envs.factories import Fingerprint
from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.tasks import Factory, Task, find_task
from dreamer_tf.errors import UsageError
from dreamer_tf.events import Callbacks
from dreamer_tf.numerics import runtime
from dreamer_tf.registry import AGENT_SYSTEM
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.replay.datasets.loading import load
from dreamer_tf.replay.episode_files import field
from dreamer_tf.runs import checkpoints, storage, trackers
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.runs.sweeps import Link
from dreamer_tf.settings.schema import Tag

if TYPE_CHECKING:
    from dreamer_tf.engine.loop.built import Built
    from dreamer_tf.engine.loop.trainer import AgentTrainer


@dataclasses.dataclass
class LiveAgent:
    """What a Python `Agent` gives to its training sessions, and keeps between them.

    Attributes:
        factory, fingerprint: The function that takes the task's place, and what identifies it.
        trainer: The trainer of the last session, if the folder has not changed since.
        built: The models that `Agent.models` has handed out, or that have trained.
        weights: Values that replace the weights which a new trainer loads.
        history: A list to which each line of `metrics.jsonl` is appended.
    """

    factory: Factory | None = None
    fingerprint: Fingerprint | None = None
    trainer: "AgentTrainer | None" = None
    built: "Built | None" = None
    weights: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    callbacks: Callbacks = dataclasses.field(default_factory=Callbacks)
    history: list[dict[str, float]] | None = None


def train(config: LoopConfig, link: Link | None = None) -> None:
    """Trains up to `config.steps`, then exports into the run folder."""
    # The user's own code is named again, in case the consent could not be recorded.
    flags = config.model_dump(include={*own_code.SETTINGS, "agent_kwargs", "logdir"})
    with AgentSession(config, link) as session:
        session.train()
        session.policies = lambda: [AgentRun(flags).policy()]


def task_of(config: LoopConfig, factory: Factory | None = None) -> Task | None:
    """Finds the run's task, or returns None for an offline run that opens no simulator."""
    has_none = config.offline and config.task == NO_TASK
    return None if has_none else find_task(config, config.seed, factory)


class AgentSession(Session):
    """A session of `--agent`. Its `config` is fitted to the data and the device as they open."""

    def __init__(self, config: LoopConfig, link: Link | None = None) -> None:
        super().__init__(RunFolder(config.logdir), config.device_options, link)
        self.config = config
        self._notices: list[str] = []  # They follow the line on the device.

    def train(self, live: LiveAgent | None = None) -> None:
        """Trains to the end of `config`. Without `live`, it also sets the process's threads.

        Raises:
            Halted: A callback has stopped the run, which is saved.
        """
        config, owns_process, live = self.config, not live, live or LiveAgent()
        task = task_of(config, live.factory)
        devices = len(runtime.parse_devices(config.devices)[1])
        if devices > config.batch_size:
            raise UsageError(f"{devices} --devices cannot share --batch_size {config.batch_size}.")
        trackers.require_installed(config.track)
        if live.trainer and live.trainer.config.offline != config.offline:
            live.trainer = None  # The other schedule starts from its checkpoint.
        if trainer := live.trainer:
            self._open(task, trainer.spaces)
            self._spec.require_compatible(trainer.spaces, "the agent is for")
            if self._sources(self._envs) != self._sources(trainer.envs):
                raise UsageError(
                    "The environment's code has changed since this agent last trained. Open the "
                    'run again, with "old_episodes" set to "keep" or "drop" in its config.'
                )
            self.options.start()
            self.lock()
            trainer.reopen(self.config, self._envs, self)
        else:
            old = OldEpisodes(config, live.fingerprint, self.console)
            self._open(task)
            old.compare_sources(self._sources(self._envs))
            device = self._start(task, owns_process)
            self.lock()
            self.console.say(f"Logdir {config.logdir}")
            with old.settled():
                self._load(trainer := self._new_trainer(device, live))
                if self._retires_best(trainer.checkpoints, old.has_other_factory):
                    trainer.evaluated = None  # Then even a finished run evaluates again.
            trainer.learner.load_some_weights(
                fine_tuning.fitting(live.weights, trainer.learner.weights)
            )
            live.trainer = trainer
        assert live.built
        live.built.follow_freezing()
        self.folder.save_settings(config.agent, trainer.config.stored())
        trainer.run(live.callbacks, live.history)
        if trainer.step < trainer.end and (goal := config.stop_at_return) is not None:
            self.console.say(f"Stopped, since the return has reached --stop_at_return {goal:g}.")

    @staticmethod
    def _sources(envs: Environments) -> Mapping[str, str]:
        return envs.training.metadata["sources"] if envs.training else {}

    def _open(self, task: Task | None, known: Spec | None = None) -> None:
        """Opens the environments and the dataset. With a `known` spec, the data are loaded."""
        config, say = self.config, self._notices.append
        envs, spec = pools.open_all(task, config, self, say) if task else (Environments(), known)
        if envs.training:  # A batched simulator may have brought its own size.
            self.config = config = config.model_copy(update={"envs": envs.training.size})
        self._dataset, boxes = None, envs.pools[0].observation_spaces if task else {}
        if config.dataset and not known:
            self.config, self._dataset = load(config, spec, say, self.check_stop)
            spec, boxes = self._dataset.spec, boxes or self._dataset.declared
        assert spec
        self.config.require_used(spec)
        self._envs, self._spec = envs, spec
        self._declared: Mapping[str, Any] = {field(key): box for key, box in boxes.items()}
        self.memory_advice = f"Lower --batch_size from {config.batch_size}."

    def _start(self, task: Task | None, owns_process: bool) -> runtime.Device:
        config, spec = self.config, self._spec
        device = self.start_device(
            config.workload(spec) if owns_process else None,
            f"renderer {(task and task.renderer) or 'none'}",
        )
        for notice in self._notices:
            self.console.say(notice)
        config = config.model_copy(update={"precision": self.options.precision})
        if not device.gpu:
            self._check_memory(config)
            runtime.reserve_memory(config.update_memory(spec))
        self.config = config.fitted_to(spec)
        return device

    def _check_memory(self, config: LoopConfig) -> None:
        """Refuses or warns if memory is short, since Linux would later kill the run silently."""
        available = self.link.share * hardware.memory_bytes()
        likely = config.update_memory(self._spec) + hardware.LIBRARY_BYTES
        advice = (
            f"about {likely / 1e9:.1f} GB of memory, and this run has {available / 1e9:.1f}. "
            f"{self.memory_advice}"
        )
        if config.least_memory(self._spec) > hardware.memory_bytes():
            raise UsageError(f"An update needs {advice}")
        if likely > available:
            self.console.warn(f"This run may be killed, since an update needs {advice}")

    def _new_trainer(self, device: runtime.Device, live: LiveAgent) -> "AgentTrainer":
        from dreamer_tf.engine.loop import offline, online, real_time
        from dreamer_tf.engine.loop.built import Built
        from dreamer_tf.engine.loop.experience import Budget
        from dreamer_tf.guard.config import GuardContext
        from dreamer_tf.guard.recover.recovery import Guard
        from dreamer_tf.guard.update.learner import Learner

        config, spec, folder, warn = self.config, self._spec, self.folder, self.console.warn
        if not (live.built and live.built.suits(config, spec, device)):
            live.built = Built(config, spec, device, live.built)
        built, live.built.has_trained = live.built, True
        xla = device.gpu or (built.is_plain and config.compiles_updates(spec))
        learner = Learner(
            built.method.agent,
            config.seed,
            mode=config.check_numerics,
            xla=xla,
            replicas=built.replicas,
            together=xla and config.updates_are_small(spec),
            plain_updates=0 if device.gpu else config.PLAIN_UPDATES,
        )
        recipe = {"agent": config.agent, "settings": config.stored(), "spaces": spec.to_json()}
        context = GuardContext(
            folder.incidents, folder.snapshots, recipe, _diagnose_command(), warn, config.flag_name
        )
        schedules: dict[str, type[AgentTrainer]] = {
            "due": online.OnlineTrainer,
            "between_episodes": real_time.BetweenEpisodesTrainer,
            "concurrent": real_time.ConcurrentTrainer,
        }
        bounds = OutlierBounds(config.outlier_factor, self._declared, warn)
        budget = Budget(config, spec, replay_bytes(config, spec, self.link.share, device), bounds)
        usual = offline.OfflineTrainer if config.offline else schedules[config.updates_when]
        kind = built.method.trainer or usual
        guard, data = Guard(learner, config, context), self._dataset
        return kind(config, spec, built.method, guard, budget, data, self._envs, self, device.gpu)

    def _load(self, trainer: "AgentTrainer") -> None:
        """Loads the newest undamaged checkpoint, or else the original's, or else `init_from`."""
        config, folder, console = self.config, self.folder, self.console
        fitting = config, self._spec, trainer.method
        if newest := AgentCheckpoint.to_resume(trainer.checkpoints, AGENT_SYSTEM, console.warn):
            newest = dataclasses.replace(newest, path=config.logdir)  # Messages name the run.
            newest.require_settings(config, Tag.EPISODES)
            newest.weights_for(*fitting)
            trainer.has_loaded_weights = newest.state["loaded"]
            trainer.restore(newest.state)
            console.say(f"Load checkpoint after {trainer.learner.updates} updates.")
        elif folder.original_weights.exists():
            trainer.step, weights = trainer.method.original_weights(folder.original_weights)
            trainer.method.schedule.inherit(trainer.step)
            trainer.learner.load_weights(weights)
            trainer.has_loaded_weights = True
            console.say("Load checkpoint of the original program.")
        elif config.init_from:
            path = str(config.init_from.absolute())
            source = AgentCheckpoint.find(folder.path, path, console.warn)
            if source.state:  # Messages name the run.
                source = dataclasses.replace(source, path=config.init_from)
            return fine_tuning.load(source, trainer, console.say)
        else:
            return
        trainer.is_new = False

    def _retires_best(self, series: checkpoints.Checkpoints, has_other_factory: bool) -> bool:
        """Sets the best checkpoint aside if it is damaged, or is from another form of the task."""
        try:
            best = checkpoints.read(series.best)
        except FileNotFoundError:
            return False
        except storage.DamagedFile as error:
            kept = storage.set_aside(series.best)
            self.console.warn(f"The best checkpoint is damaged ({error}), and is now {kept}.")
            return True
        changed = [f"--{name}" for name in self.config.changed_since(best["settings"], Tag.SCORE)]
        if changed := changed + ["version of the environment"] * has_other_factory:
            kept = storage.set_aside(series.best, f"best-step{best['step']}", ".npz")
            self.console.warn(
                f"With another {' and '.join(changed)}, returns are not comparable, so the best "
                f"checkpoint is chosen again. The earlier one is now {kept}."
            )
        return bool(changed)


def replay_bytes(config: LoopConfig, spec: Spec, share: float, device: runtime.Device) -> float:
    """Returns the bytes for replay: by default, half of the memory that the run leaves free."""
    if config.replay_memory:
        return 1e9 * config.replay_memory
    available = share * hardware.memory_bytes()
    rest = hardware.LIBRARY_BYTES + (0 if device.gpu else config.update_memory(spec))
    return max(available - rest, available / 10) / 2


def _diagnose_command() -> str:
    """Returns the command that replays an incident, as the user would type it."""
    is_script = sys.argv[0].endswith("dreamer.py")
    return f"python {shlex.quote(sys.argv[0])} diagnose" if is_script else "dreamer diagnose"
