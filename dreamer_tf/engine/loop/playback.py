"""Runs a saved agent in float32, to play episodes or to be exported."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dreamer_tf import signals
from dreamer_tf.deploy.serving import Deterministic, Input, Serving
from dreamer_tf.engine.driver import finished
from dreamer_tf.engine.evaluation import Scored, VideoRecorder, play
from dreamer_tf.engine.loop import agents
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.engine.loop.method import Method
from dreamer_tf.engine.loop.recording import Recording
from dreamer_tf.engine.loop.trainer import episode_collector
from dreamer_tf.engine.options import EvaluationOptions
from dreamer_tf.envs.images import viewable
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.spec import ObservationSpec, Spec
from dreamer_tf.envs.steps import Trajectory
from dreamer_tf.guard.update.acting import Policy, PolicyRunner
from dreamer_tf.guard.update.watched import weights_of
from dreamer_tf.numerics import runtime
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.replay.episode_files import field
from dreamer_tf.runs.console import Console


class Player:
    """An agent's `Method` in float32, with the graphs that it has traced so far.

    Attributes:
        step: The step at which its weights were saved.
        bounds: The outlier bounds that are applied to its observations.
    """

    def __init__(self, method: Method, config: LoopConfig, spaces: Spec, step: int) -> None:
        self.method, self.config, self.spaces, self.step = method, config, spaces, step
        self.weights, self.bounds = weights_of(method.agent.modules), OutlierBounds(0)
        self._runners: dict[tuple[str, int], PolicyRunner] = {}

    @classmethod
    def new(cls, config: LoopConfig, spaces: Spec) -> "Player":
        """Builds a player whose weights are yet to be loaded."""
        fitted = config.fitted_to(spaces).model_copy(update={"lr_schedule": None})  # Never called.
        with runtime.in_float32():
            return cls(agents.build(fitted, spaces), config, spaces, 0)

    def evaluate(self, pool: EnvironmentPool, options: EvaluationOptions) -> Scored:
        """Plays episodes in `pool`, whose spaces must fit, with a video or a dataset if asked."""
        config = self.config
        when = "" if config.offline else f" of step {self.step}"
        Console().say(f"Evaluating the {options.policy} policy{when} on {config.task}.")
        recorder = VideoRecorder(pool, _observed_frame(pool, self.spaces))
        recorder.is_recording = options.video is not None
        recording = options.record and Recording(options.record, config.action_repeat)
        earlier = (recording.earlier,) if recording and recording.earlier else ()
        collector = episode_collector(
            pool,
            self.spaces,
            self.bounds.before(self._runner(options.policy, pool.size)),
            config.seed,
            lambda its: (its.count, *earlier),  # A further recording plays other episodes.
            lambda steps: recorder(Recording.keep_raw(steps) if recording else steps),
            episodes=options.episodes,
        )
        with contextlib.ExitStack() as stack:
            if recording:
                stack.callback(recording.close)
            check_stop = stack.enter_context(signals.deferred()) if config.is_real_time else None
            if check_stop:
                stack.callback(pool.halt, config.seed)

            def take(episode: Trajectory) -> None:
                if recording:
                    recording.add(episode, pool.actions)

            episodes = finished(play(collector, options.episodes, take), check_stop)
        if recording and recording.copies:
            Console().warn(
                f"{options.record} already held {recording.copies} of these episodes, so they were "
                "not added again. For other ones, let the environment vary or give --policy sample."
            )
        rate = pool.metadata.get("render_fps")
        return Scored("", episodes, recorder.frames, rate and rate / config.action_repeat)

    def serving(self) -> tuple[Serving, dict[str, Any]]:
        """Returns what an export computes, and the details for its description."""
        inputs = [Input(key, field(key), each) for key, each in self.spaces.observations.items()]
        config, method = self.config, self.method
        details = {
            "action_repeat": config.action_repeat,
            "agent": config.agent,
            "step": self.step,
            "settings": config.stored(),
        }
        served = Serving(
            method.sampling_policy,
            inputs,
            self.spaces.actions,
            dynamics=method.dynamics,
            limits=self.bounds.limits,
        )
        return served, details

    def _runner(self, kind: str, size: int) -> PolicyRunner:
        if (kind, size) not in self._runners:
            policies: dict[str, Policy] = {
                "mode": self.method.evaluation_policy,
                "sample": self.method.sampling_policy,
                "deterministic": Deterministic(self.method.sampling_policy),
            }
            self._runners[kind, size] = PolicyRunner(policies[kind], size, "evaluation policy")
        return self._runners[kind, size]


def _observed_frame(
    pool: EnvironmentPool, spaces: Spec
) -> Callable[[Mapping[str, np.ndarray]], np.ndarray] | None:
    """Returns the function that makes a video's frame of the first image, or None without one."""
    if (key := next(iter(spaces.images), None)) is None:
        return None
    sensor = ObservationSpec.from_gym(key, pool.observation_spaces[key], spaces.image_sides)

    def frame(observation: Mapping[str, np.ndarray]) -> np.ndarray:
        raw = observation[key]
        is_rgb = raw.dtype == np.uint8 and raw.shape[2:] == (3,) and not sensor.height_axis
        return raw if is_rgb else viewable(sensor.prepared(raw[None]))[0]

    return frame
