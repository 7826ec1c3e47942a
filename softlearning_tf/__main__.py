import sys

from softlearning_tf.cli import main

sys.exit(main())
