"""Times whole runs of Dreamer on walker_walk from pixels, in turns with sheeprl's.

Both get every core, the same sizes, the same updates for each step, and no evaluations or videos.
Start-up is the time to the end of the first update, with one random episode before it.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from time_update import hardware_line, spread

from dreamer_tf import cli
from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.envs import rendering

SHEEPRL_PYTHON = Path(sys.prefix, "sheeprl/bin/python")  # `prepare_peers` installs it.
PLAIN = ["--eval_episodes=0", "--log_images=False", "--precision=32"]

Turn = Callable[[], dict[str, Any]]


@contextlib.contextmanager
def in_turns(program: str, updates: int, arguments: list[str]) -> Iterator[Turn]:
    """In a temporary folder. Yields a function that runs a turn of `turns.py`."""
    python = sys.executable if program == "ours" else SHEEPRL_PYTHON
    command = [str(python), str(Path(__file__).with_name("turns.py")), program, str(updates)]
    pipe, started = subprocess.PIPE, False
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            command + arguments, stdin=pipe, stdout=pipe, text=True, cwd=folder
        ) as process,
    ):

        def turn() -> dict[str, Any]:
            nonlocal started
            assert process.stdout
            start = time.perf_counter()
            if started:
                print(file=process.stdin, flush=True)
            started = True
            answer = json.loads(process.stdout.readline() or sys.exit(f"{program} has failed."))
            answer["seconds"] = time.perf_counter() - start
            time.sleep(0.3)  # Its threads spin for a while.
            return answer

        yield turn


def sheeprl_arguments(config: DreamerConfig, compiled: bool) -> list[str]:
    """It counts actions where we count steps."""
    model, size = "algo.world_model", config.deter_size
    settings = {
        "exp": "dreamer_v1",
        "env": "dmc",
        "env.num_envs": 1,
        "env.action_repeat": config.action_repeat,
        "env.capture_video": False,
        "env.wrapper.from_vectors": False,
        "num_threads": os.cpu_count(),
        "buffer.size": 100_000,
        "algo.compile.enabled": compiled,
        "algo.learning_starts": config.prefill // config.action_repeat,
        "algo.per_rank_pretrain_steps": config.pretrain,
        "algo.replay_ratio": config.train_steps * config.action_repeat / config.train_every,
        "algo.per_rank_batch_size": config.batch_size,
        "algo.per_rank_sequence_length": config.batch_length,
        "algo.horizon": config.horizon,
        "algo.dense_units": config.num_units,
        f"{model}.stochastic_size": config.stoch_size,
        f"{model}.encoder.cnn_channels_multiplier": config.cnn_depth,
        f"{model}.recurrent_model.recurrent_state_size": size,
        f"{model}.recurrent_model.dense_units": size,
        f"{model}.transition_model.hidden_size": size,
        f"{model}.representation_model.hidden_size": size,
    }
    return [f"{key}={value}" for key, value in settings.items()]


def compare(flags: list[str], whole: bool, rounds: int, compiled: bool) -> None:
    """A turn is one round of collecting and learning if `whole`, and otherwise one update."""
    flags = [*flags, *PLAIN, "--prefill=1000", f"--pretrain={1 if whole else rounds + 2}"]
    config = cli.read_config(flags)
    assert isinstance(config, DreamerConfig)
    programs = {"ours": flags, "sheeprl": sheeprl_arguments(config, compiled)}
    turns: dict[str, Turn] = {}
    with contextlib.ExitStack() as stack:
        first = {}
        for name, arguments in programs.items():
            length = config.train_steps if whole else 1
            turns[name] = stack.enter_context(in_turns(name, length, arguments))
            first[name] = turns[name]()["seconds"]
            turns[name]()  # It compiles the acting, and is not counted.
        results = [{name: turn() for name, turn in turns.items()} for _ in range(rounds)]

    def row(title: str, digits: int, value: Callable[[Any], float], less_wins: bool) -> None:
        ours, theirs = ([value(result[name]) for result in results] for name in programs)
        ratios = [(b / a if less_wins else a / b) for a, b in zip(ours, theirs, strict=True)]
        print(f"{title:18}{spread(ours, digits):26}{spread(theirs, digits):26}{spread(ratios, 2)}")

    print(f"{'':18}{'ours':26}{'sheeprl':26}our speed, as a ratio")
    row("Update, s", 3, lambda turn: statistics.fmean(turn["updates"]), less_wins=True)
    if whole:
        row("Steps a second", 1, lambda turn: config.train_every / turn["seconds"], less_wins=False)
    print(f"{'Start-up, s':18}" + "".join(f"{first[name]:<26.0f}" for name in programs))
    peaks = (results[-1][name]["peak"] / 1e9 for name in programs)
    print(f"{'Peak memory, GB':18}" + "".join(f"{peak:<26.2f}" for peak in peaks), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark dreamer", description=__doc__)
    parser.add_argument(
        "--sizes", nargs="+", choices=["default", "cpu"], default=["default", "cpu"]
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="sheeprl's compile.enabled")
    arguments = parser.parse_args()
    print(hardware_line())
    rendering.choose_backend()  # For both.
    for sizes in arguments.sizes:
        print(f"\nSizes {sizes}: medians of {arguments.rounds} turns, with their range", flush=True)
        whole = sizes == "cpu"
        compare(["--configs=cpu"] if whole else [], whole, arguments.rounds, arguments.compile)


if __name__ == "__main__":
    main()
