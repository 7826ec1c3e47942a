"""Recovers from a refused update by a skip, a rollback or a remedy, and records it."""
