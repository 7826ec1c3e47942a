"""The rules of `scripts/benchmark first`, on runs whose times are known."""

import argparse
import contextlib
import itertools
import os
import statistics
import sys

import learning
import numpy as np
import pytest
import referee
import time_first
from first_results import FIELDS, OURS, Range, Results

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")
TASK, SEEDS = "CartPole-v1", [0, 1, 2]


def race(folder, monkeypatch, needed, times):
    """Runs all peers, which solve the task in the `needed` seconds. Returns the runs it began."""
    begun = []

    def reports(command, core, log):
        *_, seed, name = command
        begun.append((name, seed))
        scores = ((t, 500.0 * (t >= needed[name][seed])) for t in itertools.count(1))
        return contextlib.nullcontext(referee.Report(t, t, score) for t, score in scores)

    monkeypatch.setattr(time_first, "reports", reports)
    results = Results(folder / "results.jsonl", SEEDS)
    for seed in SEEDS:
        results.add(time_first.Run(TASK, OURS, seed, "solved", 10, 1, 500, "", "", 1, []))
    given = argparse.Namespace(logdir=folder, minutes=60, times=times, jobs=1)
    runner = time_first.Race(results, given)
    for name in FIELDS[TASK].peers:
        runner.complete((TASK, name, SEEDS), 0)
    return results, begun


@pytest.mark.parametrize("seed", range(8))
def test_stopping_peers_early_leaves_the_best_median_as_it_is(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    needed = {name: rng.integers(21, 99, 3).tolist() for name in FIELDS[TASK].peers}
    best = min(map(statistics.median, needed.values()))

    results, begun = race(tmp_path, monkeypatch, needed, times=2)
    assert len(begun) == 2 * len(needed)  # No third seed follows two that were stopped.
    assert results.best(TASK).text() == "more than 20.0"
    assert results.ratio(TASK).text(2) == "less than 0.50"

    results, _ = race(tmp_path, monkeypatch, needed, times=10)
    assert results.best(TASK) == Range(best, best)
    assert statistics.median(needed[results.timed_peers(TASK)[0]]) == best
    for run in results.shown():
        assert run.name == OURS or run.time.least <= needed[run.name][run.seed] <= run.time.most
    assert race(tmp_path, monkeypatch, needed, times=10)[1] == []


@pytest.mark.slow
def test_the_clock_counts_children_and_leaves_out_evaluations(tmp_path):
    program = f"""
import subprocess, sys, time
sys.path.append({os.path.dirname(learning.__file__)!r})
from referee import Referee
SPIN = "import time\\nend = time.process_time() + 0.3\\nwhile time.process_time() < end: pass"
def slow(observation, spins=[SPIN]):
    exec(spins.pop() if spins else "")
    return 0
referee = Referee("CartPole-v1", 0)
referee(1, 1, slow)
subprocess.run([sys.executable, "-c", SPIN])
exec(SPIN)
referee(2, 1, slow)  # Nothing has been learnt since.
referee(3, 2, slow)
"""
    core = min(os.sched_getaffinity(0))
    with referee.reports([sys.executable, "-c", program], core, tmp_path / "log") as reports:
        first, second = reports
    assert (first.step, second.step) == (1, 3)
    assert second.seconds - first.seconds == pytest.approx(0.6, abs=0.12)
    assert 8 <= first.score <= 11  # A cart that is always pushed left.
