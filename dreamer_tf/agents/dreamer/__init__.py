"""Dreamer and DreamerV3. `v1/` and `v3/` hold the maths, and this folder what they share."""
