"""Adapts other interfaces to Gymnasium's."""
