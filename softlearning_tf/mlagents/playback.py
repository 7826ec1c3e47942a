"""Plays a run's stored policies for some episodes, and changes nothing."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.errors import UsageError
from dreamer_tf.runs.console import Console
from softlearning_tf.mlagents.acting import Acting
from softlearning_tf.mlagents.behavior import Behavior, Entry
from softlearning_tf.mlagents.experience import Collector, Trajectory
from softlearning_tf.mlagents.export import policy_from
from softlearning_tf.mlagents.run import Run
from softlearning_tf.mlagents.session import require_fit

_MOST_PASSED = 1000  # Later episodes that may end while one is awaited. Some agents never end.


class Playback:
    """A `Controller` that keeps the first episodes to begin. The first to end are the shortest."""

    time_horizon = math.inf

    def __init__(self, run: Run, name: str, behavior: Behavior, wanted: int) -> None:
        files = run.results.files(name)
        if not (state := files.newest(Console().warn)):
            raise UsageError(f"{run.results.path} has no checkpoint of {name}.")
        policy = policy_from(require_fit(state, behavior, files.path))
        deterministic = (
            run.options.deterministic or state["config"]["network_settings"]["deterministic"]
        )
        self.behavior, self._act = behavior, Acting(policy, deterministic)
        self._seed, self._decisions, self._wanted = run.seed, 0, wanted
        self.episodes: list[Trajectory] = []
        self._ended = 0

    def is_done(self, open_episodes: Iterable[int]) -> bool:
        if len(self.episodes) < self._wanted:
            return False
        awaits = self.episodes and min(open_episodes, default=math.inf) < self.episodes[-1].episode
        return not awaits or self._ended > _MOST_PASSED + self._wanted

    def act(self, entries: Sequence[Entry]) -> np.ndarray:
        self._decisions += 1
        return self._act(entries, seeds.key(self._seed, "playback", self._decisions))

    def take(self, trajectory: Trajectory) -> None:
        self._ended += 1
        self.episodes = sorted([*self.episodes, trajectory], key=lambda x: x.episode)[
            : self._wanted
        ]

    def forget(self, episode: int) -> None:
        """Nothing of an open episode is kept here."""


def play(run: Run, episodes: int, names: Sequence[str]) -> dict[str, Playback]:
    """Until each of `names` that the game has shown has finished so many `episodes`."""
    console, played = Console(), dict[str, Playback]()

    def open_playback(name: str, behavior: Behavior) -> Playback:
        return played.setdefault(name, Playback(run, name, behavior, episodes * (name in names)))

    with run.games(console, None, start=2**32) as games:
        collector = Collector(games, open_playback, console.warn, run.options.max_env_faults)
        while not (
            played.keys() & names
            and all(x.is_done(collector.open_episodes(name)) for name, x in played.items())
        ):
            collector.step(lambda: None)
    return {name: playback for name, playback in played.items() if name in names}
