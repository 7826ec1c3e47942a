"""The training loop of every system. It saves every ten minutes, and whenever a run stops."""

import contextlib
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TypeVar

from dreamer_tf import signals
from dreamer_tf.engine.status import StatusWriter
from dreamer_tf.engine.trainer import Trainer
from dreamer_tf.errors import Interrupted, SimulatorError
from dreamer_tf.runs.console import Console

SAVE_SECONDS = 600

_Result = TypeVar("_Result")
# A long job. It yields a short description at each point where the run may be saved or stopped.
Work = Generator[str, None, _Result]


class Driver:
    """Alternates a trainer's collecting with its other work.

    Args:
        check_stop: Raises `Interrupted` if the run has been asked to stop.
        folder: The run folder, in which `status.json` is written.
    """

    def __init__(
        self, trainer: Trainer, console: Console, check_stop: Callable[[], None], folder: Path
    ) -> None:
        self._trainer, self._console, self._check_stop = trainer, console, check_stop
        self._status = StatusWriter(folder, trainer, console)
        self._saved_at = time.monotonic()
        self._has_begun = False

    def run(self) -> None:
        """Trains to the end. A failure or a signal saves a checkpoint first."""
        with saving_on_failure(self._trainer.save, self._console):
            self.advance()
            while not self._trainer.is_done:
                self.advance()

    def advance(self) -> None:
        """Collects one step, then does the work that is due. The first call collects nothing."""
        trainer = self._trainer
        try:
            if self._has_begun:
                self.pause("collecting")
                trainer.collect()
            self._has_begun = True
            with contextlib.closing(trainer.due()) as work:
                for activity in work:
                    self.pause(activity)
        except Exception as cause:
            self._status.end(cause)
            raise
        if trainer.is_done:
            self._status.end(None)

    def pause(self, activity: str) -> None:
        """Marks a safe point: reports progress, and may save or stop."""
        self._console.progress(self._trainer.step, activity)
        self._status.tick()
        self._check_stop()
        if time.monotonic() - self._saved_at >= SAVE_SECONDS:
            self._trainer.save(None)
            self._saved_at = time.monotonic()


@contextlib.contextmanager
def saving_on_failure(save: Callable[[Exception], None], console: Console) -> Iterator[None]:
    """Calls `save` if the block fails or hangs. If saving fails too, the first error is raised."""

    def try_to_save(cause: Exception) -> None:
        try:
            save(cause)
        except Exception as failure:
            console.warn(f"No last checkpoint was saved: {failure}")
            if isinstance(cause, Interrupted):
                raise Interrupted(cause.received, "Resuming starts from the one before.") from None

    try:
        with signals.last_resort(lambda: try_to_save(SimulatorError("A simulator hangs."))):
            yield
    except Exception as cause:
        try_to_save(cause)
        raise


def finished(work: Work[_Result], check_stop: Callable[[], None] | None = None) -> _Result:
    """Does all of `work` with no driver, and returns its result."""
    while True:
        try:
            next(work)
        except StopIteration as end:
            return end.value
        if check_stop:
            check_stop()
