"""Small behaviours, demos, configurations and commands."""

import numpy as np
import pytest
import yaml
from learning_mlagents import free_port, write_player

from dreamer_tf.engine.collector import Trajectory
from dreamer_tf.engine.driver import finished
from dreamer_tf.envs.arena import AgentId
from dreamer_tf.runs.console import Console
from softlearning_tf import cli
from softlearning_tf.mlagents import demos
from softlearning_tf.mlagents.behavior import Behavior, Entry, ObservationSpec
from softlearning_tf.mlagents.command import read_run
from softlearning_tf.mlagents.curriculum import Curriculum
from softlearning_tf.mlagents.document import merged
from softlearning_tf.mlagents.self_play import League
from softlearning_tf.mlagents.trainer import Shared, Trainer
from tests.support import ROOT

SAMPLES = ROOT.parent / "shared/mlagents"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="Unity's sample files are absent")

HYBRID = Behavior(
    (
        ObservationSpec((3,)),
        ObservationSpec((5, 6, 4), "uint8"),
        ObservationSpec((0,)),
        ObservationSpec((2,)),
    ),
    2,
    (3, 2),
)
TINY = {
    "trainer_type": "sac",
    "max_steps": 100,
    "time_horizon": 7,
    "summary_freq": 50,
    "network_settings": {"hidden_units": 8, "num_layers": 1},
    "hyperparameters": {"batch_size": 8, "buffer_size": 64, "steps_per_update": 10},
}
TINY_PPO = TINY | {
    "trainer_type": "ppo",
    "hyperparameters": {"batch_size": 8, "buffer_size": 20, "num_epoch": 2},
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
    is_sac = (settings or {}).get("trainer_type", "sac") == "sac"
    behaviors = {name: merged(TINY if is_sac else TINY_PPO, settings) for name in names}
    (path := folder / "config.yaml").write_text(yaml.safe_dump({"behaviors": behaviors, **top}))
    return path


def trainer_for(config, name, behavior, teams=(0,)):
    """`config` is a YAML file."""
    flags = {"results_dir": config.parent, "force": True, "seed": 0, "precision": "32"}
    run = read_run(flags, [str(config)])
    run.results.logs.mkdir(parents=True, exist_ok=True)
    shared = Shared(Curriculum(run.document), League(lambda _: teams))
    settings = run.document.behaviors[name]
    return Trainer(run, name, settings, behavior, False, Console(), {}, shared)


def played(trainer, steps, episode=0, team=0, rng=None, **last):
    """A trajectory of the trainer's own actions on random observations, each of which pays 1."""
    behavior, rng = trainer.behavior, rng or np.random.default_rng(0)
    allowed = np.ones(sum(behavior.branches), bool)
    trajectory = Trajectory(
        AgentId(0, trainer.name, (f"{trainer.name}?team={team}", 0)), episode, []
    )
    for step in range(steps + 1):
        trajectory.steps.append(Entry(0, observations_for(behavior, rng), 1, False, False, allowed))
        if step < steps:
            trajectory.actions.extend(trainer.act([trajectory]))
    trajectory.steps[-1] = trajectory.steps[-1]._replace(**last)
    return trajectory


def feed(trainer, steps, **options):
    trainer.take(played(trainer, steps, **options))
    finished(trainer.due())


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
