"""Measures replay with ten times the data that its cap holds, a resume, and a long run's memory."""

import collections
import contextlib
import itertools
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from time_dreamer import PLAIN, in_turns
from time_update import SPACES, hardware_line, seconds, spread

from dreamer_tf import cli
from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.envs.tasks import find_task
from dreamer_tf.numerics import runtime
from dreamer_tf.replay.episode_files import Episode, EpisodeFiles
from dreamer_tf.replay.episodes import EpisodeStore

CAP = 200e6
ROUNDS, UPDATES = 10, 64
MANY = 5000
LONG_RUN, LOOKS = 20_000, 10


def walker_episode(config: DreamerConfig) -> Episode:
    """Real frames, since the time to load them depends on how they compress."""
    actions = np.random.default_rng(0).uniform(-1, 1, (1000 // config.action_repeat + 1, 6))
    with contextlib.closing(find_task(config, 0).open()) as env:
        frames = [env.reset(seed=0)[0]["image"], *(env.step(a)[0]["image"] for a in actions[1:])]
    ones = np.ones(len(frames), np.float32)
    return {
        "image": np.stack(frames),
        "action": actions.astype("f"),
        "reward": ones,
        "discount": ones,
    }


def files_in(folder: Path) -> EpisodeFiles:
    return EpisodeFiles(folder / "episodes", folder / "index.npz", print)


def evenness(store: EpisodeStore, config: DreamerConfig) -> None:
    """Over one whole turn of the rotation."""
    rng, counts = np.random.default_rng(0), collections.Counter[float]()
    start, wrapped = store.state()["turn"], False
    tracemalloc.start()
    held = 0
    while not (wrapped and store.state()["turn"] >= start):
        counts.update(store.sample(rng)["reward"][0] for _ in range(config.batch_size))
        held, before = max(held, tracemalloc.get_traced_memory()[0]), store.state()["turn"]
        store.rotate(config.batch_size * config.batch_length)
        wrapped |= store.state()["turn"] < before
    tracemalloc.stop()
    mean, deviation = statistics.fmean(counts.values()), statistics.pstdev(counts.values())
    print(f"Most memory held   {held / 1e6:.0f} MB")
    print(
        f"Draws in one turn  {len(counts)} of {store.count} episodes, {mean:.0f} ± {deviation:.0f} "
        f"times each; chance alone gives ± {mean**0.5:.0f}",
        flush=True,
    )


def update_times(stores: list[EpisodeStore], config: DreamerConfig) -> None:
    runtime.start()
    from dreamer_tf import seeds
    from dreamer_tf.agents.dreamer.v1.method import DreamerMethod
    from dreamer_tf.engine.driver import finished
    from dreamer_tf.engine.updates import run_updates
    from dreamer_tf.guard.update.learner import Learner

    method = DreamerMethod(config, SPACES)
    learner = Learner(method.agent, 0)

    def update_all(batches: Sequence[Mapping[str, np.ndarray]]) -> list[dict[str, Any]]:
        return list(learner.update_all(batches))

    def one_round(store: EpisodeStore) -> float:
        replay = method.replay(store)
        draw = lambda n: replay.sample(seeds.generator(0, "replay", n))  # noqa: E731
        updates = run_updates(learner, UPDATES, draw, update_all, replay, prefetches=True)
        return seconds(lambda: finished(updates))

    rounds = [[one_round(store) for store in stores] for _ in range(ROUNDS + 1)][1:]
    ratios = [capped / free for capped, free in rounds]
    print(f"Update time        {spread(ratios, 3)} times that with all in memory", flush=True)


def resuming(source: Path, folder: Path) -> None:
    (folder / "episodes").mkdir(parents=True)
    for number, path in zip(range(MANY), itertools.cycle(source.glob("episodes/*"))):
        (folder / f"episodes/{number}.npz").hardlink_to(path)
    start = time.perf_counter()
    files = files_in(folder)
    without = time.perf_counter() - start
    files.flush()
    indexed = seconds(lambda: files_in(folder))
    print(f"Listing {MANY} episodes  {indexed:.2f} s, or {without:.2f} s without the index")


def long_run() -> None:
    """With no new data for so long, a value head that learnt would diverge, and be rolled back."""
    flags = ["--configs=debug", f"--pretrain={2 * LONG_RUN}", "--value_lr=0", *PLAIN]
    with in_turns("ours", LONG_RUN // LOOKS, flags) as turn:
        sizes = " ".join(f"{turn()['now'] / 1e6:.0f}" for _ in range(LOOKS + 1))
    print(f"MB after 1, then every {LONG_RUN // LOOKS} updates at debug sizes: {sizes}")


def main() -> None:
    config = cli.read_config(["--configs=cpu"])
    assert isinstance(config, DreamerConfig)
    print(hardware_line(), f"A cap of {CAP / 1e6:.0f} MB, at the cpu preset's sizes.", flush=True)
    episode = walker_episode(config)
    size = sum(array.nbytes for array in episode.values())
    with tempfile.TemporaryDirectory() as name:
        files = files_in(folder := Path(name))
        for tag in range(round(10 * CAP / size)):
            files.add(episode | {"reward": episode["reward"] * tag / 1000})
        files.flush()
        capped = EpisodeStore(files, ["image"], CAP // (size / len(episode["reward"])), 0)
        evenness(capped, config)
        free, rng = EpisodeStore(files, ["image"], np.inf, 0), np.random.default_rng(0)
        for _ in range(20 * free.count):  # Loads them all.
            free.sample(rng)
        update_times([capped, free], config)
        resuming(folder, folder / "many")
    long_run()


if __name__ == "__main__":
    main()
