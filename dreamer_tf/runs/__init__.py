"""The run folder and what a run shows: checkpoints, metrics, video and the console."""
