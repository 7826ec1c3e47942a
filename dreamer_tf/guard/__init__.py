"""Keeps non-finite numbers out of weights and simulators."""
