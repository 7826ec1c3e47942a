"""`dreamer sweep`: many runs, in the layout that `plot` reads."""
