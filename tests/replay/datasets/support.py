"""Writes small datasets, and opens them as a run does."""

from dreamer_tf.engine.loop import agents
from dreamer_tf.replay.datasets.loading import load

KEYS = "state=joint_*,action=cmd_*,episode=run_id"


def settings(agent="sac", **flags):
    offline = {"dataset": "data", "offline": True, "updates": 1, "task": "none"}
    return agents.config_from({"agent": agent} | offline | flags)


def loaded(path, spaces=None, agent="sac", say=print, **flags):
    """The settings as the data completes them, and the dataset."""
    return load(settings(agent, dataset=path, **flags), spaces, say, lambda: None)


def opened(*paths, spaces=None, **flags):
    """The dataset as a run opens it, its spaces, and what the run says."""
    said = []
    _, dataset = loaded(list(paths), spaces or None, "v1", said.append, **flags)
    return dataset, dataset.spec, "\n".join(said)


def column(dataset, key):
    return [dataset.read(entry, [key])[key].ravel().tolist() for entry in dataset.entries]


def log(folder, *lines):
    (folder / "log.csv").write_text("\n".join(lines))
    return folder / "log.csv"
