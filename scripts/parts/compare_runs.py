"""Trains the tiny seeded runs that compare.py compares, with whichever checkout is on the path.

usage: compare_runs.py FOLDER SYSTEM-KIND ...
"""

import contextlib
import dataclasses
import gc
import importlib
import os
import shlex
import shutil
import signal
import sys
import traceback
from pathlib import Path
from typing import Any
from unittest import mock

import yaml

HERE = Path(__file__).resolve().parent
# `exported` is a whole run with the export that ends it, which the other two leave out.
KINDS = ("whole", "resumed", "exported")


@dataclasses.dataclass(frozen=True)
class Case:
    """A training command, the step at which SIGTERM stops it, and the flags that resume it."""

    command: str
    stop_at: int
    resume: str = ""
    evaluate: str = "dreamer evaluate run"
    behavior: dict[str, Any] | None = None  # For ML-Agents' config.yaml.


def _agent(flags: str, stop_at: int = 55) -> Case:
    short = "--steps 90 --time_limit 10 --eval_every 40 --eval_episodes 2 --log_every 20"
    return Case(f"dreamer --logdir run --seed 0 --configs debug {short} {flags}", stop_at)


def _trial(algorithm: str) -> Case:
    sizes = [
        "policy_params.config.hidden_layer_sizes=[8]",
        "Q_params.config.hidden_layer_sizes=[8]",
        "sampler_params.config.max_path_length=7",
        "algorithm_params.config.batch_size=8",
        "algorithm_params.config.epoch_length=20",
        "algorithm_params.config.num_warmup_samples=14",
    ]
    command = (
        f"softlearning run_example_local examples.development --algorithm {algorithm} --seed 0 "
        "--total-steps 60 --local-dir run --exp-name job --trial-name-template trial"
    )
    words = " ".join(f"--set {size}" for size in sizes)
    return Case(f"{command} {words}", 33, "--restore auto", "softlearning evaluate {trial}")


def _unity(where: str, trainer: str, hyperparameters: dict[str, int], **more: Any) -> Case:
    behavior = {
        "trainer_type": trainer,
        "max_steps": 120,
        "time_horizon": 7,
        "summary_freq": 40,
        "network_settings": {"hidden_units": 8, "num_layers": 1, "normalize": True},
        "hyperparameters": {"batch_size": 8, **hyperparameters},
    }
    command = "softlearning mlagents config.yaml --results-dir . --run-id run --seed 0"
    evaluate = "softlearning evaluate run" if "--task" in where else ""
    return Case(f"{command} {{resume}} {where}", 60, "--resume", evaluate, behavior | more)


_PENDULUM = "--task gym_Pendulum-v1 --prefill 20"
_LAMP = "--task py_tests.toy:Lamp --action_repeat 1 --prefill 20 --train_every 20"
CASES = {
    "v1": _agent(f"{_LAMP} --batch_length 4 --horizon 2 --train_steps 2 --pretrain 2"),
    "v3": _agent(
        "--agent v3 --task gym_CartPole-v1 --observation state --envs 2 --time_limit 15 "
        "--batch_size 4 --batch_length 5 --horizon 2 --train_ratio 4"
    ),
    "sac": _agent(f"--agent sac {_PENDULUM} --envs 2 --n_step 2"),
    "xqc": _agent(f"--agent xqc {_PENDULUM} --mlp_layers 1"),
    "ppo": _agent("--agent ppo --task gym_CartPole-v1 --rollout 20 --batch_size 8"),
    "offline": Case(
        "dreamer --logdir run --seed 0 --configs debug --agent sac --offline --updates 30 "
        "--log_every 10 --dataset dataset",
        15,
        evaluate="dreamer evaluate run --task gym_Pendulum-v1 --time_limit 10",
    ),
    "softlearning_sac": _trial("SAC"),
    "softlearning_sql": _trial("SQL"),
    "max": Case(
        "softlearning max with max_explore debug env_name=MagellanSparseMountainCar-v0 seed=0 "
        "--logdir run",
        33,
        evaluate="softlearning evaluate run",
    ),
    "mlagents_ppo": _unity("--task gym_CartPole-v1 --num-envs 2", "ppo", {"buffer_size": 24}),
    "mlagents_sac": _unity(
        "--task gym_Pendulum-v1", "sac", {"buffer_size": 64, "steps_per_update": 10}
    ),
    "mlagents_poca": _unity(
        "--env ./player.x86_64 --base-port {port} --env-args --games Duel --agents 2",
        "poca",
        {"buffer_size": 32},
        self_play={"save_steps": 20, "team_change": 40, "window": 2},
    ),
}


def run(command: str, stop_at: int | None = None, resume: str = "") -> None:
    """Runs a command in this process, and prints its exit status."""
    from dreamer_tf.runs.console import Console
    from softlearning_tf.mlagents.unity.connection import free_port

    def progress(_: Console, step: int, activity: str) -> None:
        if stop_at is not None and step >= stop_at:
            signal.raise_signal(signal.SIGTERM)

    command += " {resume}" * ("{resume}" not in command)
    trial = next(Path().glob("run/**/progress.csv"), Path()).parent
    program, *words = shlex.split(command.format(resume=resume, port=free_port(), trial=trial))
    with mock.patch.object(Console, "progress", progress):
        print("Exit status", importlib.import_module(f"{program}_tf.cli").main(words))


def play(case: Case, kind: str) -> None:
    """Leaves the run in `run/` of the working folder."""
    if "--dataset" in case.command:
        shutil.copytree(HERE.parents[1] / "tests/data/571b119/dataset", "dataset")
    if case.behavior:
        name = "Duel" if "--env " in case.command else "Task"
        Path("config.yaml").write_text(yaml.safe_dump({"behaviors": {name: case.behavior}}))
        player = shlex.join([sys.executable, str(HERE / "fake_player.py")])
        Path("player.x86_64").write_text(f'#!/bin/sh\nexec {player} "$@"\n')
        Path("player.x86_64").chmod(0o755)
    with contextlib.ExitStack() as stack:
        if kind != "exported":
            stack.enter_context(mock.patch("dreamer_tf.engine.export.export"))
        if kind == "resumed":
            run(case.command, case.stop_at)
            shutil.copytree("run", "stopped", symlinks=True)
        run(case.command, resume=case.resume * (kind == "resumed"))
    if case.evaluate and kind == "whole":
        run(f"{case.evaluate} --episodes 2")


def main() -> None:
    from dreamer_tf.numerics import runtime

    runtime.claim_process()
    runtime.start()
    gc.set_threshold(50_000)  # Tracing makes many objects that stay.
    for name in sys.argv[2:]:
        folder = Path(sys.argv[1], name)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        os.chdir(folder)
        os.environ["XDG_STATE_HOME"] = str(folder / "state")
        system, kind = name.split("-")
        with (
            open("console.txt", "w") as file,
            contextlib.redirect_stdout(file),
            contextlib.redirect_stderr(file),
        ):
            try:
                play(CASES[system], kind)
            except Exception:
                traceback.print_exc()
        Path("done").touch()


if __name__ == "__main__":
    main()
