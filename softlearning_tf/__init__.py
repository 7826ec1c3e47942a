"""softlearning's SAC and SQL on TensorFlow 2 and Keras 3.

The supported interface is the `softlearning` command, the files that it writes, and these names,
from which a user's own example is built. Every module of this package is internal.
"""

from softlearning_tf.algorithms.examples.development import get_variant_spec
from softlearning_tf.algorithms.experiments.search import grid_search, sample_from
from softlearning_tf.algorithms.flags import get_parser
from softlearning_tf.algorithms.runner import ExperimentRunner

__all__ = ["ExperimentRunner", "get_parser", "get_variant_spec", "grid_search", "sample_from"]
