"""One training loop and one episode format for world-model agents."""
