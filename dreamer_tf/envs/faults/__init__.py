"""Faults of an environment: readings that are not finite or never change, crashes and hangs."""
