"""softlearning's grammar and file layout: variants, trials, `ExperimentRunner`, `progress.csv`."""
