"""Plays a run's stored policies for some episodes, and changes nothing."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.engine.collector import Actor, Collector, Trajectory
from dreamer_tf.errors import UsageError
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.runs.console import Console
from softlearning_tf.mlagents.acting import Acting
from softlearning_tf.mlagents.arena import GameArena
from softlearning_tf.mlagents.behavior import Behavior, Entry
from softlearning_tf.mlagents.coordinator import require_fit
from softlearning_tf.mlagents.export import policy_from
from softlearning_tf.mlagents.run import Run

_MOST_PASSED = 1000  # Later episodes that may end while one is awaited. Some agents never end.


class Playback:
    """Acts for a behaviour, and keeps the first episodes to begin: the first to end are short."""

    def __init__(self, run: Run, state: Mapping[str, Any], behavior: Behavior, wanted: int) -> None:
        policy = policy_from(require_fit(state, behavior, run.results.path))
        deterministic = (
            run.options.deterministic or state["config"]["network_settings"]["deterministic"]
        )
        bounds = OutlierBounds.from_state(state["bounds"])
        self.behavior, self._act = behavior, Acting(policy, deterministic, bounds=bounds)
        self._seed, self._decisions, self._wanted = run.seed, 0, wanted
        self.forget = self._act.forget
        self.episodes: list[Trajectory[Entry]] = []
        self._ended = 0

    def is_done(self, open_episodes: Iterable[int]) -> bool:
        if len(self.episodes) < self._wanted:
            return False
        awaits = self.episodes and min(open_episodes, default=math.inf) < self.episodes[-1].episode
        return not awaits or self._ended > _MOST_PASSED + self._wanted

    def act(self, trajectories: Sequence[Trajectory[Entry]]) -> np.ndarray:
        self._decisions += 1
        return self._act(trajectories, seeds.key(self._seed, "playback", self._decisions))

    def take(self, trajectory: Trajectory[Entry]) -> None:
        self._ended += 1
        self.forget(trajectory.episode)
        self.episodes = sorted([*self.episodes, trajectory], key=lambda x: x.episode)[
            : self._wanted
        ]


def play(
    run: Run, states: Mapping[str, Mapping[str, Any]], episodes: int, names: Sequence[str]
) -> dict[str, Playback]:
    """Plays until each of `names` that the game has shown has finished so many `episodes`.

    Args:
        states: A checkpoint for each behaviour of the game.
    """
    console, played = Console(), dict[str, Playback]()

    def actor_for(name: str) -> Actor[Entry]:
        if name not in states:
            raise UsageError(f"{run.results.path} has no checkpoint of {name}.")
        playback = Playback(run, states[name], arena.behaviors[name], episodes * (name in names))
        played[name] = playback

        def take(trajectory: Trajectory[Entry]) -> None:
            playback.take(trajectory)
            arena.note_sound(trajectory.seat)

        return Actor(playback.act, take, forget=playback.forget)

    def is_done(name: str) -> bool:
        return played[name].is_done(
            t.episode for s, t in collector.open.items() if s.behavior == name
        )

    with run.games(console, None, 2**32, states.values()) as games:
        arena = GameArena(games, console.warn, run.options.max_env_faults, is_scored=True)
        collector = Collector(arena, actor_for)
        while not (played.keys() & names and all(map(is_done, played))):
            collector.step()
    return {name: playback for name, playback in played.items() if name in names}
