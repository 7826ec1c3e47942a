"""Opens and closes what a training run needs, in the same order for every system."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, Self, TypeVar

from dreamer_tf import signals
from dreamer_tf.engine.device import DeviceOptions, Workload, warnings_on
from dreamer_tf.engine.driver import Driver
from dreamer_tf.engine.export import Exportable, export_finished_run
from dreamer_tf.engine.trainer import Trainer
from dreamer_tf.envs import rendering
from dreamer_tf.errors import Interrupted, RunError
from dreamer_tf.numerics import runtime
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.runs.status import ending_with_remedies
from dreamer_tf.runs.sweeps import Link


class _Closable(Protocol):
    def close(self) -> None: ...


_Opened = TypeVar("_Opened", bound=_Closable)


class Session(contextlib.ExitStack):
    """Holds a run's console, environments, device and lock while it trains.

    Within the block, stop signals wait for `check_stop`. A system opens its environments, calls
    `start_device` and `lock`, builds and restores its trainer, and only then writes and trains. So
    a run that cannot start changes no file.

    Args:
        link: The connection to the run's sweep, if any, which then decides when the run stops.
        memory_advice: What to lower if memory runs out.

    Attributes:
        resume_advice: How to resume after a stop signal, if not with the same command.
        policies: Returns what to export once the block has ended without an error.
    """

    def __init__(
        self,
        folder: RunFolder,
        options: DeviceOptions = DeviceOptions(),  # noqa: B008  It is frozen.
        link: Link | None = None,
        memory_advice: str = "",
    ) -> None:
        super().__init__()
        self.folder, self.options, self.console = folder, options, Console()
        self.link, self._is_in_sweep = link or Link(lambda _: None, lambda: None), bool(link)
        self.memory_advice, self.resume_advice = memory_advice, ""
        self.policies: Callable[[], Sequence[Exportable]] = list

    def __enter__(self) -> Self:
        rendering.draw_on(self.options.devices)
        self.enter_context(ending_with_remedies(self.folder.path))
        self.enter_context(self._ending())
        self.opened(self.console)
        if not self._is_in_sweep:
            self.link = Link(self.link.report, self.enter_context(signals.deferred()))
        return self

    def check_stop(self) -> None:
        """Raises `Interrupted` if the run has been asked to stop."""
        self.link.check_stop()

    def opened(self, resource: _Opened) -> _Opened:
        """Returns `resource`, and closes it at the end."""
        self.callback(resource.close)
        return resource

    def start_device(self, workload: Workload | None, *facts: str) -> runtime.Device:
        """Starts TensorFlow, prints the device, and stores the chosen precision in `options`.

        Args:
            workload: None leaves the threads alone, as a program that imports this package expects.
            facts: Further items for the printed line.
        """
        if threads := self.options.threads or (workload and workload.is_small):
            runtime.set_threads_per_operation(int(threads))
        precision = self.options.precision_on(device := self.options.start())
        self.options = dataclasses.replace(self.options, precision=precision)
        runtime.set_precision(precision)
        copies = f" × {len(device.replicas)} replicas" if device.replicas[1:] else ""
        named = f"Device {device.name}{copies}", f"precision {runtime.PRECISION_NAMES[precision]}"
        self.console.say(f"{', '.join((*named, *facts))}.")
        for warning in warnings_on(device):
            self.console.warn(warning)
        return device

    def lock(self) -> None:
        """Creates the folder and keeps other trainers out, unless the run was asked to stop."""
        self.check_stop()
        self.enter_context(self.folder.writing())

    def driver(self, trainer: Trainer) -> Driver:
        """Returns the training loop for `trainer`."""
        return Driver(trainer, self.console, self.check_stop, self.folder.path)

    @contextlib.contextmanager
    def naming_lack_of_memory(self) -> Iterator[None]:
        """Turns an out-of-memory error, on the host or a device, into a one-line `RunError`."""
        try:
            yield
        except Exception as error:
            tf = sys.modules.get("tensorflow")
            if isinstance(error, (MemoryError, tf.errors.ResourceExhaustedError if tf else ())):
                raise RunError(f"Out of memory. {self.memory_advice}".strip()) from None
            raise

    @contextlib.contextmanager
    def _ending(self) -> Iterator[None]:
        try:
            with self.naming_lack_of_memory():
                yield
        except Interrupted as stop:
            if self.resume_advice and stop.advice == Interrupted.RESUME:
                raise Interrupted(stop.received, self.resume_advice) from None
            raise
        export_finished_run(self.policies(), self.folder.export)
