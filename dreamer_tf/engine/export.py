"""Exports a run's policies, when the user asks or the run ends."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dreamer_tf.deploy import folder
from dreamer_tf.engine.options import ExportOptions
from dreamer_tf.errors import UsageError, require_extra
from dreamer_tf.numerics import runtime
from dreamer_tf.runs.console import Console

if TYPE_CHECKING:
    from dreamer_tf.deploy.serving import Serving

_PACKAGES = {"onnx": ("tf2onnx", "onnxruntime"), "litert": ("ai_edge_litert",)}
AUTOMATIC = ExportOptions()


class Exportable(NamedTuple):
    """A stored policy that can be exported.

    Attributes:
        title: Such as `the policy of step 400`.
        has_learnt: Whether its weights have been updated, or came from another run.
        build: Returns what the export computes, and JSON values for its description.
        subfolder: Its place within the export's folder, in a run that may have several policies.
        beside: Writes further files of the system's own, given that folder.
        name: Its behaviour or task, as in `Scored`.
    """

    title: str
    has_learnt: bool
    build: Callable[[], tuple["Serving", Mapping[str, Any]]]
    subfolder: str = ""
    beside: Callable[[Path], None] | None = None
    name: str = ""


def export(policies: Sequence[Exportable], directory: Path, options: ExportOptions) -> None:
    """Exports all the policies, or none if one of their folders holds other files."""
    for kind in options.format:
        require_extra(f"--format {kind}", kind, *_PACKAGES.get(kind, ()))
    for policy in policies:
        folder.require_free(directory / policy.subfolder)
    for policy in policies:
        if not policy.has_learnt:
            Console().warn(f"The run has made no update, so {policy.title} has learnt nothing.")
        write(policy, directory / policy.subfolder, options)
        print(f"Exported {policy.title} to {directory / policy.subfolder}", flush=True)
        if policy.beside:
            policy.beside(directory)


def export_finished_run(policies: Sequence[Exportable], directory: Path) -> None:
    """Exports the trained policies, but never over a user's own export. Errors become warnings."""
    for policy in policies:
        try:
            if folder.is_chosen(place := directory / policy.subfolder):
                raise UsageError(f"{place} holds an export that you chose. `export` replaces it.")
            if not policy.has_learnt:
                raise UsageError(f"it made no update, so {policy.title} has learnt nothing.")
            export([policy], directory, AUTOMATIC)
        except UsageError as error:
            Console().warn(f"The run is complete, but not exported: {error}")


def write(policy: Exportable, directory: Path, options: ExportOptions = AUTOMATIC) -> None:
    """Builds and writes the policy in float32, whatever it was trained in."""
    runtime.start()
    from dreamer_tf.deploy import saved_model

    with runtime.settings_restored():
        runtime.set_precision("32")
        serving, details = policy.build()
        details = {**details, "chosen": options.is_chosen}
        saved_model.write(serving, directory, details, options.world_model, options.format)
