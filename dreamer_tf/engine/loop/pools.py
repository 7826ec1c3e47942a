"""Opens a task's environments as the settings ask."""

from collections.abc import Callable

from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.engine.session import Session
from dreamer_tf.engine.trainer import Environments, pool_options
from dreamer_tf.envs.config import is_users
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.spec import Spec, describe_observations
from dreamer_tf.envs.tasks import DEFAULT_TIME_LIMIT, Task
from dreamer_tf.runs.console import Console


def open_all(
    task: Task, config: LoopConfig, session: Session, say: Callable[[str], None]
) -> tuple[Environments, Spec]:
    """Opens a run's pools in `session`."""

    def opened(recipe: Task, role: str, size: int) -> EnvironmentPool:
        pool = start(recipe, role, size, config, session.console, session.check_stop, say)
        return session.opened(pool)

    size, other = min(config.envs, config.evaluation_episodes), task.for_evaluation()
    if config.offline:
        envs = Environments(evaluation=opened(other, "evaluation", size or 1))
    else:
        envs = Environments(opened(task, "training", config.envs))
    spaces = spaces_of(envs.pools[0], task, config, say)
    if size and envs.training and config.is_real_time and not config.eval_env_kwargs:
        envs = envs._replace(evaluation=envs.training)
    elif size and envs.training:
        envs = envs._replace(evaluation=(pool := opened(other, "evaluation", size)))
        spaces.require_compatible(spaces_like(spaces, pool, other), "in evaluation it has")
    if config.replay_asks_environment and config.is_real_time:  # It is asked only while at rest.
        envs = envs._replace(goals=envs.pools[0])
    elif config.replay_asks_environment:
        envs = envs.with_goals(opened(task, "hindsight", 1), config.seed)
    if is_users(config.task):
        say(describe_observations(spaces.observations))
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
    options = pool_options(config)
    options.update(parallel=config.parallel, check_stop=check_stop, is_robot=config.is_real_time)
    pool = EnvironmentPool(task.open, role, size, warn=console.warn, **options)
    if pool.metadata["time_limit"] is None and role != "hindsight":
        (say or console.say)(
            f"The {role} environment declares no time limit, so its episodes end after "
            f"{DEFAULT_TIME_LIMIT} steps at the latest (--time_limit)."
        )
    return pool


def spaces_like(trained: Spec, pool: EnvironmentPool, task: Task) -> Spec:
    """The pool's spaces, with images resized as in `trained`."""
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
