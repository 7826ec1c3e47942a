"""The schedule, replay and episode format that all agents of `--agent` share."""
