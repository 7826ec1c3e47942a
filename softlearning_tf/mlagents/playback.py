"""Plays a run's stored policies for some episodes, and changes nothing."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.engine.collector import Collector
from dreamer_tf.engine.stored_run import Checkpoint
from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.steps import Steps, Trajectory
from dreamer_tf.errors import UsageError
from dreamer_tf.runs.console import Console
from softlearning_tf.mlagents.arena import GameArena
from softlearning_tf.mlagents.export import policy_from
from softlearning_tf.mlagents.policy import Acting
from softlearning_tf.mlagents.results import shared_state
from softlearning_tf.mlagents.run import Run

_MOST_PASSED = 1000  # Later episodes that may end while one is awaited. Some agents never end.


class Playback:
    """Acts for a behaviour, and keeps the first episodes to begin: the first to end are short."""

    def __init__(self, run: Run, checkpoint: Checkpoint, spec: Spec, wanted: int) -> None:
        checkpoint.require_spec(spec)
        policy, settings = policy_from(checkpoint.state), checkpoint.state["config"]
        deterministic = run.options.deterministic or settings["network_settings"]["deterministic"]
        self._acting = Acting(policy, deterministic, bounds=checkpoint.bounds())
        self.spec, self.collector = spec, Collector(self._act)
        self._seed, self._wanted = run.seed, wanted
        self.episodes: list[Trajectory] = []
        self._decisions = self._ended = 0

    @property
    def is_done(self) -> bool:
        if len(self.episodes) < self._wanted:
            return False
        oldest = min(self.collector.episodes[self.collector.is_open], default=math.inf)
        awaits = self.episodes and oldest < self.episodes[-1].episode
        return not awaits or self._ended > _MOST_PASSED + self._wanted

    def take(self, trajectory: Trajectory) -> None:
        self._ended += 1
        self.episodes = sorted([*self.episodes, trajectory], key=lambda x: x.episode)
        del self.episodes[self._wanted :]

    def _act(self, steps: Steps) -> np.ndarray:
        self._decisions += 1
        key = seeds.key(self._seed, "playback", self._decisions)
        return self._acting.decide(steps, key)[:, : self.spec.actions.size]


def play(
    run: Run, checkpoints: Mapping[str, Checkpoint], episodes: int, names: Collection[str]
) -> dict[str, Playback]:
    """Plays until each of `names` that the game has shown has finished so many `episodes`."""
    console, played = Console(), dict[str, Playback]()

    def actor_for(name: str) -> Playback:
        if name not in checkpoints:
            raise UsageError(f"{run.results.path} has no checkpoint of {name}.")
        if name not in played:
            wanted = episodes * (name in names)
            played[name] = Playback(run, checkpoints[name], arena.behaviors[name].spec, wanted)
        return played[name]

    shared = shared_state(checkpoint.state for checkpoint in checkpoints.values())
    with run.games(console, None, 2**32, shared["curriculum"]) as games:
        arena = GameArena(games, console.warn, run.options.max_env_faults, is_scored=True)
        while not (played.keys() & names and all(each.is_done for each in played.values())):
            arena.step(actor_for)
    return {name: playback for name, playback in played.items() if name in names}
