"""Trains Dreamer from a checkout: `python dreamer.py --logdir DIR --task dmc_walker_walk`."""

import sys

from dreamer_tf.cli import main

if __name__ == "__main__":
    sys.exit(main())
