"""SAC and SQL, with their environments, schedule and commands."""
