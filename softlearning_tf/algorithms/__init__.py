"""SAC and SQL, with their environments, loop and commands."""
