"""Dreamer on TensorFlow 2 and Keras 3.

The supported interface is the `dreamer` command and the files it writes. The modules of this
package are internal.
"""
