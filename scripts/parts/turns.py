"""Runs a Dreamer's own command, and pauses it after every so many updates.

usage: python turns.py ours|sheeprl UPDATES [the command's arguments]

The first turn ends with the first update. Each turn is answered by a line of JSON, and a line of
input starts the next. For sheeprl it runs in that peer's environment, which lacks this project.
"""

import importlib
import json
import os
import resource
import sys
import time
from pathlib import Path
from typing import Any

from peak_memory import peak_bytes


def main() -> None:
    program, length, *arguments = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if program == "ours":
        importlib.import_module("dreamer_tf.numerics.runtime").import_tensorflow()
        owner, name = (
            importlib.import_module("dreamer_tf.guard.recover.recovery").Guard,
            "update_all",
        )
        command = importlib.import_module("dreamer_tf.cli").main
    else:
        owner, name = importlib.import_module("sheeprl.algos.dreamer_v1.dreamer_v1"), "train"
        command = importlib.import_module("sheeprl.cli").run
    update, wanted = getattr(owner, name), 1
    times: list[float] = []

    def timed(*args: Any, **kwargs: Any) -> Any:
        nonlocal wanted
        start = time.perf_counter()
        result = update(*args, **kwargs)
        times.append(time.perf_counter() - start)
        if len(times) == wanted:
            peak = peak_bytes()
            now = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
            print(
                json.dumps({"updates": times, "peak": peak, "now": now}), file=answers, flush=True
            )
            times.clear()
            wanted = int(length)
            if not sys.stdin.readline():
                os._exit(0)
        return result

    setattr(owner, name, timed)
    sys.argv[1:] = arguments
    sys.exit(command())


if __name__ == "__main__":
    main()
