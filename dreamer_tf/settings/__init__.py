"""Typed settings, and the flags and presets that fill them. Imports no TensorFlow."""
