"""Keeps non-finite numbers out of weights and simulators, finds their source, and recovers.

An agent takes part by making its networks `Watched` and writing its update against `Step`. A
trainer then trains it through a `Guard`.
"""
