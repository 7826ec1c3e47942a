"""Opens a task's environments as the settings ask."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.engine.session import Session
from dreamer_tf.engine.trainer import Environments
from dreamer_tf.envs.config import is_users
from dreamer_tf.envs.observations import LEFT_OUT
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.spec import MASK, Spec, describe_observations
from dreamer_tf.envs.steps import Steps
from dreamer_tf.envs.tasks import Task
from dreamer_tf.errors import SimulatorError, Unrecoverable, UsageError
from dreamer_tf.runs.console import Console

_TRIAL_ROWS = 100


def open_all(
    task: Task, config: LoopConfig, session: Session, say: Callable[[str], None]
) -> tuple[Environments, Spec]:
    """Opens a run's pools in `session`. If `envs` is unset, a batched simulator sets the size."""

    def opened(recipe: Task, role: str, size: int) -> EnvironmentPool:
        pool = start(recipe, role, size, config, session.console, session.check_stop, say)
        return session.opened(pool)

    envs, other = Environments(), task.for_evaluation()
    if not config.offline:
        envs = Environments(pool := opened(task, "training", config.envs))
        config = config.model_copy(update={"envs": pool.size})
        pool.constant_check.has_rewards = config.needs_rewards
    size = min(config.envs, config.evaluation_episodes)
    if config.offline:
        envs = Environments(evaluation=opened(other, "evaluation", size or 1))
    spaces = spaces_of(envs.pools[0], task, config, say)
    if size and envs.training and config.is_real_time and not config.eval_env_kwargs:
        envs = envs._replace(evaluation=envs.training)
    elif size and envs.training:
        envs = envs._replace(evaluation=(pool := opened(other, "evaluation", size)))
        spaces.require_compatible(spaces_like(spaces, pool, other), "in evaluation it has")
    if config.replay_asks_environment and config.is_real_time:  # It is only asked at rest.
        envs = envs._replace(goals=envs.pools[0])
    elif config.replay_asks_environment:
        envs = envs.with_goals(opened(task, "hindsight", 1), config.seed)
    if is_users(config.task):
        say(describe_observations(spaces.observations) + envs.pools[0].metadata[LEFT_OUT])
    return envs, spaces


def start(
    task: Task,
    role: str,
    size: int,
    config: LoopConfig,
    console: Console,
    check_stop: Callable[[], None] = lambda: None,
    say: Callable[[str], None] | None = None,
) -> EnvironmentPool:
    """Opens `size` copies of the task, or as many as its factory puts into a batch."""
    options: dict[str, Any] = config.pool_options | {"check_stop": check_stop}
    may_batch = config.parallel == "none" and not config.replay_asks_environment
    if task.vector and size > 1 and may_batch and _is_same_task(task, task.batched(), options):
        task = task.batched()
    options.update(parallel=config.parallel, is_robot=config.is_real_time, warn=console.warn)
    pool = EnvironmentPool(dataclasses.replace(task, copies=size).open, role, size, **options)
    if pool.is_batch and (objection := _objection(pool, size, config)):
        pool.close()
        raise UsageError(f"{task.name} is a batch of {pool.size} environments, {objection}.")
    for notice in pool.metadata["notices"] if role != "hindsight" else ():
        (say or console.say)(f"The {role} environment {notice}")
    return pool


def _objection(batch: EnvironmentPool, size: int, config: LoopConfig) -> str | None:
    """Returns why the settings do not fit a batched simulator, as a sentence's end, or None."""
    if config.is_real_time or config.replay_asks_environment:
        flag = f"--updates_when {config.updates_when}" if config.is_real_time else "--hindsight"
        return f"but {flag} needs separate ones. Return one environment"
    has_own_size = batch.role == "evaluation" and "num_envs" in config.eval_env_kwargs
    if "envs" in config.model_fields_set and not (
        batch.size in (size, config.envs) or has_own_size
    ):
        return (
            f"but --envs is {config.envs}. Give --envs {batch.size}, or give the function a "
            "parameter num_envs, which then gets that number"
        )
    return None


def _is_same_task(single: Task, batched: Task, options: Mapping[str, Any]) -> bool:
    """Whether both forms of a task have the same spaces, and the same steps in a seeded trial."""
    options = {**options, "max_faults": 0, "warn": lambda _: None}
    with (
        contextlib.ExitStack() as stack,
        contextlib.suppress(UsageError, SimulatorError, Unrecoverable),
    ):
        pools = [
            stack.enter_context(contextlib.closing(EnvironmentPool(x.open, "trial", 1, **options)))
            for x in (single, batched)
        ]
        forms = [(x.observation_spaces, x.actions, x.metadata["time_limit"]) for x in pools]
        if forms[0] != forms[1]:
            return False
        ours, theirs = (_trial(pool).replace(info=np.zeros(1)).columns() for pool in pools)
        return all(np.allclose(ours[key], theirs[key], atol=1e-5) for key in ours)
    return False


def _trial(pool: EnvironmentPool) -> Steps:
    """Returns the rows of some random actions, which are the same each time."""
    rows, rng = list[Steps](), np.random.default_rng(0)
    while len(rows) < _TRIAL_ROWS:
        if not rows or rows[-1].is_last[0]:
            rows.append(pool.begin([0], lambda _: len(rows)))
        else:
            rows.append(pool.step([0], pool.actions.random(1, rng, rows[-1].observation.get(MASK))))
    return Steps.concatenate(rows)


def spaces_like(trained: Spec, pool: EnvironmentPool, task: Task) -> Spec:
    """Returns the pool's spaces, with images resized as in `trained`."""
    sides = trained.image_sides
    return Spec.from_gym(pool.observation_spaces, pool.actions, task.observation, sides)


def spaces_of(
    pool: EnvironmentPool, task: Task, config: LoopConfig, say: Callable[[str], None] | None = None
) -> Spec:
    """Returns the pool's spec. `say` gets the notice on resized images, if there is one."""
    given = pool.observation_spaces, pool.actions, task.observation
    spaces = Spec.from_gym(*given)
    if not spaces.images:
        return spaces
    sides, notice = config.image_sides({image.raw_sides for image in spaces.images.values()})
    if say and notice:
        say(notice)
    return Spec.from_gym(*given, sides)
