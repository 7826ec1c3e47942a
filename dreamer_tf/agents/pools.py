"""Opens a task's environments as the settings ask."""

from collections.abc import Callable

from dreamer_tf.agents.config import LoopConfig
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.spaces import Spaces
from dreamer_tf.envs.tasks import DEFAULT_TIME_LIMIT, Task
from dreamer_tf.runs.console import Console


def start(
    task: Task,
    role: str,
    size: int,
    config: LoopConfig,
    console: Console,
    check_stop: Callable[[], None] = lambda: None,
    say: Callable[[str], None] | None = None,
) -> EnvironmentPool:
    pool = EnvironmentPool(
        task.open,
        role,
        size,
        parallel=config.parallel,
        timeout=config.env_timeout,
        warn=console.warn,
        check_stop=check_stop,
        max_faults=config.max_env_faults,
        checked=config.check_numerics != "off",
        outlier_factor=config.outlier_factor,
    )
    if pool.metadata["time_limit"] is None:
        (say or console.say)(
            f"The {role} environment declares no time limit, so its episodes end after "
            f"{DEFAULT_TIME_LIMIT} steps at the latest (--time_limit)."
        )
    return pool


def spaces_like(trained: Spaces, pool: EnvironmentPool, task: Task) -> Spaces:
    """The pool's spaces, with images resized as in `trained`."""
    return Spaces.of(pool.observation_spaces, pool.actions, task.observation, trained.image_sides)


def spaces_of(
    pool: EnvironmentPool, task: Task, config: LoopConfig, say: Callable[[str], None] | None = None
) -> Spaces:
    """`say` gets the notice on resized images, if there is one."""
    given = pool.observation_spaces, pool.actions, task.observation
    spaces = Spaces.of(*given)
    if not spaces.images:
        return spaces
    sides, notice = config.image_sides({sensor.raw_sides for sensor in spaces.images.values()})
    if say and notice:
        say(notice)
    return Spaces.of(*given, sides)
