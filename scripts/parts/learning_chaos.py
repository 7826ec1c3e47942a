"""Trains each agent on a small task under each of nine faults, and fails if too few runs recover.

A run recovers if it finishes by itself with 90% of the clean run's gain over random actions. The
score is that of the task's own ledger, and a run fails if it has printed another. After
kill -9, the command is given again. Stable-Baselines3's SAC is shown beside, and does not count.
Other words name the agents and faults to try; by default, all. Finished runs are not repeated.
"""

import concurrent.futures
import json
import math
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import learning
import yaml
from sac_runs import PEERS_PYTHON

from dreamer_tf import seeds
from dreamer_tf.runs import summary

FAULTS = (
    "observation_1e6", "observation_huge", "reward_1e6", "reward_huge", "nans", "raise", "kill",
    "rate", "overflow",
)  # fmt: skip
PEER = "sb3"
STEPS = 2000
RANDOM_RETURN = -50 * (1 / 3 + 0.8**2 / 3)  # The variances of the action and of the target.

_SCRIPTS = Path(__file__).absolute().parent
_DREAMER = [sys.executable, str(_SCRIPTS.parents[1] / "dreamer.py")]
_SOFTLEARNING = [sys.executable, "-m", "softlearning_tf"]
_TASK = "gym_chaos_task:Aim-v0"
_EXPLORED, _CELL = 400, 0.1  # MAX's steps, and the width of a cell of its corridor.
_EPISODES, _LENGTH = 20, 50  # Of the scoring.


class Trial(NamedTuple):
    agent: str
    fault: str
    seed: int
    folder: Path

    @property
    def rate(self) -> float:
        usual = 3e-3 if self.agent in ("v3", "max") else 1e-3
        return usual * (100 if self.fault == "rate" else 1)

    @property
    def precision(self) -> str:
        return "16" if self.fault == "overflow" else "32"

    @property
    def chaos(self) -> str:
        """The fault comes in the first 60% of the run, and a huge spike is from 1e7 to 1e38."""
        rng = seeds.generator(self.seed, f"{self.agent} {self.fault}")
        step = int(rng.uniform(0.05, 0.6) * (_EXPLORED if self.agent == "max" else STEPS))
        kind, _, size = self.fault.partition("_")
        value = rng.choice([-1, 1]) * (10 ** rng.uniform(7, 38) if size == "huge" else 1e6)
        return f"{kind}:{step}:{value:.3g}"


def dreamer(trial: Trial, flags: str, *rates: str) -> list[str]:
    return [
        *_DREAMER,
        *f"--logdir run --task {_TASK} --agent {trial.agent} --seed {trial.seed}".split(),
        *f"--steps {STEPS} --eval_episodes 0 --eval_every 500 --action_repeat 1 {flags}".split(),
        *(f"--{name}_lr={trial.rate}" for name in rates),
        f"--precision={trial.precision}",
    ]


def v1(trial: Trial) -> list[str]:
    flags = (
        "--configs cpu_gym --prefill 300 --train_every 50 --train_steps 30 --batch_length 8 "
        "--horizon 3 --discount 0.5 --deter_size 32 --stoch_size 8 --num_units 32"
    )
    return dreamer(trial, flags, "model", "value", "actor")


def v3(trial: Trial) -> list[str]:
    flags = (
        "--configs cpu_gym --train_ratio 128 --batch_length 4 --batch_size 32 --horizon 2 "
        "--discount_horizon 2 "
        "--deter_size 32 --hidden_size 32 --num_units 32 --stoch_size 16 --mlp_layers 2 "
        "--actent 3e-3"
    )
    return dreamer(trial, flags, "model")


def plain(trial: Trial) -> list[str]:
    own = {"sql": "--reward_scale 30", "xqc": "--num_units 64 --policy_units 64"}
    flags = f"--configs cpu --prefill 300 --discount 0.5 {own.get(trial.agent, '')}"
    return dreamer(trial, flags, "policy", "Q", *["alpha"] * (trial.agent != "sql"))


def ppo(trial: Trial) -> list[str]:
    flags = "--envs 2 --rollout 100 --batch_size 50 --discount 0.5 --initial_std 0.3"
    return dreamer(trial, f"{flags} --learning_rate {trial.rate}")


def softlearning(trial: Trial) -> list[str]:
    algorithm = {"num_warmup_samples": 300, "discount": 0.5, "batch_size": 128, "epoch_length": 500}
    algorithm |= dict.fromkeys(("policy_lr", "Q_lr", "alpha_lr"), trial.rate)
    settings = [f"algorithm_params.config.{key}={value}" for key, value in algorithm.items()]
    settings += [f"{part}_params.config.hidden_layer_sizes=[64,64]" for part in ("policy", "Q")]
    words = (
        "run_example_local examples.development --algorithm SAC --domain chaos_task:Aim --task v0 "
        f"--local-dir run --exp-name chaos --restore auto --seed {trial.seed} "
        f"--total-steps {STEPS} --precision {trial.precision}"
    )
    return [*_SOFTLEARNING, *words.split(), *(f"--set={setting}" for setting in settings)]


def mlagents(trial: Trial) -> list[str]:
    behavior = {
        "trainer_type": "sac",
        "max_steps": STEPS,
        "summary_freq": 500,
        "hyperparameters": {"batch_size": 64, "learning_rate": trial.rate, "init_entcoef": 0.05},
        "network_settings": {"normalize": True, "hidden_units": 32},
        "reward_signals": {"extrinsic": {"gamma": 0.5}},
    }
    (trial.folder / "aim.yaml").write_text(yaml.safe_dump({"behaviors": {"Aim": behavior}}))
    words = f"mlagents aim.yaml --task {_TASK} --results-dir . --run-id run --seed {trial.seed}"
    again = ["--resume"] if (trial.folder / "run").exists() else []
    return [*_SOFTLEARNING, *words.split(), f"--precision={trial.precision}", *again]


def explore(trial: Trial) -> list[str]:
    mode = "random_explore" if trial.fault == "random" else "max_explore"
    words = (
        f"max with {mode} cpu env_name=chaos_task:Roam-v0 logdir=run seed={trial.seed} "
        f"n_warm_up_steps=40 n_exploration_steps={_EXPLORED} eval_freq={_EXPLORED} "
        "exploring_model_epochs=60 model_train_freq=20 policy_explore_horizon=20 "
        "policy_explore_episodes=15 "
        f"learning_rate={trial.rate} policy_lr={trial.rate} precision={trial.precision}"
    )
    return [*_SOFTLEARNING, *words.split()]


def peer(trial: Trial) -> list[str]:
    return [*_PEER, str(trial.seed), str(trial.rate), str(STEPS)]


_PEER = [str(PEERS_PYTHON), str(_SCRIPTS / "chaos_peer.py")]
COMMANDS: dict[str, Callable[[Trial], list[str]]] = {
    "v1": v1,
    "v3": v3,
    "sac": plain,
    "sql": plain,
    "xqc": plain,
    "ppo": ppo,
    "softlearning": softlearning,
    "mlagents": mlagents,
    "max": explore,
    PEER: peer,
}


def applies(agent: str, fault: str) -> bool:
    """MAX reads no rewards, and the peer has no float16."""
    return (agent, fault.partition("_")[0]) not in (("max", "reward"), (PEER, "overflow"))


def call(
    command: list[str], trial: Trial, chaos: str, ledger: str = "training.jsonl"
) -> subprocess.CompletedProcess[str]:
    path = os.pathsep.join(filter(None, (str(_SCRIPTS), os.environ.get("PYTHONPATH"))))
    threads = dict.fromkeys(("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"), "1")
    env = os.environ | threads | {"PYTHONPATH": path, "CHAOS": chaos, "CHAOS_LEDGER": ledger}
    options: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, cwd=trial.folder, env=env, **options)
    with (trial.folder / "console.txt").open("a") as file:
        file.write(done.stdout)
    return done


def ledger_of(trial: Trial, name: str) -> list[dict[str, float]]:
    return list(map(json.loads, (trial.folder / name).read_text().splitlines()))


def outcome(trial: Trial) -> dict[str, Any]:
    """Trains, then scores on the task without faults. `score` is None if the run has failed."""
    record = trial.folder / "outcome.json"
    if record.exists():
        return json.loads(record.read_text())
    trial.folder.mkdir(parents=True, exist_ok=True)
    done = call(COMMANDS[trial.agent](trial), trial, trial.chaos)
    if done.returncode == -signal.SIGKILL:
        done = call(COMMANDS[trial.agent](trial), trial, trial.chaos)
    if done.returncode in (128 + signal.SIGINT, -signal.SIGINT):
        sys.exit(done.returncode)
    result: dict[str, Any] = {"chaos": trial.chaos, "score": None, "notes": []}
    evaluate = _PEER
    if trial.agent != PEER:
        run = summary.summary(folder := summary.runs_below(trial.folder / "run")[0])
        result["notes"] = [*run["remedies"], *(finding["name"] for finding in run["findings"])]
        evaluate = [*_SOFTLEARNING, "evaluate", str(folder), f"--episodes={_EPISODES}"]
    if done.returncode:
        result["notes"].append(f"exit {done.returncode}: {done.stdout.splitlines()[-1][:100]}")
    elif trial.agent == "max":
        places = (step["place"] for step in ledger_of(trial, "training.jsonl"))
        result["score"] = len({math.floor(place / _CELL) for place in places})
    else:
        (trial.folder / "scoring.jsonl").unlink(missing_ok=True)
        printed = call(evaluate, trial, "none:0:0", "scoring.jsonl").stdout
        steps = ledger_of(trial, "scoring.jsonl")[: _EPISODES * _LENGTH]
        score, mean = (
            sum(x["reward"] for x in steps) / _EPISODES,
            re.search(r"Mean return (\S+),", printed),
        )
        if mean and abs(float(mean[1]) - score) < 0.051:
            result["score"] = round(score, 3)
        else:
            result["notes"].append(f"the ledger has {score:.3f}, but it printed {printed[-200:]}")
    record.write_text(json.dumps(result))
    return result


def main() -> int:
    arguments, words = learning.parse(__doc__, ["chaos"])
    if unknown := set(words) - {*COMMANDS, *FAULTS, "clean"}:
        sys.exit(f"{unknown.pop()} is none of: {', '.join((*COMMANDS, *FAULTS))}.")
    agents = [name for name in COMMANDS if name in words] or list(COMMANDS)
    faults = [name for name in (*FAULTS, "clean") if name in words] or FAULTS
    trials = [
        Trial(agent, fault, seed, root / agent / fault)
        for seed, root in learning.seed_folders(arguments, "chaos").items()
        for agent in agents
        for fault in dict.fromkeys((*["random"] * (agent == "max"), "clean", *faults))
        if applies(agent, fault)
    ]
    recovered: dict[bool, list[bool]] = {True: [], False: []}  # By whether the agent is ours.
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as workers:
        for trial, result in zip(trials, workers.map(outcome, trials), strict=True):
            score, verdict = result["score"], ""
            if trial.fault == "random":
                explored = score
            elif trial.fault == "clean":
                floor, clean = explored if trial.agent == "max" else RANDOM_RETURN, score
            else:
                share = 0 if None in (score, clean) else (score - floor) / (clean - floor)
                recovered[trial.agent != PEER].append(share >= 0.9)
                verdict = f", {share:.0%} of the gain{'' if share >= 0.9 else ': FAILED'}"
            notes = "".join(f" [{note}]" for note in result["notes"])
            print(
                f"Seed {trial.seed}, {trial.agent}, {trial.fault}: {score}{verdict}{notes}",
                flush=True,
            )
    for is_ours, results in recovered.items():
        name = "Ours" if is_ours else "Stable-Baselines3"
        if results:
            print(f"{name}: {sum(results)} of {len(results)} runs recover.")
    return 0 if sum(recovered[True]) >= 0.95 * len(recovered[True]) else 1


if __name__ == "__main__":
    sys.exit(main())
