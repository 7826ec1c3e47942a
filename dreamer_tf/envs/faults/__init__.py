"""Faults of an environment: values that are not finite or never change, crashes and hangs."""
