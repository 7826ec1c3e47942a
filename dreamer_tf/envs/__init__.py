"""Tasks, their simulators and the workers that run them. Imports no TensorFlow."""
