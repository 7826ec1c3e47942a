"""Small behaviours, demos, configurations and commands."""

import numpy as np
import pytest
import yaml
from learning_mlagents import free_port, write_player

from softlearning_tf import cli
from softlearning_tf.mlagents import demos
from softlearning_tf.mlagents.behavior import Behavior, Entry, Sensor
from softlearning_tf.mlagents.document import merged
from tests.support import ROOT

SAMPLES = ROOT.parent / "shared/mlagents"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="Unity's sample files are absent")

HYBRID = Behavior((Sensor((3,)), Sensor((5, 6, 4), "uint8"), Sensor((0,)), Sensor((2,))), 2, (3, 2))
TINY = {
    "trainer_type": "sac",
    "max_steps": 100,
    "time_horizon": 7,
    "summary_freq": 50,
    "network_settings": {"hidden_units": 8, "num_layers": 1},
    "hyperparameters": {"batch_size": 8, "buffer_size": 64, "steps_per_update": 10},
}


def observations_for(behavior, rng, *rows):
    return [
        rng.integers(256, size=(*rows, *s.shape), dtype=np.uint8)
        if s.dtype == "uint8"
        else rng.random((*rows, *s.shape), np.float32)
        for s in behavior.sensors
    ]


def random_action(behavior, rng):
    choices = [rng.integers(count) for count in behavior.branches]
    return behavior.flat_action(rng.uniform(-1, 1, behavior.continuous), choices)


def write_demo(path, behavior, episodes=((3, False), (2, True))):
    """Episodes of so many steps, cut by a time limit or not. Record t has the reward t."""
    rng, records = np.random.default_rng(0), []
    for length, interrupted in episodes:
        for t in range(length + 1):
            ends, allowed = t == length, rng.random(sum(behavior.branches)) < 0.8
            seen = observations_for(behavior, rng)
            entry = Entry(1, seen, float(len(records)), ends, ends and interrupted, allowed)
            records.append((entry, random_action(behavior, rng) if t else None))
    demos.write(path, "Game?team=0", behavior, records)
    return records


def write_config(folder, names=("Follow",), settings=None, **top):
    behaviors = {name: merged(TINY, settings) for name in names}
    (path := folder / "config.yaml").write_text(yaml.safe_dump({"behaviors": behaviors, **top}))
    return path


def command(folder, *words, player=None):
    """In this process. `player` holds the fake player's own arguments."""
    words = [*words, f"--results-dir={folder}"]
    if player is not None:
        words += [
            f"--env={write_player(folder)}",
            f"--base-port={free_port()}",
            "--env-args",
            *player,
        ]
    return cli.main(["mlagents", *map(str, words)])
