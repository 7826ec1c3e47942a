"""Times the loading of a million steps in each published layout, and of 50,000 short episodes.

Each loads in a process of its own, whose memory is counted above what it had when idle.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from peak_memory import peak_bytes

from dreamer_tf.engine.loop import agents
from dreamer_tf.replay.datasets.loading import load

Arrays = dict[str, np.ndarray]

LONG, SHORT = 200, 20  # Rows of an episode.


def d4rl(folder: Path, arrays: Arrays) -> None:
    rows = np.arange(len(arrays["rewards"]))
    with h5py.File(folder / "data.hdf5", "w") as file:
        file.update(arrays | {"timeouts": rows % LONG == LONG - 1})


def robomimic(folder: Path, arrays: Arrays) -> None:
    with h5py.File(folder / "data.hdf5", "w") as file:
        for start in range(0, len(arrays["rewards"]), LONG):
            demo = {key: x[start : start + LONG] for key, x in arrays.items()}
            demo["obs/state"] = demo.pop("observations")
            file.create_group(f"data/demo_{start // LONG}").update(demo)


def lerobot(folder: Path, arrays: Arrays) -> None:
    (folder / "meta").mkdir()
    (folder / "data/chunk-000").mkdir(parents=True)
    (folder / "meta/info.json").write_text(json.dumps({"codebase_version": "v3.0", "features": {}}))
    episodes, frames = np.divmod(np.arange(len(arrays["rewards"])), LONG)
    table = {"episode_index": episodes, "frame_index": frames, "next.reward": arrays["rewards"]}
    for name, x in (("observation.state", arrays["observations"]), ("action", arrays["actions"])):
        table[name] = pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])
    pq.write_table(pa.table(table), folder / "data/chunk-000/file-000.parquet")


def short_episodes(folder: Path, arrays: Arrays) -> None:
    for start in range(0, len(arrays["rewards"]), SHORT):
        state, action, reward = (x[start : start + SHORT].copy() for x in arrays.values())
        action[0] = reward[0] = 0
        np.savez(folder / f"{start:09}.npz", state=state, action=action, reward=reward)


def loading(folder: str) -> tuple[int, float, float, int]:
    """Returns the episodes, the seconds by the clock and of the processor, and the added bytes."""
    flags = {"agent": "sac", "task": "none", "offline": True, "updates": 1, "dataset": folder}
    config = agents.config_from(flags)
    idle, clock, processor = peak_bytes(), time.monotonic(), time.process_time()
    _, dataset = load(config, None, lambda _: None, lambda: None)
    seconds = time.monotonic() - clock, time.process_time() - processor
    return len(dataset.entries), *seconds, peak_bytes() - idle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10**6, help=f"a multiple of {LONG}")
    rows, rng = parser.parse_args().rows, np.random.default_rng(0)
    shapes = {"observations": (rows, 17), "actions": (rows, 6), "rewards": (rows,)}
    arrays = {key: rng.random(shape, np.float32) for key, shape in shapes.items()}
    size, spawn = sum(x.nbytes for x in arrays.values()), multiprocessing.get_context("spawn")
    print(f"{rows} rows, {size / 1e6:.0f} MB")
    for write in (d4rl, robomimic, lerobot, short_episodes):
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), arrays)
            with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
                episodes, clock, processor, memory = pool.submit(loading, folder).result()
        print(
            f"{write.__name__:15}{episodes:6} episodes, {clock:4.1f} s ({processor:4.1f} s of the "
            f"processor), {memory / 1e6:3.0f} MB ({memory / size:.1f} times the data)"
        )


if __name__ == "__main__":
    main()
