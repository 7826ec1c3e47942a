# Explores by planning for disagreement in the ensemble.
max_exploration: true
