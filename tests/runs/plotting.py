"""Made-up runs for `plot`, and what it shows of them."""

import json
from pathlib import Path

CSV_HEADER = "total_timestep,evaluation/episode-reward-mean\n"


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode())


def dreamer(folder, points, **settings):
    lines = (json.dumps({"step": x, "test/return": y}) + "\n" for x, y in points)
    write(f"{folder}/metrics.jsonl", "".join(lines))
    if settings:
        document = {"version": 1, "agent": "v1", "settings": settings}  # Which may lack switches.
        write(f"{folder}/settings.json", json.dumps(document))


def trial(folder, points, seed=0, tau=0.005, environment=("gym", "Hopper", "v5"), **config):
    write(f"{folder}/progress.csv", CSV_HEADER + "".join(f"{x},{y}\n" for x, y in points))
    training = dict(zip(("universe", "domain", "task"), environment, strict=True))
    params = {
        "algorithm_params": {"class_name": "SAC", "config": {"tau": tau, **config}},
        "environment_params": {"training": training},
        "run_params": {"seed": seed, "host_name": f"host{seed}"},
    }
    write(f"{folder}/params.json", json.dumps(params))


def lines(drawn):
    """`{task: {method: points}}`."""
    return {
        axes.get_title(): {
            line.get_label(): list(map(tuple, line.get_xydata().tolist())) for line in axes.lines
        }
        for axes in drawn.axes
    }


def rows(printed):
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in printed.splitlines()[2:]]
