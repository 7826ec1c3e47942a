"""The agents of `--agent`, and the observation features that they share."""
