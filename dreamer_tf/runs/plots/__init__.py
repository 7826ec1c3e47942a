"""The `plot` command: learning curves and tables over seeds. Imports no TensorFlow."""
