"""Dreamer (Hafner et al., "Dream to Control", arXiv 1912.01603)."""
