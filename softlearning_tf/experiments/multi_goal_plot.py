"""Draws MultiGoal's paths, and the first critic with the policy's samples in four states."""

import pathlib

import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure

from dreamer_tf.engine.driver import finished
from dreamer_tf.numerics.noise import Noise
from softlearning_tf.experiments.environments import EDGE, GOALS
from softlearning_tf.experiments.trainer import TrialTrainer

_STATES = ((-2.5, 0.0), (0.0, 0.0), (2.5, 2.5), (-2.5, -2.5))
_SAMPLED_PATHS = 30


def save_plot(path: pathlib.Path, trainer: TrialTrainer) -> None:
    figure = Figure(figsize=(11, 5.4), layout="constrained")
    panels = figure.subplot_mosaic("PPab;PPcd")
    plane, networks = panels["P"], trainer.programs.agent

    xs, grid = _grid(EDGE, 100)
    distances = np.square(grid[:, None] - GOALS).sum(axis=2).min(axis=1)
    plane.contour(xs, xs, distances.reshape(100, 100), 20, colors="0.8", linewidths=0.6)
    act, evaluated = trainer.programs.sampling, trainer.evaluation_paths
    sampled = [finished(trainer.rollout(act, "plot", n)).episodes[0] for n in range(_SAMPLED_PATHS)]
    for label, color, paths in (("sampled", "C0", sampled), ("evaluation", "C1", evaluated)):
        for number, episode in enumerate(paths):
            positions = episode.steps.observation["observations"]
            plane.plot(*positions.T, color=color, lw=1, alpha=0.7, label=None if number else label)
    plane.plot(*GOALS.T, "o", color="C3", label="goals")
    plane.set(title=f"Paths after {trainer.counters.steps} steps", aspect="equal")
    plane.legend(loc="upper right")

    xs, grid = _grid(1, 50)
    for name, state in zip("abcd", _STATES, strict=True):
        seen = tf.constant([state] * len(grid))
        values = networks.critics[0]({"observations": seen}, tf.constant(grid)).numpy()
        choices = networks.policy({"observations": seen[:100]})
        actions, _ = choices.sample_with_log_prob(Noise(tf.zeros(2, tf.int64)))
        panels[name].contour(xs, xs, values.reshape(50, 50), 20, linewidths=0.8)
        panels[name].plot(*actions.numpy().T, ".", color="C0", markersize=3)
        panels[name].set_title(f"Q and actions at {state}", size=9)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)


def _grid(edge: float, side: int) -> tuple[np.ndarray, np.ndarray]:
    xs = np.linspace(-edge, edge, side, dtype=np.float32)
    return xs, np.stack(np.meshgrid(xs, xs), axis=-1).reshape(-1, 2)
