"""Recorded episodes: reading them for `--dataset`, and writing them for `--record`."""
