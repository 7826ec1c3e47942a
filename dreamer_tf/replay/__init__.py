"""Past experience: a run's own episodes, datasets, and the clipping of outliers."""
