"""Trains the same YAML here and with Unity's own `mlagents-learn`, on the fake player's games.

Both are scored through their ONNX files, and timed by their own processor time, without the
player's. The word after the name is the Python of an environment that has `mlagents` 1.1.0; any
further words choose games. Finished runs are not repeated.
"""

import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import learning
import psutil
import unity_policies
import yaml
from fake_games import GAMES
from learning_mlagents import MEMORY, SELF_PLAY, SMALL_PPO, write_player

from softlearning_tf.mlagents.document import merged
from softlearning_tf.mlagents.unity.connection import free_port

EPISODES, LEAST_GAIN, LEAST_SPEED = 300, 0.95, 2
_IMAGES = {"network_settings": {"vis_encode_type": "fully_connected"}, "max_steps": 8000}


class Case(NamedTuple):
    game: str
    settings: dict[str, Any]
    player: str = ""


CASES = {
    "plain": Case("Follow", {}),
    "memory": Case("Cue", MEMORY),
    "goal": Case("Aim", {}),
    "entities": Case("Swarm", {}),
    "image_hwc": Case("Glimpse", _IMAGES, "--uncompressed hwc --package 4.0.0"),
    "image_chw": Case("Glimpse", _IMAGES, "--uncompressed chw --package 4.0.1"),
    "groups": Case("Crew", {"trainer_type": "poca"}, "--agents 9"),
    "teams": Case("Duel", SELF_PLAY),
}


def seconds_of(process: psutil.Process) -> float:
    """The processor time of a trainer and its workers."""
    own = (p for p in (process, *process.children(True)) if "--mlagents-port" not in p.cmdline())
    return sum(sum(each.cpu_times()[:2]) for each in own)


def result(command: list[str], case: Case, seed: int, run: Path, core: int) -> dict[str, float]:
    """The `score`, the `rate` from the first summary to the last, and the `seconds` up to that."""
    if (record := run.with_suffix(".json")).exists():
        return json.loads(record.read_text())
    player, config = write_player(run.with_suffix(".player")), run.with_suffix(".yaml")
    config.write_text(yaml.safe_dump({"behaviors": {case.game: merged(SMALL_PPO, case.settings)}}))
    words = [f"--results-dir={run.parent}", f"--run-id={run.name}", "--force", f"--seed={seed}"]
    words += [f"--env={player}", f"--base-port={free_port()}", "--env-args", "--games", case.game]
    pinned = [
        "taskset",
        "--cpu-list",
        str(core),
        *command,
        str(config),
        *words,
        *case.player.split(),
    ]
    env, marks, said = os.environ | {"PYTHONUNBUFFERED": "1"}, [], ""
    with subprocess.Popen(
        pinned, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env
    ) as trainer:
        for line in trainer.stdout or ():
            said += line
            if found := re.search(r"Step: (\d+)", line):
                marks.append((int(found[1]), seconds_of(psutil.Process(trainer.pid))))
    if trainer.returncode:
        sys.exit(said)
    # Unity's trainer has learnt from images as they lay on the wire, whatever their order.
    order = "hwc" if "hwc" in case.player and run.name.endswith("official") else "chw"
    policy = unity_policies.from_onnx(run / f"{case.game}.onnx", order)
    (first, start), *_, (last, end) = marks
    found_here = {
        "score": score(case, policy),
        "rate": (last - first) / (end - start),
        "seconds": end,
    }
    record.write_text(json.dumps(found_here))
    return found_here


def score(case: Case, policy: unity_policies.Player) -> float:
    """Another team acts at random."""
    game = GAMES[case.game]
    players = [policy, policy if game.is_group else unity_policies.at_random]
    return float(unity_policies.returns(game, players, EPISODES).mean())


def main() -> int:
    arguments, words = learning.parse(__doc__, ["unity_official"])
    if not words or not Path(words[0]).is_file() or set(words[1:]) - CASES.keys():
        sys.exit(f"Name the Python that has mlagents 1.1.0, and then any of {', '.join(CASES)}.")
    trainers = {
        "ours": [sys.executable, "-m", "softlearning_tf", "mlagents"],
        "official": [words[0], str(Path(__file__).with_name("peer_mlagents.py"))],
    }
    folders, names = learning.seed_folders(arguments, "official"), words[1:] or list(CASES)

    def both(job: tuple[str, int], core: int) -> list[dict[str, float]]:
        name, seed = job
        return [
            result(command, CASES[name], seed, folders[seed] / f"{name}_{who}", core)
            for who, command in trainers.items()
        ]

    jobs = [(name, seed) for seed in folders for name in names]
    results, is_met = dict(zip(jobs, learning.on_each_core(both, jobs), strict=True)), True
    print("Case | Random | Ours | Official | Gain | Steps a second | Speed | With start-up")
    for name in names:
        ours, theirs = zip(*(results[name, seed] for seed in folders), strict=True)
        chance = score(CASES[name], unity_policies.at_random)
        means = [
            {key: statistics.fmean(x[key] for x in runs) for key in runs[0]}
            for runs in (ours, theirs)
        ]
        gain = (means[0]["score"] - chance) / (means[1]["score"] - chance)
        speed, whole = (
            means[0]["rate"] / means[1]["rate"],
            means[1]["seconds"] / means[0]["seconds"],
        )
        scores = (", ".join(f"{x['score']:.2f}" for x in runs) for runs in (ours, theirs))
        rates = " against ".join(f"{each['rate']:,.0f}" for each in means)
        print(
            name,
            f"{chance:.2f}",
            *scores,
            f"{gain:.0%}",
            rates,
            f"{speed:.1f}",
            f"{whole:.1f}",
            sep=" | ",
        )
        is_met &= gain >= LEAST_GAIN and speed >= LEAST_SPEED
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
