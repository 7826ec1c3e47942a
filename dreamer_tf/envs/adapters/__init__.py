"""Other simulators and interfaces as Gymnasium environments."""
