"""Times our agents and their peers on six tasks, until 10 episodes reach each task's threshold.

Each run has one core. Its processor time counts with start-up, and without evaluation. Ours is the
plain command, checkpoints and logs included. One referee evaluates all runs, after an update,
whenever their time has grown by 5%. Peers are the agents of Stable-Baselines3 and SBX, at their
defaults and with the zoo's settings.

A peer's run is also stopped at the best median of the other peers, and its remaining seeds are left
out once its median is beyond a limit. Neither changes which peer is the best, or its median.
Finished runs are not repeated, and a stopped one only if it would now get further.
"""

import argparse
import math
import shutil
import subprocess
import sys
from pathlib import Path

import learning
from first_results import FIELDS, OURS, Results, Run, draw, table, title
from referee import TASKS, WALKER, Report, RunFailed, our_command, reports
from sac_runs import PEERS_PYTHON

_SCRIPTS = Path(__file__).absolute().parent


class Race:
    """Makes the runs that `results` lacks.

    Attributes:
        failures: A line for each run that has crashed.
    """

    def __init__(self, results: Results, given: argparse.Namespace) -> None:
        self._results, self._given = results, given
        git = ["git", "-C", str(_SCRIPTS), "describe", "--always", "--dirty", "--exclude=*"]
        self._commit = subprocess.run(git, capture_output=True, text=True).stdout.strip() or "?"
        self.failures: list[str] = []

    def limit(self, task: str, name: str) -> float:
        """The seconds at which a run is stopped. Ours go on to the end of their steps."""
        if name == OURS:
            return math.inf
        median, given = self._results.median, self._given
        others = (median(task, other).most for other in FIELDS[task].peers if other != name)
        return min(60 * given.minutes, given.times * median(task, OURS).most, *others)

    def is_needed(self, task: str, name: str, seed: int) -> bool:
        limit, earlier = self.limit(task, name), self._results.runs.get((task, name, seed))
        if name == OURS:
            return not earlier or self._given.again
        is_open = not earlier or (earlier.outcome == "stopped" and earlier.seconds < limit)
        return is_open and self._results.median(task, name).least < limit

    def complete(self, job: tuple[str, str, list[int]], core: int) -> None:
        """Runs those of an agent's seeds on a task that are needed, one after another."""
        task, name, seeds = job
        for seed in seeds:
            if not self.is_needed(task, name, seed):
                continue
            try:
                run = self._run(task, name, seed, core)
            except RunFailed as failure:
                self.failures.append(str(failure))
                print(failure, file=sys.stderr)
                return  # Its other seeds would most likely fail too, or Ctrl-C was the cause.
            self._results.add(run)
            where = f"{run.time.text(1, ' s')}, at step {run.step}"
            print(f"{task}, {title(task, name)}, seed {seed}: {where}.", flush=True)

    def _run(self, task: str, name: str, seed: int, core: int) -> Run:
        logdir = self._given.logdir.absolute() / task / f"{name}-seed{seed}"
        shutil.rmtree(logdir, ignore_errors=True)  # Or ours would resume.
        command: list[object] = [PEERS_PYTHON, _SCRIPTS / "peer_first.py", task, seed, name]
        if name == OURS:
            flags = f"{FIELDS[task].flags} --task {'dmc' if task == WALKER else 'gym'}_{task}"
            command = our_command(task, seed, logdir, flags)
        last, outcome = Report(0, 0, None), "ended"
        with reports(command, core, logdir.with_suffix(".txt")) as evaluations:
            for last in evaluations:
                if last.score is not None and last.score >= TASKS[task].threshold:
                    outcome = "solved"
                    break
                if last.seconds >= self.limit(task, name):
                    outcome = "stopped"
                    break
        faults = learning.faults_in(logdir) if name == OURS else []
        setup = self._commit, learning.processor_name(), self._given.jobs
        return Run(task, name, seed, outcome, *last, *setup, faults)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "scripts/benchmark first",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, peers = parser.add_argument, sorted({x for each in FIELDS.values() for x in each.peers})
    add("--logdir", type=lambda x: Path(x).expanduser(), default="logdir/first")
    add(
        "--tasks", nargs="+", choices=TASKS, default=list(TASKS), metavar="TASK", help="%(choices)s"
    )
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--jobs", type=int, default=1, help="runs side by side, each on a core of its own")
    add(
        "--only",
        nargs="+",
        choices=[OURS, "peers", "table", *peers],
        default=[OURS, "peers"],
        metavar="NAME",
        help="what to run, where table is nothing: %(choices)s",
    )
    add("--times", type=float, default=10, help="stop peers at this multiple of our median (10)")
    add("--minutes", type=float, default=60, help="stop peers after so many at the latest (60)")
    add("--again", action="store_true", help="repeat our runs, as after a change to the code")
    add(
        "--picture",
        type=Path,
        help="by default first.png in --logdir; docs/first.png is the README's",
    )
    given = parser.parse_args()
    if min(given.jobs, given.times, given.minutes) <= 0 or min(given.seeds) < 0:
        parser.error("--jobs, --times and --minutes must be above 0, and --seeds not below 0")
    given.seeds, given.tasks = sorted(set(given.seeds)), list(dict.fromkeys(given.tasks))
    return given


def main() -> int:
    given = parse()
    given.logdir.mkdir(parents=True, exist_ok=True)
    results = Results(given.logdir / "results.jsonl", given.seeds)
    processors = {run.processor for run in results.runs.values()}
    processors |= {learning.processor_name()} if given.only != ["table"] else set()
    if len(processors) > 1:
        names = " and ".join(sorted(processors))
        sys.exit(f"Times on {names} do not compare. Give another --logdir than {given.logdir}.")
    race = Race(results, given)
    ours = [(task, OURS, [seed]) for task in given.tasks for seed in given.seeds]
    peers = [
        (task, name, given.seeds)
        for task in given.tasks
        for name in FIELDS[task].peers
        if {name, "peers"} & set(given.only)
    ]
    try:
        for jobs in (ours * (OURS in given.only), peers):  # Our medians limit the peers.
            learning.on_each_core(race.complete, jobs, given.jobs)
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from the runs that have finished.")
    draw(results, picture := given.picture or given.logdir / "first.png")
    print(table(results), f"Picture: {picture}", *race.failures, sep="\n")
    return int(bool(race.failures))


if __name__ == "__main__":
    sys.exit(main())
