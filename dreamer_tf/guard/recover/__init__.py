"""Answers a refused update: skips, rollbacks and remedies, and the record of each."""
