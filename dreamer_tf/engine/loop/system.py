# ruff: noqa
# mypy: ignore-errors
from dreamer_tf.engine.loop.session import train
from dreamer_tf.engine.loop.stored_run import AgentRun, smoke_test, walker_spaces

__all__ = ["train", "smoke_test", "walker_spaces", "rebuild", "opened", "played"]
rebuild = AgentRun.rebuild


def opened(flags, checkpoint):  # type: (...) -> tuple[AgentRun, Any]
    return (run := AgentRun(flags, checkpoint)), run.config


def played(flags, options, run):  # type: (...) -> Any
    return run.played(options)
