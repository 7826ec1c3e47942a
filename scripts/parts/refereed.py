"""Runs the `dreamer` command under a `Referee`, which acts as `Agent.predict` does.

usage: refereed.py TASK SEED [the command's arguments]
"""

import functools
import sys
from typing import Any

from referee import WALKER, WALKER_REPEAT, Referee

from dreamer_tf import cli
from dreamer_tf.engine.driver import Driver


def main() -> int:
    task, seed, *arguments = sys.argv[1:]
    referee, advance = Referee(task, int(seed), is_flat=False), Driver.advance
    trainer: Any = None

    @functools.cache
    def predictor() -> Any:
        from dreamer_tf.api.predictor import Predictor
        from dreamer_tf.engine.loop.playback import Player

        if trainer.config.action_repeat != (WALKER_REPEAT if task == WALKER else 1):
            sys.exit("The run has another --action_repeat than the referee and the peers.")
        player = Player(trainer.method, trainer.config, trainer.spaces, trainer.step)
        return Predictor(player.serving()[0], 0)

    def act(observation: Any) -> Any:
        return predictor()(observation, None, None, deterministic=True)[0]

    def advance_and_report(driver: Driver) -> None:
        nonlocal trainer
        advance(driver)
        trainer = driver._trainer
        referee(trainer.step, trainer.learner.updates, act)

    Driver.advance = advance_and_report  # type: ignore[method-assign, assignment]
    return cli.main(arguments)


if __name__ == "__main__":
    sys.exit(main())
