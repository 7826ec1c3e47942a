"""A saved agent at work, in float32: playing episodes, or served as an export."""

import contextlib
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from dreamer_tf.agents import pools, versions
from dreamer_tf.agents.config import LoopConfig
from dreamer_tf.agents.episode_files import field
from dreamer_tf.agents.method import Method
from dreamer_tf.agents.rows import collector_of_rows
from dreamer_tf.agents.saved import Saved
from dreamer_tf.deploy.serving import Deterministic, Input, Serving
from dreamer_tf.engine.collector import PoolCollector
from dreamer_tf.engine.driver import finished
from dreamer_tf.engine.evaluation import Scored, play
from dreamer_tf.engine.options import EvaluationOptions
from dreamer_tf.envs.pool import EnvironmentPool, Outcome
from dreamer_tf.envs.sensors import Sensor, viewable
from dreamer_tf.envs.spaces import Spaces
from dreamer_tf.envs.tasks import Task
from dreamer_tf.guard.acting import Policy, PolicyRunner
from dreamer_tf.guard.watched import weights_of
from dreamer_tf.numerics import runtime
from dreamer_tf.runs.console import Console


def evaluate(saved: Saved, config: LoopConfig, task: Task, options: EvaluationOptions) -> Scored:
    console, size = Console(), min(config.envs, options.episodes)
    pool = pools.start(task.for_evaluation(), "evaluation", size, config, console)
    with contextlib.closing(pool):
        spaces = pools.spaces_like(saved.spaces or pools.spaces_of(pool, task, config), pool, task)
        step, method = _restored(saved, config, spaces)
        console.say(f"Evaluating the {options.policy} policy of step {step} on {config.task}.")
        policies: dict[str, Policy] = {
            "mode": method.evaluation_policy,
            "sample": method.sampling_policy,
            "deterministic": Deterministic(method.sampling_policy),
        }
        film = _Film(pool, spaces, rolling=options.video is not None)
        collector: PoolCollector = collector_of_rows(
            pool,
            spaces.image_sides,
            PolicyRunner(policies[options.policy], size, "evaluation policy"),
            config.seed,
            lambda: (collector.count,),
            episodes=options.episodes,
            watch=film.add,
        )
        episodes = finished(play(collector, options.episodes))
    rate = pool.metadata.get("render_fps")
    return Scored("", episodes, film.frames, rate and rate / config.action_repeat)


def serving(saved: Saved, config: LoopConfig, spaces: Spaces) -> tuple[Serving, dict[str, Any]]:
    step, method = _restored(saved, config, spaces)
    inputs = [
        Input(
            key,
            field(key),
            sensor.shape,
            sensor.dtype,
            functools.partial(sensor.prepared, xp=tf.experimental.numpy),
            functools.partial(_are_categories, sensor) if sensor.counts else None,
        )
        for key, sensor in spaces.sensors.items()
    ]
    details = {
        "action_repeat": config.action_repeat,
        "agent": config.agent,
        "step": step,
        "settings": config.stored(),
    }
    return Serving(method.sampling_policy, inputs, spaces.actions), details


def _are_categories(sensor: Sensor, raw: tf.Tensor) -> tf.Tensor:
    """Whether each row's entries are all valid categories. Another would be read as none."""
    values = tf.reshape(tf.cast(raw, tf.int64), [-1, len(sensor.counts)])
    within = (values >= sensor.starts) & (values < np.add(sensor.starts, sensor.counts))
    return tf.reduce_all(within, axis=1)


def _restored(saved: Saved, config: LoopConfig, spaces: Spaces) -> tuple[int, Method]:
    saved.require_made_for(spaces)
    runtime.set_precision("32")
    config = config.for_discrete_actions() if spaces.actions.discrete else config
    method = versions.build(config, spaces)
    step, weights = saved.weights(config, spaces, method)
    for name, weight in weights_of(method.agent.modules).items():
        weight.assign(weights[name])
    return step, method


class _Film:
    """The first environment's first episode: the image that is observed, or else its rendering."""

    def __init__(self, pool: EnvironmentPool, spaces: Spaces, rolling: bool) -> None:
        self.rolling = rolling
        self.frames: list[np.ndarray] = []
        self._pool, self._images = pool, spaces.images

    def add(self, index: int, outcome: Outcome) -> None:
        if index or not self.rolling:
            return
        self.rolling = not outcome.is_last
        for key, sensor in self._images.items():
            raw = outcome.observation[key]
            is_rgb = raw.dtype == np.uint8 and raw.shape[2:] == (3,) and not sensor.height_axis
            return self.frames.append(raw if is_rgb else viewable(sensor.prepared(raw[None]))[0])
        self.frames.append(np.array(self._pool.render(0)))
