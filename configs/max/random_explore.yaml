# Explores with uniform actions.
random_exploration: true
