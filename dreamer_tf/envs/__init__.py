"""Opens, wraps, checks and steps environments. Imports no TensorFlow."""
