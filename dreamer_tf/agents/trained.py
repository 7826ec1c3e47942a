"""What is done with a saved agent: evaluating and exporting it, both in float32."""

import contextlib
import functools
import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from dreamer_tf.agents import pools
from dreamer_tf.agents.collector import Collector, Finished
from dreamer_tf.agents.config import EvaluationConfig
from dreamer_tf.agents.episode_files import field
from dreamer_tf.agents.method import Build, Config, Method
from dreamer_tf.agents.saved import Saved
from dreamer_tf.deploy import saved_model
from dreamer_tf.deploy.serving import Deterministic, Input, Serving
from dreamer_tf.envs.pool import EnvironmentPool, Observation
from dreamer_tf.envs.sensors import Sensor, viewable
from dreamer_tf.envs.spaces import Spaces
from dreamer_tf.envs.tasks import Task
from dreamer_tf.guard.acting import Policy, PolicyRunner
from dreamer_tf.guard.watched import weights_of
from dreamer_tf.numerics import runtime
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.metrics import describe_returns
from dreamer_tf.runs.video import write_video


def evaluate(
    saved: Saved, config: Config, build: Build[Config], task: Task, options: EvaluationConfig
) -> list[float]:
    """Prints and returns each episode's return."""
    with contextlib.ExitStack() as stack:
        console = stack.enter_context(contextlib.closing(Console()))
        if options.video:
            options.video.parent.mkdir(parents=True, exist_ok=True)  # Or fail before the work.
        size = min(config.envs, options.episodes)
        pool = pools.start(task.for_evaluation(), "evaluation", size, config, console)
        stack.callback(pool.close)
        spaces = pools.spaces_like(saved.spaces or pools.spaces_of(pool, task, config), pool, task)
        step, method = _restored(saved, config, build, spaces)
        console.say(f"Evaluating the {options.policy} policy of step {step} on {config.task}.")
        policies: dict[str, Policy] = {
            "mode": method.evaluation_policy,
            "sample": method.sampling_policy,
            "deterministic": Deterministic(method.sampling_policy),
        }
        act = PolicyRunner(policies[options.policy], size, "evaluation policy")
        film = _Film(pool, spaces, rolling=options.video is not None)
        collector = Collector(
            pool, spaces.image_sides, act, config.seed, options.episodes, film.add
        )
        finished: list[Finished] = []
        for t in itertools.takewhile(lambda _: not collector.is_done, itertools.count()):
            for result in collector.step(t):
                finished.append(result)
                film.rolling &= result.source != 0
                actions = len(result.episode["reward"]) - 1
                console.say(
                    f"Episode {len(finished)}: return {result.score:.1f} after {actions} actions."
                )
        console.say(_summary(finished))
        if options.video:
            rate = pool.metadata.get("render_fps")
            write_video(options.video, film.frames, rate and rate / config.action_repeat)
            console.say(f"Saved {options.video}")
    return [result.score for result in finished]


def export(
    saved: Saved,
    config: Config,
    build: Build[Config],
    spaces: Spaces,
    directory: Path,
    chosen: bool,
) -> None:
    step, method = _restored(saved, config, build, spaces)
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
        "chosen": chosen,
        "settings": config.stored(),
    }
    saved_model.write(Serving(method.sampling_policy, inputs, spaces.actions), directory, details)
    print(f"Exported the policy of step {step} to {directory}", flush=True)


def _are_categories(sensor: Sensor, raw: tf.Tensor) -> tf.Tensor:
    """By row, whether every entry is one of its categories. Another would be read as none."""
    values = tf.reshape(tf.cast(raw, tf.int64), [-1, len(sensor.counts)])
    within = (values >= sensor.starts) & (values < np.add(sensor.starts, sensor.counts))
    return tf.reduce_all(within, axis=1)


def _restored(
    saved: Saved, config: Config, build: Build[Config], spaces: Spaces
) -> tuple[int, Method]:
    saved.require_made_for(spaces)
    runtime.set_precision("32")
    config = config.for_discrete_actions() if spaces.actions.discrete else config
    method = build(config, spaces)
    step, weights = saved.weights(config, spaces, method)
    for name, weight in weights_of(method.agent.modules).items():
        weight.assign(weights[name])
    return step, method


def _summary(finished: Sequence[Finished]) -> str:
    scores = [result.score for result in finished]
    keys = dict.fromkeys(key for result in finished for key in result.info)
    means = (
        f" Mean {key} {statistics.fmean(r.info[key] for r in finished if key in r.info):.3g}."
        for key in keys
    )
    return describe_returns(scores) + "".join(means)


class _Film:
    """The first environment while `rolling`: the image that is observed, or else its rendering."""

    def __init__(self, pool: EnvironmentPool, spaces: Spaces, rolling: bool) -> None:
        self.rolling = rolling
        self.frames: list[np.ndarray] = []
        self._pool, self._images = pool, spaces.images

    def add(self, index: int, observation: Observation) -> None:
        if index or not self.rolling:
            return
        for key, sensor in self._images.items():
            raw = observation[key]
            is_rgb = raw.dtype == np.uint8 and raw.shape[2:] == (3,) and not sensor.height_axis
            return self.frames.append(raw if is_rgb else viewable(sensor.prepared(raw[None]))[0])
        self.frames.append(np.array(self._pool.render(0)))
