"""softlearning's SAC and SQL on TensorFlow 2 and Keras 3.

The supported interface is the `softlearning` command, the files that it writes, and these names,
from which a user's own example is built. Every module of this package is internal.
"""

from softlearning_tf.experiments.examples.development import get_variant_spec
from softlearning_tf.experiments.flags import get_parser
from softlearning_tf.experiments.runner import ExperimentRunner
from softlearning_tf.experiments.search import grid_search, sample_from

__all__ = ["ExperimentRunner", "get_parser", "get_variant_spec", "grid_search", "sample_from"]
