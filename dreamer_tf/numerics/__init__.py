"""Precision, layers, distributions, optimiser rules, loss scaling and random numbers."""
