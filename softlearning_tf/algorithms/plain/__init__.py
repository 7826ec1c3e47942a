"""SAC and SQL as `dreamer --agent sac` and `--agent sql`: plain flags, and the shared trainer."""
