"""Repeats a learning task of the ML-Agents trainer through the bridge, with the fake player.

It fails if a target is missed. Finished runs are not repeated. Other flags go to the trainer.
"""

import dataclasses
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import learning
import yaml
from fake_games import GAMES

from dreamer_tf.runs import checkpoints, storage
from softlearning_tf.mlagents.document import merged
from softlearning_tf.mlagents.unity.connection import free_port

EPISODES = 64
SMALL = {
    "trainer_type": "sac",
    "max_steps": 20000,
    "summary_freq": 4000,
    "network_settings": {"hidden_units": 64},
    "reward_signals": {"extrinsic": {"gamma": 0.9}},
    "hyperparameters": {
        "learning_rate": 1e-3,
        "steps_per_update": 2,
        "init_entcoef": 0.1,
        "buffer_init_steps": 500,
    },
}
SMALL_PPO = SMALL | {
    "trainer_type": "ppo",
    "hyperparameters": {"batch_size": 128, "buffer_size": 1024, "learning_rate": 1e-3},
}
MEMORY = {"network_settings": {"memory": {"sequence_length": 5, "memory_size": 16}}}
SELF_PLAY = {"max_steps": 12000, "self_play": {"save_steps": 2000, "team_change": 4000}}


def write_player(folder: Path) -> Path:
    """An executable, as a Unity build is."""
    folder.mkdir(parents=True, exist_ok=True)
    command = shlex.join([sys.executable, str(Path(__file__).with_name("fake_player.py"))])
    with storage.atomic(path := folder / "player.x86_64") as file:  # A player may be reading it.
        file.write(f'#!/bin/sh\nexec {command} "$@"\n'.encode())
    path.chmod(0o755)
    return path


def reported_settings(demo: Path) -> dict[str, Any]:
    """Those of the run that sent NaN actions to its game, for 500 updates of SAC."""
    return {
        "trainer_type": "sac",
        "max_steps": 50100,
        "summary_freq": 10000,
        "network_settings": {"hidden_units": 512, "num_layers": 3},
        "behavioral_cloning": {"demo_path": str(demo)},
        "hyperparameters": {
            "learning_rate": 0.005,
            "batch_size": 16,
            "buffer_size": 2048,
            "steps_per_update": 100,
            "reward_signal_steps_per_update": 10,
        },
        "reward_signals": {
            "extrinsic": {},
            "curiosity": {},
            "gail": {"demo_path": str(demo), "learning_rate": 0.003, "use_actions": True},
        },
    }


@dataclasses.dataclass
class Lab:
    """The runs of one seed."""

    root: Path
    seed: int
    flags: list[str]

    def command(self, *words: Any) -> str:
        command = [sys.executable, "-m", "softlearning_tf", *map(str, words)]
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        print(result.stdout, end="", flush=True)
        return result.stdout if result.returncode == 0 else sys.exit(result.returncode)

    def train(self, name: str, game: str, settings: dict[str, Any]) -> Path:
        run, config = self.root / name, self.root / f"{name}.yaml"
        if not (run / "export").exists():
            player = write_player(self.root)
            config.write_text(yaml.safe_dump({"behaviors": {game: settings}}))
            words = [f"--seed={self.seed}", f"--env={player}", *self.where(name), *self.flags]
            words += ["--resume"] * (run / "settings.json").exists()
            self.command("mlagents", config, *words, "--env-args", "--games", game)
        return run

    def score(
        self, name: str, game: str, settings: dict[str, Any], episodes: int = EPISODES
    ) -> float:
        """The mean of deterministic episodes of the final policy."""
        shown = self.command("evaluate", self.train(name, game, settings), f"--episodes={episodes}")
        return float(re.findall(r"Mean return ([-\d.]+)", shown)[0])

    def demo(self, name: str, game: str, settings: dict[str, Any], episodes: int) -> Path:
        self.train(name, game, settings)
        if not (path := self.root / f"{name}.demo").exists():
            words = [f"--demo={path}", f"--episodes={episodes}", "--deterministic"]
            self.command("mlagents", "record", *self.where(name), *words)
        return path

    def where(self, name: str) -> list[str]:
        return [f"--results-dir={self.root}", f"--run-id={name}", f"--base-port={free_port()}"]


def unity_actions(lab: Lab) -> learning.Verdict:
    targets = {"Follow": 16, "Grid": 9, "Rook": 16}
    scores = {game: lab.score(game, game, SMALL) for game in targets}
    line = ", ".join(f"{game} {score:.1f}" for game, score in scores.items())
    return line, all(scores[game] > target for game, target in targets.items())


def unity_imitation(lab: Lab) -> learning.Verdict:
    """Neither learner gets the game's reward."""
    demo = {"demo_path": str(lab.demo("Follow", "Follow", SMALL, 50))}
    network = {"network_settings": {"hidden_units": 64}}
    gail = {"gail": demo | network | {"gamma": 0.9, "learning_rate": 0.01}}
    longer = {"max_steps": 32000, "hyperparameters": {"learning_rate_schedule": "linear"}}
    cloning = {
        "max_steps": 5000,
        "reward_signals": {"extrinsic": {"strength": 0}},
        "behavioral_cloning": demo,
        "hyperparameters": {"init_entcoef": 0.001, "steps_per_update": 20},
    }
    scores = {
        "GAIL": lab.score("gail", "Follow", merged(SMALL, longer) | {"reward_signals": gail}),
        "cloning": lab.score("cloning", "Follow", merged(SMALL, cloning)),
    }
    return ", ".join(f"{k} {score:.1f}" for k, score in scores.items()), min(scores.values()) > 16


def unity_curiosity(lab: Lab) -> learning.Verdict:
    """Many steps for each update, so that the frontier is tried before its novelty fades."""
    network = {"hidden_units": 64, "num_layers": 1}
    curiosity = {
        "gamma": 0.9,
        "strength": 1.5,
        "learning_rate": 1.5e-3,
        "network_settings": network,
    }
    ratios = {"steps_per_update": 16, "reward_signal_steps_per_update": 128}
    both = {
        "max_steps": 200000,
        "summary_freq": 20000,
        "hyperparameters": ratios | {"tau": 0.05, "init_entcoef": 0.02, "buffer_size": 200000},
        "reward_signals": {"extrinsic": {"strength": 30, "gamma": 0.95}},
    }
    base = merged(SMALL, both)
    plain = lab.score("plain", "Ladder", base)
    curious = lab.score(
        "curious", "Ladder", merged(base, {"reward_signals": {"curiosity": curiosity}})
    )
    return f"with curiosity {curious:.2f}, without {plain:.2f}", curious > plain


def unity_memory(lab: Lab) -> learning.Verdict:
    """The cue is gone when it is needed, so that guessing scores 0.5."""
    sac = merged(SMALL, {"max_steps": 6000, "hyperparameters": {"steps_per_update": 5}})
    scores = {
        f"{kind}{'' if memory else ' without'}": lab.score(
            f"{kind}{len(memory)}", "Cue", merged(settings, memory), 400
        )
        for kind, settings in (("PPO", SMALL_PPO), ("SAC", sac))
        for memory in (MEMORY, {})
    }
    is_met = all(
        score < 0.6 if "without" in name else score > 0.95 for name, score in scores.items()
    )
    return ", ".join(f"{name} {score:.2f}" for name, score in scores.items()), is_met


def unity_self_play(lab: Lab) -> learning.Verdict:
    """The first snapshot is the policy at the start."""
    import unity_policies

    from softlearning_tf.mlagents import export

    run = lab.train("duel", "Duel", merged(SMALL_PPO, SELF_PLAY))
    state = checkpoints.read(run / "Duel/checkpoint.npz")
    export.write_onnx(state | {"learner": state["self_play"]["snapshots"]["0"]}, run / "first.onnx")
    players = [unity_policies.from_onnx(run / f"{name}.onnx") for name in ("Duel", "first")]
    share = (unity_policies.returns(GAMES["Duel"], players, 300) > 0).mean()
    return (
        f"the last policy wins {share:.0%}, and is rated {state['self_play']['elo']:.0f}",
        share >= 0.8,
    )


def unity_reported(lab: Lab) -> learning.Verdict:
    """The fake player would exit on an action that is not finite, and no restart is allowed."""
    expert = {"max_steps": 8000}
    demo = lab.demo(
        "Camera",
        "Camera",
        merged(SMALL, expert | {"hyperparameters": {"batch_size": 16, "steps_per_update": 4}}),
        3,
    )
    lab.flags = [*lab.flags, "--max-lifetime-restarts=0"]
    run = lab.train("reported", "Camera", reported_settings(demo))
    last = learning.json_lines(run / "Camera/metrics.jsonl")[-1]
    line = ", ".join(
        f"{k} {v:.3g}" for k, v in last.items() if re.search("Loss|skips|rollb|Cumul", k)
    )
    optimizers = checkpoints.read(run / "Camera/checkpoint.npz")["learner"]["optimizers"]
    updates = int(optimizers["critic"]["count"])
    return f"{updates} updates; {line}", updates >= 500 and not (
        last["Guard/skips"] or last["Guard/rollbacks"]
    )


CHECKS = {
    check.__name__: check
    for check in (
        unity_actions,
        unity_imitation,
        unity_curiosity,
        unity_memory,
        unity_self_play,
        unity_reported,
    )
}


def main() -> int:
    arguments, flags = learning.parse(__doc__, CHECKS)
    runs, check = learning.seed_folders(arguments, "unity", *flags), CHECKS[arguments.name]
    return learning.judge(runs, lambda seed, root: check(Lab(root, seed, flags)))


if __name__ == "__main__":
    sys.exit(main())
