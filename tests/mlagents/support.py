"""Small behaviours, demos, configurations and commands."""

import types

import numpy as np
import pytest
import yaml
from learning_mlagents import free_port, write_player

from dreamer_tf.engine.driver import finished
from dreamer_tf.engine.stored_run import Checkpoint
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.steps import Steps, objects
from dreamer_tf.runs.console import Console
from softlearning_tf import cli
from softlearning_tf.mlagents import demos
from softlearning_tf.mlagents.arena import Behavior, GameArena
from softlearning_tf.mlagents.command import read_run
from softlearning_tf.mlagents.curriculum import Curriculum
from softlearning_tf.mlagents.document import merged
from softlearning_tf.mlagents.games import AGENT_ID, GAME, TEAM, sensor, spec_of
from softlearning_tf.mlagents.groups import MATES, ungrouped
from softlearning_tf.mlagents.ppo.trainer import OnPolicyTrainer
from softlearning_tf.mlagents.rows import MASKS
from softlearning_tf.mlagents.sac.trainer import SACTrainer
from softlearning_tf.mlagents.self_play import League
from softlearning_tf.mlagents.trainer import Shared
from tests.support import ROOT

SAMPLES = ROOT.parent / "shared/mlagents"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="Unity's sample files are absent")


def described(sensors, continuous, branches):
    return spec_of(sensors, Actions.from_sizes(continuous, branches))


HYBRID_SENSORS = sensor((3,)), sensor((5, 6, 4), "uint8"), sensor((0,)), sensor((2,))
HYBRID = described(HYBRID_SENSORS, 2, (3, 2))
WON = {"is_last": True, "is_terminal": True}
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


def observations_for(spec, rng, *rows):
    return [
        rng.integers(256, size=(*rows, *s.shape), dtype=np.uint8)
        if s.dtype == "uint8"
        else rng.random((*rows, *s.shape), np.float32)
        for s in spec.observations.values()
    ]


def flat_action(spec, values, choices):
    parts = (np.arange(n) == x for n, x in zip(spec.actions.counts, choices, strict=True))
    return np.concatenate([values, *parts]).astype(np.float32)


def random_action(spec, rng):
    choices = [rng.integers(count) for count in spec.actions.counts]
    return flat_action(spec, rng.uniform(-1, 1, spec.actions.continuous), choices)


def row(spec, seen, id=0, team=0, mates=(), extras=None, **fields):
    """The `Steps` of one agent, as the arena gives them."""
    own = {"action": np.zeros(spec.actions.size, "f")}
    mask = np.array(fields.pop("mask", [True] * sum(spec.actions.counts)), bool)
    columns = {key: np.array([value]) for key, value in (own | fields).items()}
    named = {AGENT_ID: id, GAME: 0, TEAM: team, MASKS: mask, **(extras or {})}
    extras = ungrouped(1) | {k: np.array([x]) for k, x in named.items()} | {MATES: objects([mates])}
    observation = {str(index): np.array([x]) for index, x in enumerate(seen)}
    return Steps.of([id], observation, extras=extras, **columns)


def write_demo(path, spec, episodes=((3, False), (2, True))):
    """Episodes of so many steps, cut by a time limit or not. Record t has the reward t."""
    rng, rows = np.random.default_rng(0), []
    for length, interrupted in episodes:
        for t in range(length + 1):
            fields = {
                "mask": rng.random(sum(spec.actions.counts)) < 0.8,
                "reward": float(len(rows)),
            }
            fields |= {"is_last": t == length, "is_terminal": t == length and not interrupted}
            seen = observations_for(spec, rng)
            rows.append(
                row(spec, seen, **fields, **({"action": random_action(spec, rng)} if t else {}))
            )
    demos.write(path, "Game?team=0", spec, steps := Steps.concatenate(rows))
    return steps


def write_config(folder, names=("Follow",), settings=None, **top):
    is_sac = (settings or {}).get("trainer_type", "sac") == "sac"
    behaviors = {name: merged(TINY if is_sac else TINY_PPO, settings) for name in names}
    (path := folder / "config.yaml").write_text(yaml.safe_dump({"behaviors": behaviors, **top}))
    return path


def trainer_for(config, name, spec, teams=(0,), image_order="channels_last"):
    """`config` is a YAML file."""
    flags = {"results_dir": config.parent, "force": True, "seed": 0, "precision": "32"}
    run = read_run(flags, [str(config)])
    run.results.logs.mkdir(parents=True, exist_ok=True)
    shared = Shared(Curriculum(run.document, {}), League(lambda _: teams, []))
    game = types.SimpleNamespace(boxes={}, barracuda=False, faults=0, image_order=image_order)
    arena = GameArena([game], print, 0)
    arena.behaviors[name], settings = Behavior(spec, False), run.document.behaviors[name]
    kind = SACTrainer if settings.trainer_type == "sac" else OnPolicyTrainer
    return kind(run, name, settings, arena, False, Console(), shared)


def resume(trainer, path):
    """Returns the checkpoint's state."""
    trainer.resume(checkpoint := Checkpoint.read(path, "mlagents"))
    return checkpoint.state


def played(trainer, steps, id=0, team=0, goes_on=False, seen=None, **last):
    """A trajectory of the trainer's own actions on random observations, each of which pays 1.

    It begins an episode, unless the agent's last one `goes_on`. `last` is for its last row.
    """
    spec, collector, rng = trainer.spec, trainer.collector, np.random.default_rng(0)
    seen = seen or [observations_for(spec, rng) for _ in range(steps + 1)]
    collector._horizon = steps  # An episode that goes on must have had as many.
    if goes_on:
        collector._waiting = [row(spec, seen[0], id, team)]
    else:
        collector.add(row(spec, seen[0], id, team, is_first=True))
    for step in range(1, steps + 1):
        _, [action] = collector.decide()
        fields = {"action": action, "reward": 1.0} | (last if step == steps else {})
        _, ended = collector.add(row(spec, seen[step], id, team, **fields))
    collector._waiting = []  # So that no later call acts for this agent.
    return ended[0]


def feed(trainer, steps, **options):
    trainer.take(played(trainer, steps, **options))
    finished(trainer.due())


def noting(trainer, batches):
    """Stands in for the trainer's `update`, and only keeps the batches."""

    def update(some):
        batches.extend(some)
        trainer.learner.updates += len(some)
        return [{}] * len(some)

    return update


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
