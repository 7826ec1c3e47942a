"""Exports untrained policies of several sizes, and times one action of each file on one thread."""

import json
import statistics
import tempfile
import timeit
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

from dreamer_tf.engine.loop import agents, command, stored_run
from dreamer_tf.numerics import runtime

AGENTS = {
    "SAC, default": {"agent": "sac"},
    "Dreamer, cpu_quick_state": {"configs": "cpu_quick_state"},
    "Dreamer, default, pixels": {},
    "V3, size12m, pixels": {"agent": "v3", "configs": "size12m"},
}


def cells(folder: Path) -> list[str]:
    description = json.loads((folder / "policy.json").read_text())
    given = {k: np.ones([1, *i["shape"]], i["dtype"]) for k, i in description["inputs"].items()}
    if size := description["state_size"]:
        given["state"] = np.zeros((1, size), np.float32)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "policy.onnx", options)
    lite = Interpreter(str(folder / "policy.tflite"), num_threads=1).get_signature_runner()
    calls: dict[str, Any] = {
        "policy.onnx": lambda: session.run(None, given),
        "policy.tflite": lambda: lite(**given),
    }
    return [
        f"{name} {(folder / name).stat().st_size / 1e6:.1f} MB, "
        f"{1000 * statistics.median(timeit.repeat(call, number=1, repeat=200)):.2f} ms"
        for name, call in calls.items()
    ]


def main() -> None:
    runtime.start()
    from dreamer_tf.deploy import saved_model
    from dreamer_tf.engine.loop.playback import Player

    for title, flags in AGENTS.items():
        config = agents.config_from(command.with_presets(flags))
        serving, details = Player.new(config, stored_run.walker_spaces(config)).serving()
        with tempfile.TemporaryDirectory() as folder:
            saved_model.write(serving, Path(folder), details, formats=("onnx", "litert"))
            print(f"{title}: {'; '.join(cells(Path(folder)))}", flush=True)


if __name__ == "__main__":
    main()
