"""What the runs of `scripts/benchmark first` show: medians and ratios, as a table and a picture.

A run that was stopped gives only a bound, so every figure is a `Range`.
"""

import dataclasses
import json
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import learning
from matplotlib.figure import Figure
from peer_first import ALGORITHMS
from referee import EPISODES, TASKS, WALKER

from dreamer_tf.runs.console import markdown

OURS = "ours"
PPO, XQC = "--agent ppo", "--agent xqc --configs cpu"


class Field(NamedTuple):
    """Our flags for a task, and its peers. The likely best come first, as they stop the others."""

    flags: str
    peers: list[str]


def _field(flags: str, peers: str) -> Field:
    return Field(flags, peers.split())


FIELDS = {
    "CartPole-v1": _field(
        PPO, "sb3_ppo_zoo sb3_ppo sbx_ppo_zoo sbx_dqn_zoo sbx_ppo sb3_dqn_zoo sb3_dqn sbx_dqn"
    ),
    "Acrobot-v1": _field(
        PPO, "sb3_ppo_zoo sb3_ppo sbx_ppo_zoo sbx_ppo sbx_dqn_zoo sb3_dqn_zoo sb3_dqn sbx_dqn"
    ),
    "LunarLander-v3": _field(
        PPO, "sb3_ppo_zoo sb3_ppo sbx_dqn_zoo sb3_dqn_zoo sbx_ppo_zoo sbx_ppo sb3_dqn sbx_dqn"
    ),
    "Pendulum-v1": _field(
        XQC, "sb3_ppo_zoo sbx_sac_zoo sb3_sac_zoo sbx_ppo_zoo sbx_sac sb3_sac sbx_ppo sb3_ppo"
    ),
    "Hopper-v5": _field(
        XQC, "sb3_ppo_zoo sb3_ppo sbx_ppo_zoo sbx_ppo sbx_sac_zoo sbx_sac sb3_sac_zoo sb3_sac"
    ),
    WALKER: _field(XQC, "sbx_crossq_small sbx_sac sb3_sac sbx_ppo sb3_ppo"),
}


class Range(NamedTuple):
    """The least and the most that a figure can be."""

    least: float = 0
    most: float = math.inf

    @classmethod
    def of(cls, combine: Callable[[Sequence[float]], float], parts: Sequence["Range"]) -> "Range":
        """The range of a function that never falls as one of its arguments grows."""
        return cls(*map(combine, zip(*parts, strict=True)))

    def text(self, digits: int = 1, unit: str = "") -> str:
        """Rounds a bound outwards, so that it stays true."""
        if self.least == self.most:
            return f"{self.least:.{digits}f}{unit}"
        scale = 10**digits
        least = f"{math.floor(self.least * scale) / scale:.{digits}f}"
        if self.most == math.inf:
            return f"more than {least}{unit}" if self.least else "not known"
        most = f"{math.ceil(self.most * scale) / scale:.{digits}f}{unit}"
        return f"{least} to {most}" if self.least else f"less than {most}"


@dataclasses.dataclass(frozen=True)
class Run:
    """A line of the results' file.

    Attributes:
        outcome: `solved`, `stopped`, or `ended` if it has run out of steps.
        seconds, step, score: At its last evaluation.
        jobs: The most runs that were timed side by side.
        faults: For ours, the incidents, faults of the environment and remedies.
    """

    task: str
    name: str
    seed: int
    outcome: str
    seconds: float
    step: int
    score: float | None
    commit: str
    processor: str
    jobs: int
    faults: list[str]

    @property
    def time(self) -> Range:
        return Range(self.seconds, self.seconds if self.outcome == "solved" else math.inf)


class Results:
    """The runs in a file. A later line replaces an earlier one of the same run."""

    def __init__(self, path: Path, seeds: Sequence[int]) -> None:
        self.path, self.seeds = path, seeds
        lines = learning.json_lines(path) if path.exists() else []
        self.runs = {(x["task"], x["name"], x["seed"]): Run(**x) for x in lines}

    def add(self, run: Run) -> None:
        with self.path.open("a") as file:
            file.write(f"{json.dumps(dataclasses.asdict(run))}\n")
        self.runs[run.task, run.name, run.seed] = run

    def of(self, task: str, name: str) -> list[Run | None]:
        return [self.runs.get((task, name, seed)) for seed in self.seeds]

    def median(self, task: str, name: str) -> Range:
        return Range.of(statistics.median, [x.time if x else Range() for x in self.of(task, name)])

    def timed_peers(self, task: str) -> list[str]:
        """The peers that have a median or a bound on it, with the best first."""
        names = [name for name in FIELDS[task].peers if self.median(task, name).least]
        return sorted(names, key=lambda name: self.median(task, name)[::-1])

    def best(self, task: str) -> Range:
        """The least median of the `timed_peers`."""
        medians = [self.median(task, name) for name in self.timed_peers(task)]
        return Range.of(min, medians or [Range()])

    def ratio(self, task: str) -> Range:
        ours, best = self.median(task, OURS), self.best(task)
        return Range(ours.least / best.most, ours.most / best.least if best.least else math.inf)

    def best_name(self, task: str) -> str:
        """Names the best peer, and says so if some have not been timed."""
        timed, count = self.timed_peers(task), len(FIELDS[task].peers)
        if not timed:
            return "peers not run"
        if self.best(task).most == math.inf:
            return f"all stopped; {len(timed)} of {count} peers run"
        return title(task, timed[0]) + f"; {len(timed)} of {count} peers run" * (len(timed) < count)

    def verdict(self) -> str:
        ratios = {task: ratio for task in TASKS if (ratio := self.ratio(task)) != Range()}
        if not ratios:
            return "No task has been timed for both sides yet."
        mean = Range.of(lambda x: math.prod(x) ** (1 / len(x)), [*ratios.values()]).text(2)
        count = f"{len(ratios)} of {len(TASKS)}" if len(ratios) < len(TASKS) else len(TASKS)
        is_partial = any(len(self.timed_peers(x)) < len(FIELDS[x].peers) for x in ratios)
        best = "the best peer" + " run so far" * is_partial
        return f"We take {mean} times as long as {best} (geometric mean of {count} tasks)."

    def shown(self, name: str | None = None) -> list[Run]:
        return [x for x in self.runs.values() if x.seed in self.seeds and name in (None, x.name)]


def title(task: str, name: str) -> str:
    if name == OURS:
        return f"dreamer-tf {FIELDS[task].flags.split()[1].upper()}"
    library, algorithm, kind = f"{name}_".split("_")[:3]
    settings = {"": "defaults", "zoo": "zoo's settings", "small": "small"}[kind]
    return f"{library.upper()} {ALGORITHMS[algorithm]}, {settings}"


def table(results: Results) -> str:
    """Formats all seeds' processor seconds, then the ratios, and our runs' faults and remedies."""
    times = [["Task", "Agent", *(f"Seed {seed}" for seed in results.seeds), "Median"]]
    ratios = [["Task", "Best peer", "Ours, s", "Theirs, s", "Ratio"]]
    for task, field in FIELDS.items():
        for name in dict.fromkeys((OURS, *results.timed_peers(task), *field.peers)):
            if any(runs := results.of(task, name)):
                cells = [run.time.text() if run else "not run" for run in runs]
                times.append([task, title(task, name), *cells, results.median(task, name).text()])
        sides = (side.text() for side in (results.median(task, OURS), results.best(task)))
        ratios.append([task, results.best_name(task), *sides, results.ratio(task).text(2)])
    lines = [markdown(times, words=2), "", markdown(ratios, words=2), "", results.verdict()]
    ours = results.shown(OURS)
    lines += [f"{run.task}, seed {run.seed}: {fault}." for run in ours for fault in run.faults]
    if ours:
        commits = ", ".join(sorted({run.commit for run in ours}))
        count = sum(bool(run.faults) for run in ours)
        lines.append(f"Of our {len(ours)} runs, at {commits}, {count} had a fault or a remedy.")
    setups = {f"Timed on {x.processor}, with --jobs {x.jobs}." for x in results.shown()}
    return "\n".join([*lines, *sorted(setups)])


def draw(results: Results, path: Path) -> None:
    """Two bars for each task, each pair on a scale of its own. A bound is an open bar."""
    figure = Figure(figsize=(8.6, 5.2))
    axes = figure.add_axes((0.17, 0.12, 0.82, 0.76), xlim=(0, 2.15), ylim=(len(TASKS) - 0.5, -0.5))
    axes.axis("off")
    for row, (task, goal) in enumerate(TASKS.items()):
        left: dict[str, Any] = {"x": -0.04, "ha": "right", "va": "center"}
        axes.text(y=row - 0.14, s=task, size=10, weight="bold", **left)
        axes.text(y=row + 0.16, s=f"return {goal.threshold:g}", size=8.5, color="0.35", **left)
        peers, best = results.timed_peers(task), results.best(task)
        sides = (
            (row - 0.18, "#1565c0", results.median(task, OURS), OURS),
            (row + 0.18, "0.55", best, peers[0] if best.most < math.inf else ""),
        )
        runs = [[run for run in results.of(task, name) if run] for *_, name in sides]
        solved = [[run.seconds for run in each if run.outcome == "solved"] for each in runs]
        longest = max(*(side[2].least for side in sides), *solved[0], *solved[1], 1)
        for (y, color, median, name), seeds in zip(sides, solved, strict=True):
            label = title(task, name) if name == OURS else results.best_name(task)
            width, is_bound = median.least / longest, median.least < median.most
            if width:
                style: dict[str, Any] = {"fill": False, "hatch": "////"} if is_bound else {}
                axes.barh(y, width, 0.3, color=color, edgecolor=color, **style)
                label = f"{median.text(int(median.least < 100), ' s')}   {label}"
            if name == OURS and len(seeds) < len(results.seeds):
                label += (
                    f"; {len(seeds)} of {len(runs[0])} runs solved it" if runs[0] else ", not run"
                )
            dots = [seconds / longest for seconds in seeds]
            axes.plot(dots, [y] * len(dots), "o", ms=3.5, mfc="white", mec="0.1", mew=0.7)
            ink = color if name == OURS else "0.25"
            axes.text(1.04, y, label, va="center", size=9, color=ink)
    figure.text(0.02, 0.95, "Processor time to solve a task, on one core", size=13, weight="bold")
    figure.text(0.02, 0.905, results.verdict(), size=10)
    processors = " and ".join({run.processor for run in results.shown()})
    note = (
        f"Until {EPISODES} episodes reach the return; start-up counts, and evaluation does not. "
        f"Bars are medians of {len(results.seeds)} seeds, on a scale for each task.\n"
        "Dots are seeds that solved it, and a hatched bar is a lower bound. The peer is the "
        "quickest of those timed:\nPPO, and DQN or SAC, of Stable-Baselines3 (SB3) and SBX, and on "
        f"the walker a small CrossQ. {processors}"
    )
    figure.text(0.02, 0.02, note, size=7.5, color="0.35", linespacing=1.4)
    figure.savefig(path, dpi=110)
